"""Ops that rearrange or create elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from delegate_sdk.ir import Decline, Node
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, changes_codes, lowers, resized, unless


def _part(b: Builder, op: Any) -> Table:
    return {"axis": op.axis, "start": b.size(op.start), "step": op.step}


# The ops that are one operator on the same operands: its kind, and its options.
_MOVES: dict[str, tuple[str, Callable[[Builder, Any], Table]]] = {
    "reshape": ("Reshape", lambda b, op: {}),
    "expand": ("Expand", lambda b, op: {}),
    "permute": ("Permute", lambda b, op: {"axes": op.axes}),
    "concat": ("Concat", lambda b, op: {"axis": op.axis}),
    "slice": ("Slice", _part),
    "slice_update": ("Update", _part),
}


@lowers(*_MOVES, any_dtype=True)
def lower_move(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        (kind, options), operands, result = _MOVES[node.op.name], [*map(b.tensor, node.inputs)], node.output
        if len(operands) == 1:
            return b.view(kind, operands[0], result.shape, **options(b, node.op))
        return b.add(kind, operands, result.dtype, result.shape, **options(b, node.op))

    return unless(changes_codes(node, node.inputs), lower)


@lowers("reinterpret", any_dtype=True)
def lower_reinterpret(node: Node) -> Lowering | Decline:
    same = node.inputs[0].dtype == node.output.dtype
    return unless(None if same else Decline("it changes the dtype"), lambda b, _: b.tensor(node.inputs[0]))


@lowers("bitcast", "random", any_dtype=True)
def lower_bits(node: Node) -> Lowering | Decline:
    (x,), result = node.inputs, node.output
    if result.quant:
        return Decline(f"{result.name} is quantized")
    return lambda b, _: b.add(node.op.name.title(), [b.tensor(x)], result.dtype, result.shape)


@lowers("arange", "size")
def lower_sizes(node: Node) -> Lowering | Decline:
    return lambda b, _: b.add("Count", [], INT64, node.output.shape, first=b.size(node.op.attributes.get("value", 0)))


@lowers("pad", any_dtype=True)
def lower_pad(node: Node) -> Lowering | Decline:
    op: Any = node.op
    result, quant = node.output, node.output.quant

    def fill(b: Builder, chain: Chain) -> Tensor:
        number = np.asarray(op.value)
        code = quant.quantize(number.astype(FLOAT32), result.dtype) if quant else number.astype(result.dtype)
        operands = b.tensor(node.inputs[0]), b.constant(code)
        return b.add("Pad", operands, result.dtype, result.shape, before=[*map(b.size, op.before)])

    def repeat(b: Builder, chain: Chain) -> Tensor:
        x = b.tensor(node.inputs[0])
        for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True)):
            if before or after:
                shape = resized(x.shape, axis, result.shape[axis])
                x = b.view("Resample", x, shape, axis=axis, sampling=op.mode, before=b.size(before))
        return x

    return unless(changes_codes(node, node.inputs), fill if op.mode == "constant" else repeat)
