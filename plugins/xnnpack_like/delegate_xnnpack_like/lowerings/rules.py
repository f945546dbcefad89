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
RULES: dict[str, Rule] = {}
LOOKUP = "a table of 256 entries"
INT64 = np.dtype(np.int64)
_TYPES = SCHEMA.enums["TYPE"]
_MAX_RANK = 6  # kernels walk 8 axes; some operators add two
_MAX_STEP = 1 << 16


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def lowering_for(node: Node) -> Lowering | Decline:
    rule = RULES.get(LOOKUP if is_lookup(node) else node.op.name)
    if rule is None:
        return Decline(f"no kernel for {node.op.labels[0] if len(node.op.labels) == 1 else node.op.name}")
    for value in (*node.inputs, *node.outputs):
        if value.dtype.name not in _TYPES:
            return Decline(f"no kernels for {value.dtype}, the dtype of {value.name}")
        if value.type.rank > _MAX_RANK:
            return Decline(f"{value.name} has rank {value.type.rank}; kernels take up to {_MAX_RANK}")
    return rule(node)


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
    if x.type.rank not in (3, 4):
        return Decline(f"it has {x.type.rank - 2} spatial axes; the kernels take one or two")
    if any(abs(step) > _MAX_STEP for group in steps for step in group):
        return Decline(f"a window, stride, dilation or padding is above {_MAX_STEP}")
    return None


def window(**pairs: Sequence[int]) -> Table:
    """A 1-d signal is an image one pixel high."""
    return {name: (int(name not in ("before", "after")), *given)[-2:] for name, given in pairs.items()}


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
