"""Writes an .onnx file whose one EPContext node stands for a .dlg file."""

import itertools
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from delegate_onnxruntime.contents import Contents, Edge, read_contents
from delegate_onnxruntime.registration import PROVIDER
from delegate_sdk import FormatError, UnsupportedError

# ONNX Runtime holds several copies of an embedded model while it loads, where a file beside it is only mapped.
EMBED_BYTES = 16 << 20
PROTOBUF_BYTES = (2 << 30) - (16 << 20)  # its limit, less room for the graph


def wrap(
    dlg_path: str | os.PathLike[str],
    onnx_path: str | os.PathLike[str],
    *,
    method: str | None = None,
    embed: bool | None = None,
) -> None:
    """Writes an .onnx file that runs the .dlg file's `method`: by default forward, or the only one.

    With `embed`, the model is inside that file. Without, it is copied beside it, under the same name plus ".dlg".
    The default embeds up to 16 MiB. If writing fails, what was at those paths stays whole.
    """
    source, target = Path(dlg_path), Path(onnx_path)
    contents = read_contents(source, method)
    size = source.stat().st_size
    embed = size <= EMBED_BYTES if embed is None else embed
    if embed and size > PROTOBUF_BYTES:
        raise UnsupportedError(f"{source} has {size:,} bytes, and an .onnx file holds under 2 GiB; use embed=False")
    if contents.sharers:
        warnings.warn(
            f"{contents.method} reads state that {', '.join(contents.sharers)} can change, but an ONNX Runtime session "
            "runs one method and has its own state; to use them together, export one method that does both",
            stacklevel=2,
        )
    try:
        if target.is_dir() or (target.exists() and target.samefile(source)):
            raise FormatError(f"cannot write {target}: it is a folder, or the .dlg file itself; give another path")
        beside = f"{target.name}.dlg"
        model = _model(contents, source.read_bytes() if embed else os.fsencode(beside), embed)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".wrap") as folder:
            staged = Path(folder, target.name)
            staged.write_bytes(model.SerializeToString())
            if not embed:
                os.replace(shutil.copyfile(source, staged.with_name(beside)), target.with_name(beside))
            staged.replace(target)
    except OSError as error:
        raise FormatError(f"cannot write {target}: {error.strerror}; give a path that can be written") from error


def _model(contents: Contents, context: bytes, embed: bool) -> Any:
    from onnx import helper  # `register` does without it

    edges = [*contents.inputs, *contents.outputs]
    names = _distinct([edge["name"] for edge in edges])
    values = [_value(name, edge) for name, edge in zip(names, edges, strict=True)]
    split = len(contents.inputs)
    node = helper.make_node(
        "EPContext",
        names[:split],
        names[split:],
        name=contents.method,
        domain="com.microsoft",
        source=PROVIDER,
        embed_mode=int(embed),
        ep_cache_context=context,
        partition_name=contents.method,
        notes=f"checksum={contents.checksum} {'stateless' if contents.is_stateless else 'stateful'}",
    )
    model = helper.make_model(
        helper.make_graph([node], contents.method, values[:split], values[split:]),
        ir_version=10,  # not the installed onnx's newest, which an older host would refuse
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        producer_name="delegate-onnxruntime",
    )
    facts = {
        f"{name}.{key}": str(edge[key]).lower() if key == "complex" else str(edge[key])
        for name, edge in zip(names, edges, strict=True)
        for key in ("scale", "zero_point", "quantization", "complex")
        if edge.get(key) is not None
    }
    helper.set_model_props(model, facts)
    return model


def _value(name: str, edge: Edge) -> Any:
    from onnx import helper

    element = helper.np_dtype_to_tensor_dtype(np.dtype(edge["dtype"]))
    return helper.make_tensor_value_info(name, element, edge["shape"])


def _distinct(names: list[str]) -> list[str]:
    """A model may return a value twice, or return an input, and ONNX defines each name once. The first keeps it."""
    taken, chosen = {"", *names}, dict[str, None]()
    for name in names:
        if not name or name in chosen:
            name = next(new for number in itertools.count(1) if (new := f"{name}_{number}") not in taken)
            taken.add(name)
        chosen[name] = None
    return list(chosen)
