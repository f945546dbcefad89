"""The table of rules, and the checks that they share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from delegate_sdk.ir import Decline, Dim, DType, Node, Shape, Value
from delegate_xnnpack_like.builder import SCHEMA, Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes, is_half, is_lookup

# Gives the chain's result; or, if it has several, each by its value.
Lowering: TypeAlias = Callable[[Builder, Chain], Tensor | dict[Value, Tensor]]
Rule: TypeAlias = Callable[[Node], Lowering | Decline]
Check: TypeAlias = Callable[[Value], Decline | None]
RULES: dict[str, Rule] = {}
FALLBACKS: dict[str, Rule] = {}  # asked about the nodes that the first rule declines
LOOKUP = "a table of 256 entries"
INT64 = np.dtype(np.int64)
MAX_RANK = 8
MAX_STEP = 1 << 16
_TYPES = SCHEMA.enums["TYPE"]
_TUNED_TYPES = ("float32", "float16", "bfloat16", "int8", "uint8", "bool", "int32", "int64")


def is_tuned(dtype: DType) -> bool:
    """Whether the vector kernels know the dtype."""
    return dtype.name in _TUNED_TYPES


def _registers(table: dict[str, Rule], names: Sequence[str], problem: Check | None) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        def checked(node: Node) -> Lowering | Decline:
            problems = map(problem, (*node.inputs, *node.outputs)) if problem else ()
            found = next((each for each in problems if each is not None), None)
            return rule(node) if found is None else found

        table.update(dict.fromkeys(names, checked))
        return rule

    return register


def _not_tuned(value: Value) -> Decline | None:
    return None if is_tuned(value.dtype) else Decline(f"its kernel does not take {value.name}, which is {value.dtype}")


def _not_plain(value: Value) -> Decline | None:
    return Decline(f"its kernel does not take {value.name}, which is quantized") if value.quant else None


def lowers(*names: str, any_dtype: bool = False) -> Callable[[Rule], Rule]:
    """The rule is asked only about the dtypes of the vector kernels, unless it takes `any_dtype`."""
    return _registers(RULES, names, None if any_dtype else _not_tuned)


def falls_back(*names: str, quantized: bool = False) -> Callable[[Rule], Rule]:
    """The rule is asked about `quantized` nodes only if it says so. The core offers those again, in float."""
    return _registers(FALLBACKS, names, None if quantized else _not_plain)


def lowering_for(node: Node) -> Lowering | Decline:
    """A routine's rules are under its function's name."""
    name = LOOKUP if is_lookup(node) else node.op.labels[0] if node.op.name == "routine" else node.op.name
    rules = [table[name] for table in (RULES, FALLBACKS) if name in table]
    answer: Lowering | Decline = Decline(f"no kernel for {node.op.labels[0] if len(node.op.labels) == 1 else name}")
    for value in (*node.inputs, *node.outputs) if rules else ():
        if value.dtype.name not in _TYPES:
            return Decline(f"no kernels for {value.dtype}, the dtype of {value.name}")
        if value.type.rank > MAX_RANK:
            return Decline(f"{value.name} has rank {value.type.rank}; kernels take up to {MAX_RANK}")
    for rule in rules:
        if not isinstance(answer := rule(node), Decline):
            break
    return answer


def unless(problem: Decline | None, lowering: Lowering) -> Lowering | Decline:
    return lowering if problem is None else problem


def is_float(dtype: DType) -> bool:
    return dtype == FLOAT32 or is_half(dtype)


def not_real(*values: Value) -> Decline | None:
    """Declines unless each value is floats, or 8-bit codes with one scale."""
    for value in values:
        if not is_float(value.dtype) and not is_bytes(value):
            return Decline(f"{value.name} is {value.type}; the kernel takes floats, or 8 bits with one scale")
    return None


def changes_codes(node: Node, data: Sequence[Value]) -> Decline | None:
    """Declines unless moving `data`'s stored elements, as they are, gives the node's result."""
    result = node.output
    if any((value.dtype, value.quant) != (result.dtype, result.quant) for value in data):
        return Decline("it changes the quantization of what it moves")
    return Decline(f"{result.name} has several scales") if result.quant and not result.quant.per_tensor else None


def geometry_problem(x: Value, *steps: Sequence[int]) -> Decline | None:
    if x.type.rank > 5:
        return Decline(f"it has {x.type.rank - 2} spatial axes; the kernels take up to three")
    if any(abs(step) > MAX_STEP for group in steps for step in group):
        return Decline(f"a window, stride, dilation or padding is above {MAX_STEP}")
    return None


def window(**pairs: Sequence[int]) -> Table:
    """Over the last two spatial axes. A 1-d signal is an image one pixel high."""
    return {name: (int(name not in ("before", "after")), *given)[-2:] for name, given in pairs.items()}


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
