"""Calls a program's method with a flat list of tensors, and names what it returns."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.parts import Method
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Array, TensorType
from delegate_sdk.ir.signature import DATA_KINDS, Tree
from delegate_sdk.ir.types import INT64, is_float
from delegate_sdk.runtime.arguments import complex_type, unflatten
from delegate_sdk.tools.tensor_files import Slot


def choose_method(program: Program, name: str | None) -> str:
    names = list(program.methods)
    chosen = name or (names[0] if len(names) == 1 else "forward")
    if chosen not in names:
        raise DelegateError(f"the program has no method {chosen}; choose one of {', '.join(names)} with --method")
    return chosen


class _Leaf(NamedTuple):
    kind: str
    names: tuple[Any, ...]
    indices: tuple[Any, ...]  # differ from the names in a named tuple


def _leaves(tree: Tree) -> Iterator[_Leaf]:
    if tree.kind in DATA_KINDS:
        yield _Leaf(tree.kind, (), ())
    for position, child in enumerate(tree.children):
        name = tree.keys[position] if tree.keys else position
        index = name if tree.kind in ("dict", "ordered_dict") else position
        for leaf in _leaves(child):
            yield _Leaf(leaf.kind, (name, *leaf.names), (index, *leaf.indices))


def _as_given(kind: str, type_: TensorType) -> TensorType:
    return TensorType(INT64, ()) if kind == "number" else complex_type(type_) if kind == "complex" else type_


def input_slots(method: Method) -> list[Slot]:
    """A Python integer is given as a 0-d tensor."""
    return [
        Slot(".".join(map(str, leaf.names)), value.name, _as_given(leaf.kind, value.type))
        for leaf, value in zip(_leaves(method.signature.arguments), method.inputs, strict=False)
    ]


def nest(method: Method, arrays: Sequence[Array]) -> tuple[list[Any], dict[str, Any]]:
    """The args and kwargs of a call."""
    for leaf, array in zip(_leaves(method.signature.arguments), arrays, strict=True):
        if leaf.kind == "number" and array.size != 1:
            raise InputError(f"the input {leaf.names[0]} must be one integer, and got the shape {list(array.shape)}")
    items = list(unflatten(method.signature.arguments, iter(arrays), paired=False).items())
    return [value for _, value in items[: method.signature.positional]], dict(items[method.signature.positional :])


def output_names(method: Method) -> list[str]:
    """The results' names, then those of the inputs that the method changes."""
    paths = [leaf.names for leaf in _leaves(method.signature.result)]
    paths = [path if path and isinstance(path[0], str) else ("output", *path) for path in paths]
    slots = input_slots(method)
    names = [".".join(map(str, path)) for path in paths] + [f"{slots[i].name}.after" for i in method.signature.mutates]
    return names if len(set(names)) == len(names) else [f"output.{index}" for index in range(len(names))]


def named_outputs(method: Method, result: Any, inputs: Sequence[Array]) -> dict[str, Array]:
    arrays = []
    for place in _leaves(method.signature.result):
        leaf = functools.reduce(operator.getitem, place.indices, result)
        if not isinstance(leaf, np.ndarray | bool | int | float):
            raise DelegateError(f"a backend returned a {type(leaf).__name__}; drop the option that keeps results there")
        arrays.append(np.asarray(leaf))
    return dict(zip(output_names(method), [*arrays, *(inputs[i] for i in method.signature.mutates)], strict=True))


def example_inputs(method: Method, sizes: Mapping[str, int]) -> list[Array]:
    """Seeded noise. Plain integers may be indices, so they are zero; masks are true."""
    random, arrays = np.random.default_rng(0), []
    for leaf, value in zip(_leaves(method.signature.arguments), method.inputs, strict=False):
        type_ = value.type.substitute(sizes)
        if leaf.kind == "number":  # the graph holds it as the size of an empty tensor
            arrays.append(np.array(type_.shape[0]))
            continue
        if type_.quant:
            array: Array = random.integers(type_.quant.qmin, type_.quant.qmax + 1, type_.static_shape)
        elif is_float(type_.dtype):
            array = random.standard_normal(type_.static_shape)
        else:
            array = np.full(type_.static_shape, type_.dtype.kind == "b")
        array = array.astype(type_.dtype)
        arrays.append(unflatten(Tree("complex"), iter([array])) if leaf.kind == "complex" else array)
    return arrays
