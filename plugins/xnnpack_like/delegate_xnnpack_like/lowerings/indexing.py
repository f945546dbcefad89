"""Ops that follow indices, which the kernels check."""

import math
from collections.abc import Sequence

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Shape, Value
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import emit_map, stored
from delegate_xnnpack_like.lowerings.rules import (
    INT64,
    Lowering,
    changes_codes,
    falls_back,
    is_tuned,
    lowers,
    not_real,
    unless,
)
from delegate_xnnpack_like.lowerings.terms import Term, constant, term


def _positions(b: Builder, indices: Value) -> Tensor:
    x = b.tensor(indices)
    if x.dtype == INT64 or not is_tuned(x.dtype):
        return Term(b, x).astype(INT64).tensor
    return emit_map(b, "copy", [x], INT64, integers=True, order=range(len(x.shape)))


def _offsets(b: Builder, sizes: Shape, indices: Sequence[Value]) -> Tensor:
    """Flat positions in axes of these sizes. Each index is checked against its own axis."""
    offsets = b.constant(0, INT64)
    for axis, value in enumerate(indices):
        index = b.tensor(value) if is_tuned(value.dtype) else _positions(b, value)
        size, step = b.size(sizes[axis]), b.size(math.prod(sizes[axis + 1 :]))
        offsets = emit_map(b, "index", [offsets, index], INT64, integers=True, size=size, step=step)
    return offsets


@lowers("take", any_dtype=True)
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


@lowers("put", any_dtype=True)
def lower_put(node: Node) -> Lowering | Decline:
    op, (x, indices, values) = node.op, node.inputs
    assert isinstance(op, ops.Put)

    def lower(b: Builder, chain: Chain) -> Tensor:
        operands = b.tensor(x), _positions(b, indices), b.tensor(values)
        return b.add("Put", operands, x.dtype, node.output.shape, axis=op.axis, wraps=op.wrap)

    return unless(changes_codes(node, [x, values]), lower)


@lowers("index", any_dtype=True)
def lower_index(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        x, indices = b.tensor(node.inputs[0]), node.inputs[1:]
        sizes = x.shape[: len(indices)]
        offsets = _offsets(b, sizes, indices)
        rows = b.view("Reshape", x, (math.prod(sizes), *x.shape[len(indices) :]))
        return b.add("Take", [rows, offsets], x.dtype, node.output.shape)

    return unless(changes_codes(node, node.inputs[:1]), lower)


@lowers("gather", any_dtype=True)
def lower_gather(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        x, indices = node.inputs
        operands = b.tensor(x), _positions(b, indices)
        return b.add("Gather", operands, x.dtype, node.output.shape, axis=node.op.attributes["axis"])

    return unless(changes_codes(node, node.inputs[:1]), lower)


@falls_back("index_put", quantized=True)
def lower_index_put(node: Node) -> Lowering | Decline:
    op, (x, values, *indices) = node.op, node.inputs
    assert isinstance(op, ops.IndexPut)
    if op.accumulate and x.quant:
        return Decline("it adds quantized values")

    def lower(b: Builder, chain: Chain) -> Tensor:
        offsets, row = Term(b, _offsets(b, x.shape[: len(indices)], indices)), x.shape[len(indices) :]
        rows = term(b, values).expand(*offsets.shape, *row).reshape(offsets.size, *row)
        where = offsets.reshape(offsets.size, *[1] * len(row))
        return term(b, x).scatter("add" if op.accumulate else "copy", 0, where, rows, len(indices)).tensor

    return unless(changes_codes(node, [x, values]), lower)


# combination: (function, what it starts from without x's own element; None for any one of the values)
_COMBINATIONS = {
    "last": ("copy", None),
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "max": ("maximum", None),
    "min": ("minimum", None),
}


@falls_back("scatter")
def lower_scatter(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.Scatter)
    function, start = _COMBINATIONS[op.combine]

    def lower(b: Builder, chain: Chain) -> Tensor:
        x, indices, values = (term(b, value).widened() for value in node.inputs)
        indices = indices.astype(INT64)
        if not op.include_self and op.combine != "last":
            x = x.scatter("copy", op.axis, indices, values if start is None else values.like(start))
        x = x.scatter(function, op.axis, indices, values)
        if op.combine == "mean":
            own, one = (constant(b, number, INT64) for number in (op.include_self, 1))
            counts = own.expand(*x.shape).scatter("add", op.axis, indices, one).apply("maximum", 1)
            x = x / counts.astype(x.dtype) if x.is_real else x.astype(INT64) // counts
        return x.astype(node.output.dtype).tensor

    return lower
