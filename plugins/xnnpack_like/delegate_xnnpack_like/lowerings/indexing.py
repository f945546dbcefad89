"""Ops that follow indices, which the kernels check."""

import math

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import emit_map, stored
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, changes_codes, lowers, not_real, unless


def _positions(b: Builder, indices: Value) -> Tensor:
    x = b.tensor(indices)
    return x if x.dtype == INT64 else emit_map(b, "copy", [x], INT64, integers=True, order=range(len(x.shape)))


@lowers("take")
def lower_take(node: Node) -> Lowering | Decline:
    op, (x, indices), result = node.op, node.inputs, node.output
    assert isinstance(op, ops.Take)

    def move(b: Builder, chain: Chain) -> Tensor:
        return b.add("Take", [b.tensor(x), _positions(b, indices)], x.dtype, result.shape, axis=op.axis, wraps=op.wrap)

    def dequantize(b: Builder, chain: Chain) -> Tensor:
        table = weights.describe(b, x)
        rows = b.add("Embedding", [_positions(b, indices)], FLOAT32, result.shape, weight=table, wraps=op.wrap)
        return stored(b, rows, result.type)

    moved = changes_codes(node, [x])
    if moved is None or not (x.quant and x.type.rank == 2 and op.axis == 0):
        return unless(moved, move)
    problem = weights.weight_problem(x, x)
    return unless(not_real(result) if problem is None else problem, dequantize)


@lowers("put")
def lower_put(node: Node) -> Lowering | Decline:
    op, (x, indices, values) = node.op, node.inputs
    assert isinstance(op, ops.Put)

    def lower(b: Builder, chain: Chain) -> Tensor:
        operands = b.tensor(x), _positions(b, indices), b.tensor(values)
        return b.add("Put", operands, x.dtype, node.output.shape, axis=op.axis, wraps=op.wrap)

    return unless(changes_codes(node, [x, values]), lower)


@lowers("index")
def lower_index(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        x, *indices = map(b.tensor, node.inputs)
        sizes, offsets = x.shape[: len(indices)], b.constant(0, INT64)
        for axis, index in enumerate(indices):
            size, step = b.size(sizes[axis]), b.size(math.prod(sizes[axis + 1 :]))
            offsets = emit_map(b, "index", [offsets, index], INT64, integers=True, size=size, step=step)
        rows = b.view("Reshape", x, (math.prod(sizes), *x.shape[len(indices) :]))
        return b.add("Take", [rows, offsets], x.dtype, node.output.shape)

    return unless(changes_codes(node, node.inputs[:1]), lower)


@lowers("gather")
def lower_gather(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        x, indices = node.inputs
        operands = b.tensor(x), _positions(b, indices)
        return b.add("Gather", operands, x.dtype, node.output.shape, axis=node.op.attributes["axis"])

    return unless(changes_codes(node, node.inputs[:1]), lower)
