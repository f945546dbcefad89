"""The table of rules, and the checks that they share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like.builder import Builder
from delegate_xnnpack_like.engine import OPS, TYPES
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes, is_lookup
from delegate_xnnpack_like.views import View

# Gives the chain's result, in any shape with its elements in order; or, if it has several, each by its value.
Lowering: TypeAlias = Callable[[Builder, Chain], View | dict[Value, View]]
Rule: TypeAlias = Callable[[Node], Lowering | Decline]
RULES: dict[str, Rule] = {}
LOOKUP = "a table of 256 entries"
INT64 = np.dtype(np.int64)
_MAX_RANK = 6  # kernels walk 8 axes; some lowerings add two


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
        if value.dtype not in TYPES:
            return Decline(f"no kernels for {value.dtype}, the dtype of {value.name}")
        if value.type.rank > _MAX_RANK:
            return Decline(f"{value.name} has rank {value.type.rank}; kernels take up to {_MAX_RANK}")
    return rule(node)


def unless(problem: Decline | None, lowering: Lowering) -> Lowering | Decline:
    return lowering if problem is None else problem


def not_real(*values: Value) -> Decline | None:
    """Declines unless each value is float32, or 8-bit codes with one scale."""
    for value in values:
        if value.dtype != FLOAT32 and not is_bytes(value):
            return Decline(f"{value.name} is {value.type}; the kernel takes float32, or 8 bits with one scale")
    return None


def epilogue(chain: Chain) -> dict[str, Any]:
    """A kernel's arguments for finishing the chain's result, the residual aside."""
    quant = chain.head.output.quant
    zero = int(quant.zero_point) if quant else 0
    return {
        "out_type": TYPES[chain.head.output.dtype],
        "out_zero": zero,
        "low": chain.low - zero,
        "high": chain.high - zero,
        "activation": OPS[chain.activation],
    }


def changes_codes(node: Node, data: Sequence[Value]) -> Decline | None:
    """Declines unless moving `data`'s stored elements, as they are, gives the node's result."""
    result = node.output
    if any((value.dtype, value.quant) != (result.dtype, result.quant) for value in data):
        return Decline("it changes the quantization of what it moves")
    return Decline(f"{result.name} has several scales") if result.quant and not result.quant.per_tensor else None
