"""Overloads that read or write a range or a position of one axis.

A position from data stays a tensor wherever the result's size allows, so that a new position needs no new plan.
"""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, axis_of, converts
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ir.types import INT64
from delegate_sdk.ops.movement import resized

Position = Dim | Value | None


def from_end(index: Dim, size: Dim) -> Dim:
    """An index that may be negative, counted from the start."""
    return index + size * dims.apply("le", index, -1)


def _clamped(index: Dim | None, size: Dim, default: Dim) -> Dim:
    if index is None or dims.provably_le(1 << 62, index):
        return default if index is None else size
    return dims.minimum(dims.maximum(from_end(index, size), 0), size)


def _from_end_tensor(b: Builder, index: Value, size: Dim) -> Value:
    return b.add(ops.Where(), b.apply("lt", index, 0), b.apply("add", index, size), index)


def _range(b: Builder, start: Position, end: Position, step: int, size: Dim, length: Dim) -> Value:
    """The indices of a slice that export found to have this length, which each call checks."""

    def clamped(index: Position, default: Dim) -> Value:
        if not isinstance(index, Value):
            return b.cast(_clamped(index, size, default), INT64)
        return b.apply("minimum", b.apply("maximum", _from_end_tensor(b, index, size), 0), size)

    first, last = clamped(start, 0), clamped(end, size)
    span = b.apply("maximum", b.apply("sub", last, first), 0)
    fits = b.apply("and", b.apply("gt", span, (length - 1) * step), b.apply("le", span, length * step))
    b.around.assume(fits, f"a slice has {length} elements")
    steps = b.add(ops.Arange(length))
    return b.apply("add", steps if step == 1 else b.apply("mul", steps, step), first)


def _as_sizes(b: Builder, positions: tuple[Position, ...], first: int) -> list[Any]:
    """`positions` are the op's arguments from the one numbered `first`."""
    return [b.dim(b.examples[first + i]) if isinstance(x, Value) else x for i, x in enumerate(positions)]


@converts("slice.Tensor", "slice_copy.Tensor", sized_by_data=True)
def _slice(b: Builder, x: Value, axis: int, start: Position, end: Position, step: int) -> Value:
    axis = axis_of(x, axis)
    size, length = x.shape[axis], b.result.shape[axis] if b.results else None
    by_data = any(isinstance(index, Value) or b.around.is_from_data(index) for index in (start, end, size))
    if length is not None and Value in map(type, (start, end)) and not b.around.is_from_data(length):
        return b.add(ops.Take(axis), x, _range(b, start, end, step, size, length))
    low, high = _as_sizes(b, (start, end), 2)
    first = _clamped(low, size, 0)
    if length is None or by_data:
        length = (dims.maximum(_clamped(high, size, size) - first, 0) + step - 1) // step
    return b.add(ops.Slice(axis, first, length, step), x)


@converts("slice_scatter")
def _slice_scatter(b: Builder, x: Value, values: Value, axis: int, start: Position, end: Position, step: int) -> Value:
    axis, values = axis_of(x, axis), b.cast(values, x.dtype)
    size, length = x.shape[axis], values.shape[axis]
    if any(isinstance(index, Value) or b.around.is_from_data(index) for index in (start, end)):
        return b.add(ops.Put(axis), x, _range(b, start, end, step, size, length), values)
    return b.add(ops.SliceUpdate(axis, _clamped(_as_sizes(b, (start,), 3)[0], size, 0), length, step), x, values)


@converts("select.int", "select_copy.int")
def _select(b: Builder, x: Value, axis: int, index: Dim | Value) -> Value:
    axis = axis_of(x, axis)
    if isinstance(index, Value):
        return b.add(ops.Take(axis, wrap=True), x, index)
    return b.reshape(b.add(ops.Slice(axis, from_end(index, x.shape[axis]), 1), x), b.result.shape)


@converts("select_scatter")
def _select_scatter(b: Builder, x: Value, values: Value, axis: int, index: Dim | Value) -> Value:
    axis = axis_of(x, axis)
    values = b.reshape(b.cast(values, x.dtype), resized(x.shape, axis, 1))
    if isinstance(index, Value):
        return b.add(ops.Put(axis, wrap=True), x, b.reshape(index, (1,)), values)
    return b.add(ops.SliceUpdate(axis, from_end(index, x.shape[axis]), 1), x, values)


@converts("narrow", "narrow_copy")
def _narrow(b: Builder, x: Value, axis: int, start: Dim | Value, _: Any) -> Value:
    axis = axis_of(x, axis)
    if not isinstance(start, Value):
        return b.add(ops.Slice(axis, from_end(start, x.shape[axis]), b.result.shape[axis]), x)
    start = _from_end_tensor(b, start, x.shape[axis])
    return b.add(ops.Take(axis), x, b.apply("add", b.add(ops.Arange(b.result.shape[axis])), start))


@converts("unbind.int", "unbind_copy.int")
def _unbind(b: Builder, x: Value, axis: int) -> list[Value]:
    return [_select(b, x, axis, index) for index in range(len(b.results))]
