"""Reading .pt2 files. Importing this imports torch."""

import contextlib
import importlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from delegate_sdk.errors import FormatError, InputError
from delegate_sdk.frontend.quantization.registration import register_ops
from delegate_sdk.frontend.tensors import Refusal, to_dtype
from delegate_sdk.ir import TensorType, symbol
from delegate_sdk.ir.torch_tensors import to_torch
from delegate_sdk.ir.types import INT64
from delegate_sdk.runtime.arguments import complex_type
from delegate_sdk.tools.files import serialized_graphs
from delegate_sdk.tools.tensor_files import Note, Slot, read_samples


def read_exported(path: str) -> Any:
    """The program in a .pt2 file. Like any unpickling, this can run code."""
    graphs = serialized_graphs(path)
    # A file names ops and classes without importing them. Each import takes seconds, so only those it names.
    with contextlib.suppress(ImportError):  # torch then says what is missing
        if b"quantized_decomposed" in graphs:
            importlib.import_module("torch.ao.quantization.fx._decomposed")
        if b"torchao" in graphs or b"transformers." in graphs:  # transformers imports torchao, noisily
            register_ops()
    with contextlib.suppress(ImportError):
        for module in set(re.findall(rb"(transformers(?:\.\w+)+)\.[A-Z]\w+Output\w*", graphs)):
            importlib.import_module(module.decode())
    logging.disable(logging.WARNING)  # torch logs tracebacks of errors that it goes on to raise
    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            programs = load_pt2(file).exported_programs  # torch.export.load would hide the cause of a failure
    except MemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise FormatError(
            f"PyTorch cannot load {path}: {str(cause).strip().partition(chr(10))[0]:.400}\n"
            "If it uses a custom op or class, name the module that registers it with --import; "
            f"otherwise export it again with torch {torch.__version__}."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    if len(programs) != 1:
        raise FormatError(f"{path} holds {len(programs)} exported programs; save one with torch.export.save")
    return next(iter(programs.values()))


def read_calibration(exported: Any, paths: Sequence[str], note: Note) -> Iterator[Any]:
    """Each sample's (args, kwargs). One file is in memory at a time."""
    placeholders = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    inputs = [(node, spec.arg) for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    structure = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(len(inputs)), structure)
    parameters = list(exported.module_call_graph[0].signature.forward_arg_names or [])[: len(args)]
    parameters += [f"arg{index}" for index in range(len(parameters), len(args))]
    keyed, _ = pytree.tree_flatten_with_path(dict(zip(parameters, args, strict=True), **kwargs))
    names = {index: ".".join(map(_spell, keys)) for keys, index in keyed}
    tensors = {index: node for index, (node, arg) in enumerate(inputs) if not isinstance(arg, ConstantArgument)}
    slots = [Slot(names[index], node.name, _type(node)) for index, node in tensors.items()]
    for path in paths:
        for sample in read_samples(path, slots, note):
            for array, slot in zip(sample, slots, strict=True):
                sizes = zip(slot.type.shape, array.shape, strict=False)
                if array.ndim != slot.type.rank or any(isinstance(dim, int) and dim != size for dim, size in sizes):
                    raise InputError(
                        f"the input {slot.name} must have shape {list(slot.type.shape)}, and {path} holds "
                        f"{list(array.shape)}; give one sample, or several along the first axis"
                    )
            leaves = [getattr(arg, "value", None) for _, arg in inputs]
            for index, array in zip(tensors, sample, strict=True):
                leaves[index] = to_torch(array) if isinstance(inputs[index][1], TensorArgument) else array.item()
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            yield (args, kwargs) if kwargs else args


def _spell(key: Any) -> str:
    return str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))


def _type(node: Any) -> TensorType:
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return TensorType(INT64, ())
    shape = tuple(size if isinstance(size, int) else symbol("any") for size in example.shape)
    try:
        if example.is_complex():
            return complex_type(TensorType(to_dtype(example.dtype.to_real()), (*shape, 2)))
        return TensorType(to_dtype(example.dtype), shape)
    except Refusal as error:
        raise InputError(f"the input {node.name}: {error}") from None
