"""Corrects the results that export records wrongly, because an op's fake kernel disagrees with its CPU kernel."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from delegate_sdk.errors import UnsupportedError

_BYTE_PREPACK = "quantized::embedding_bag_byte_prepack"
_TRAILER_BYTES = 8
_FLOATS = ("Float", "Half", "FloatOrHalf")


def _widened_by(columns: int) -> Callable[[Any, Any], Any]:
    return lambda recorded, x: recorded.new_empty((*x.shape[:-1], x.shape[-1] + columns))


def _token_parameters(recorded: Any, x: Any) -> Any:
    return tuple(part.to(torch.float32 if x.dtype == torch.float16 else x.dtype) for part in recorded)


# op: its true result, from the recorded one and the first operand
_CORRECTIONS: dict[str, Callable[[Any, Any], Any]] = {
    _BYTE_PREPACK: lambda recorded, x: recorded.to(torch.uint8),
    "quantized_decomposed::choose_qparams_per_token": _token_parameters,
    # FBGEMM records the shapes of its CUDA kernels, which pad a row to a multiple of four columns.
    **{f"fbgemm::{name}ToFused8BitRowwiseQuantized": _widened_by(_TRAILER_BYTES) for name in _FLOATS},
    **{f"fbgemm::Fused8BitRowwiseQuantizedTo{name}": _widened_by(-_TRAILER_BYTES) for name in (*_FLOATS, "Bfloat16")},
}


def _name(node: Any) -> str:
    return str(node.target.name()) if isinstance(node.target, torch._ops.OpOverload) else ""


def is_misrecorded(node: Any) -> bool:
    return _name(node) in _CORRECTIONS


def repair_metadata(module: Any) -> None:
    """Gives those ops' results, and all that follows from them, their true dtypes and shapes."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    if not any(map(is_misrecorded, nodes)):
        return
    mode = detect_fake_mode([node.meta.get("val") for node in nodes])
    repaired: set[Any] = set()
    packed: set[Any] = set()  # what holds the byte prepack's rows
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        for node in nodes:
            recorded, reads_packed = node.meta.get("val"), not packed.isdisjoint(node.all_input_nodes)
            # Export drops or misreads a cast from the wrong dtype.
            if reads_packed and not isinstance(recorded, torch.Tensor | torch.SymInt | int):
                raise UnsupportedError(
                    f"{node.name} casts or splits the result of {_BYTE_PREPACK}, whose dtype torch.export records "
                    "wrongly; return the packed rows, and do that outside the model"
                )
            if recorded is None or (repaired.isdisjoint(node.all_input_nodes) and not is_misrecorded(node)):
                continue
            node.meta["val"] = true = _true_result(node)
            if _outline(true) != _outline(recorded):
                repaired.add(node)
            if _name(node) == _BYTE_PREPACK or (reads_packed and getattr(true, "dtype", None) == torch.uint8):
                packed.add(node)


def _true_result(node: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    if is_misrecorded(node):
        return _CORRECTIONS[_name(node)](node.meta["val"], args[0])
    if isinstance(node.target, torch._ops.HigherOrderOperator) or _name(node).endswith(("::item", "_scalar_dense")):
        return node.meta["val"]  # the first is refused, and the second would become a new unknown
    try:
        return node.target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise UnsupportedError(
            f"{node.name} fits only the padded rows or the dtype that torch.export wrongly records for a quantization "
            f"op before it ({error}); use a multiple of 4 columns, or do that outside the model"
        ) from None


def _outline(result: Any) -> list[str]:
    return [f"{x.dtype}{x.shape}" if isinstance(x, torch.Tensor) else str(x) for x in pytree.tree_leaves(result)]
