"""Ops that follow indices, which the kernels check."""

import math
from collections.abc import Sequence

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, constant, table
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import emit_map, stored
from delegate_xnnpack_like.lowerings.gemm import weight_problem
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, changes_codes, lowers, not_real, unless
from delegate_xnnpack_like.views import View, dense_strides


def split_at(b: Builder, x: View, axis: int) -> tuple[View, list[int], int, int]:
    """`x` with no gaps, its axes' order in memory, and the sizes outside and inside `axis` in that order."""
    order = x.order if x.is_dense(x.order) else list(range(len(x.shape)))
    sizes, position = [x.shape[a] for a in order], order.index(axis)
    return b.dense(x, order), order, math.prod(sizes[:position]), math.prod(sizes[position + 1 :])


def _positions(b: Builder, indices: View) -> View:
    if indices.dtype == INT64:
        return b.dense(indices)
    return emit_map(b, "copy", [indices], INT64, integers=True, order=range(len(indices.shape)))


def take(b: Builder, x: View, axis: int, indices: View, wraps: bool = False) -> View:
    """The result has one axis for all the indices."""
    x, order, outer, inner = split_at(b, x, axis)
    out = b.new(x.dtype, (*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), order)
    b.split(
        "take", outer * indices.size, inner + 4, out=out, x=x, indices=_positions(b, indices), outer=outer,
        size=x.shape[axis], count=indices.size, inner=inner * x.dtype.itemsize, wraps=wraps,
    )  # fmt: skip
    return out


def _take_quantized(b: Builder, weight: Value, indices: View, wraps: bool) -> View:
    def pack() -> tuple[View, View, View | None, int, int]:
        assert weight.quant is not None
        parts = packing.grouped(weight.data, weight.quant)
        codes = packing.padded_depth(parts.codes, 8 // parts.bits)
        codes = codes if parts.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        zero_point = None if parts.zero_point is None else table(parts.zero_point)
        return table(codes), table(parts.scale), zero_point, parts.bits, parts.group

    codes, scale, zero_point, bits, group = b.packed(weight, "table", pack)
    size, width = weight.type.static_shape
    out = b.new(FLOAT32, (indices.size, width))
    b.split(
        "take_quantized", indices.size, 4 * width, out=out, x=codes, indices=_positions(b, indices), scale=scale,
        zero=zero_point, size=size, count=indices.size, inner=width, wraps=wraps, bits=bits, group=group,
    )  # fmt: skip
    return out


@lowers("take")
def lower_take(node: Node) -> Lowering | Decline:
    op, (x, indices), result = node.op, node.inputs, node.output
    assert isinstance(op, ops.Take)
    moved = changes_codes(node, [x])
    if moved is None:
        return lambda b, _: take(b, b.view(x), op.axis, b.view(indices), op.wrap)
    if not (x.quant and x.type.rank == 2 and op.axis == 0):
        return moved
    problem = weight_problem(x, x)
    return unless(
        not_real(result) if problem is None else problem,
        lambda b, _: stored(b, _take_quantized(b, x, b.view(indices), op.wrap), result.type),
    )


def updated(b: Builder, node: Node) -> View:
    """A dense copy of the node's first operand, to be changed. For state, the copy is the state itself."""
    out = b.homes.get(node.output) or b.new(node.output.dtype, node.output.type.static_shape)
    return b.copy(b.view(node.inputs[0]), out)


@lowers("put")
def lower_put(node: Node) -> Lowering | Decline:
    op, (x, indices, values) = node.op, node.inputs
    assert isinstance(op, ops.Put)

    def lower(b: Builder, chain: Chain) -> View:
        out, positions = updated(b, node), _positions(b, b.view(indices))
        outer, inner = math.prod(out.shape[: op.axis]), math.prod(out.shape[op.axis + 1 :])
        b.split(
            "put", outer, positions.size * inner, out=out, x=b.dense(b.view(values)), indices=positions, outer=outer,
            size=out.shape[op.axis], count=positions.size, inner=inner * out.dtype.itemsize, wraps=op.wrap,
        )  # fmt: skip
        return out

    return unless(changes_codes(node, [x, values]), lower)


def _offsets(
    b: Builder, start: View, indices: Sequence[View], sizes: Sequence[int], steps: Sequence[int], wraps: bool
) -> View:
    for index, size, step in zip(indices, sizes, steps, strict=True):
        start = emit_map(b, "index", [start, index], INT64, integers=True, size=size, step=step, wraps=wraps)
    return start


@lowers("index")
def lower_index(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        x, *indices = map(b.view, node.inputs)
        sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
        offsets = _offsets(b, constant(0, INT64), indices, sizes, dense_strides(sizes), wraps=True)
        return take(b, b.reshape(x, (math.prod(sizes), *rest)), 0, offsets)

    return unless(changes_codes(node, node.inputs[:1]), lower)


@lowers("gather")
def lower_gather(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        assert isinstance(node.op, ops.Gather)
        x, indices, axis = b.dense(b.view(node.inputs[0])), b.view(node.inputs[1]), node.op.axis
        steps = dense_strides(x.shape)
        grids = np.indices(indices.shape, INT64, sparse=True)
        start = sum(
            (grid * step for a, (grid, step) in enumerate(zip(grids, steps, strict=True)) if a != axis), np.int64(0)
        )
        offsets = _offsets(b, constant(start), [indices], [x.shape[axis]], [steps[axis]], wraps=False)
        return take(b, x._replace(shape=(x.size,), strides=(1,)), 0, offsets)

    return unless(changes_codes(node, node.inputs[:1]), lower)
