"""Overloads that copy, cast, rearrange or create tensors."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, Expr, Value, dims
from delegate_sdk.ir.types import FLOAT64, INT64, is_float
from delegate_sdk.ops.movement import resized

# The result is the first argument, in the result's dtype.
_COPIES = """clone alias detach detach_copy alias_copy contiguous lift_fresh lift_fresh_copy _to_copy to.dtype
    to.dtype_layout to.device to.other type_as prims::convert_element_type"""
# The result is the first argument, in the result's shape.
_RESHAPES = """view view_copy _unsafe_view reshape reshape_as view_as flatten.using_ints unflatten.int squeeze
    squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims unsqueeze unsqueeze_copy"""
# overload: the fill, for tensors whose shape and dtype are the result's
_FILLS = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], 0),
    **dict.fromkeys(["empty.memory_format", "empty_like", "new_empty", "empty_strided"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
}

converts(*_COPIES.split())(lambda b, x, *_, **__: x)
converts(*_RESHAPES.split())(lambda b, x, *_: b.reshape(x, b.result.shape))
converts("expand", "expand_copy", "expand_as", "broadcast_to")(lambda b, x, _: b.expand(x, b.result.shape))
converts("copy")(lambda b, _, source, *__: b.expand(b.cast(source, b.result.dtype), b.result.shape))
for _name, _fill in _FILLS.items():
    converts(_name)(lambda b, *_, fill=_fill: b.full(b.result.shape, fill, b.result.dtype))


@converts("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", "fill.Tensor")
def _full(b: Builder, *args: Any) -> Value:
    return b.full(b.result.shape, args[-1], b.result.dtype)


@converts("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _dropout(b: Builder, x: Value, probability: float, training: bool) -> Value:
    if training and probability:
        raise Refusal("dropout is in training mode; call model.eval() before export")
    return x


@converts("arange.start", "arange.start_step")
def _arange(b: Builder, start: Operand, end: Operand, step: Operand = 1) -> Value:
    counts = b.add(ops.Arange(b.result.shape[0]))
    dtype = FLOAT64 if is_float(b.result.dtype) else INT64
    counts = counts if step == 1 else b.apply("mul", counts, step, dtype=dtype)
    return counts if start == 0 else b.apply("add", counts, start, dtype=dtype)


converts("arange")(lambda b, end: _arange(b, 0, end))
converts("permute", "permute_copy")(lambda b, x, axes: b.permute(x, [axis_of(x, axis) for axis in axes]))
converts("t", "t_copy", "numpy_T")(lambda b, x: b.permute(x, range(x.type.rank)[::-1]))


@converts("transpose.int", "transpose_copy.int")
def _transpose(b: Builder, x: Value, first: int, second: int) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return b.permute(x, [swap.get(axis, axis) for axis in range(x.type.rank)])


def from_end(index: Dim, size: Dim) -> Dim:
    """An index that may be negative, counted from the start."""
    if not isinstance(index, int | Expr):
        raise Refusal("a position depends on the data; index with a tensor instead")
    return index + size * dims.apply("le", index, -1)


def slice_start(start: Dim | None, size: Dim) -> Dim:
    return 0 if start is None else dims.minimum(dims.maximum(from_end(start, size), 0), size)


@converts("slice.Tensor", "slice_copy.Tensor")
def _slice(b: Builder, x: Value, axis: int, start: Dim | None, end: Dim | None, step: int) -> Value:
    axis = axis_of(x, axis)
    return b.add(ops.Slice(axis, slice_start(start, x.shape[axis]), b.result.shape[axis], step), x)


@converts("select.int", "select_copy.int")
def _select(b: Builder, x: Value, axis: int, index: Dim) -> Value:
    axis = axis_of(x, axis)
    return b.reshape(b.add(ops.Slice(axis, from_end(index, x.shape[axis]), 1), x), b.result.shape)


@converts("slice_scatter")
def _slice_scatter(
    b: Builder, x: Value, values: Value, axis: int, start: Dim | None, end: Dim | None, step: int
) -> Value:
    axis = axis_of(x, axis)
    return b.add(
        ops.SliceUpdate(axis, slice_start(start, x.shape[axis]), values.shape[axis], step), x, b.cast(values, x.dtype)
    )


@converts("select_scatter")
def _select_scatter(b: Builder, x: Value, values: Value, axis: int, index: Dim) -> Value:
    axis = axis_of(x, axis)
    values = b.reshape(b.cast(values, x.dtype), resized(x.shape, axis, 1))
    return b.add(ops.SliceUpdate(axis, from_end(index, x.shape[axis]), 1), x, values)


@converts("split.Tensor", "split.sizes", "split_with_sizes", "split_with_sizes_copy", "split_copy.Tensor", "chunk")
def _split(b: Builder, x: Value, _: Any, axis: int) -> list[Value]:
    axis, parts = axis_of(x, axis), []
    start: Dim = 0
    for result in b.results:
        parts.append(b.add(ops.Slice(axis, start, result.shape[axis]), x))
        start = start + result.shape[axis]
    return parts


@converts("cat", "concat", "concatenate")
def _cat(b: Builder, tensors: Sequence[Value], axis: int) -> Value:
    axis %= b.result.rank
    parts = [b.cast(x, b.result.dtype) for x in tensors if x.type.rank == b.result.rank and x.shape[axis] != 0]
    return b.add(ops.Concat(axis), *parts) if parts else b.full(b.result.shape, 0, b.result.dtype)


@converts("pad")
def _pad(b: Builder, x: Value, widths: Sequence[Dim], mode: str, value: float | None) -> Value:
    rank = x.type.rank
    pairs = [(0, 0)] * (rank - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2], strict=True))
    before, after = (tuple(dims.maximum(pair[side], 0) for pair in pairs) for side in (0, 1))
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    x = b.add(ops.Pad(before, after, mode, value or 0.0), x)
    for axis, (pair, size) in enumerate(zip(pairs, b.result.shape, strict=True)):
        if not all(dims.provably_le(0, width) for width in pair):  # negative padding crops
            x = b.add(ops.Slice(axis, dims.maximum(-pair[0], 0), size), x)
    return x


converts("constant_pad_nd")(lambda b, x, widths, value: _pad(b, x, widths, "constant", value))
converts(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda b, x, widths: _pad(b, x, widths, "reflect", None))
converts(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda b, x, widths: _pad(b, x, widths, "replicate", None))
