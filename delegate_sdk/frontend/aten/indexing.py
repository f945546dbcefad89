"""Overloads that index with tensors."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.aten.selections import coordinates, flat
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ir.types import broadcast_shapes
from delegate_sdk.ops.movement import resized


def at_least_1d(b: Builder, x: Value) -> Value:
    return b.reshape(x, x.shape or (1,))


converts("take")(lambda b, x, indices: b.add(ops.Take(wrap=True), b.reshape(x, (x.type.size,)), indices))
converts("embedding")(lambda b, table, indices, *_: b.add(ops.Take(), table, indices))


@converts("index_select")
def _index_select(b: Builder, x: Value, axis: int, indices: Value) -> Value:
    return b.reshape(b.add(ops.Take(axis_of(x, axis)), at_least_1d(b, x), at_least_1d(b, indices)), b.result.shape)


@converts("index_copy")
def _index_copy(b: Builder, x: Value, axis: int, indices: Value, values: Value) -> Value:
    axis, x, indices = axis_of(x, axis), at_least_1d(b, x), at_least_1d(b, indices)
    values = b.reshape(values, resized(x.shape, axis, *indices.shape))
    return b.reshape(b.add(ops.Put(axis), x, indices, values), b.result.shape)


@converts("gather")
def _gather(b: Builder, x: Value, axis: int, indices: Value, sparse_grad: bool) -> Value:
    if 0 in b.result.shape:
        return b.full(b.result.shape, 0, x.dtype)
    axis, x, indices = axis_of(x, axis), at_least_1d(b, x), at_least_1d(b, indices)
    for other, size in enumerate(indices.shape):
        if other != axis and size != x.shape[other]:
            x = b.add(ops.Slice(other, 0, size), x)
    return b.reshape(b.add(ops.Gather(axis), x, indices), b.result.shape)


def _split_indices(x: Value, indices: Sequence[Value | None]) -> tuple[list[Value], list[int], list[int]]:
    """The index tensors; the order that puts their axes first; and the order of PyTorch's result from Index's."""
    axes, tensors = [i for i, index in enumerate(indices) if index is not None], [i for i in indices if i is not None]
    rank, rest = len(broadcast_shapes(*(index.shape for index in tensors))), x.type.rank - len(axes)
    lead = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0  # adjacent indices keep their place
    result_order = [*range(rank, rank + lead), *range(rank), *range(rank + lead, rank + rest)]
    return tensors, axes + [axis for axis in range(x.type.rank) if axis not in axes], result_order


def _without_masks(b: Builder, indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates that it selects, on as many axes as it has."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or index.dtype.kind == "i":
            plain.append(index)
        elif not index.shape:
            raise Refusal("the index is a single bool; give it an axis, or use torch.where")
        else:
            found = coordinates(b, index)
            plain += [flat(b, b.add(ops.Slice(1, axis, 1), found)) for axis in range(index.type.rank)]
    return plain


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@converts("index.Tensor", "_unsafe_index.Tensor", sized_by_data=True)
def _index(b: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    tensors, order, result_order = _split_indices(x, _without_masks(b, indices))
    if len(tensors) == 1:
        return b.add(ops.Take(order[0], wrap=True), x, tensors[0])
    return b.permute(b.add(ops.Index(), b.permute(x, order), *tensors), result_order)


@converts("index_put", "_unsafe_index_put")
def _index_put(b: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Any:
    values = b.cast(values, x.dtype)
    (axis, mask), *others = ((axis, index) for axis, index in enumerate(indices) if index)
    trailing = x.type.rank - axis - mask.type.rank
    # Under one mask, values that are the same for each chosen position need no count of those positions.
    if mask.dtype.kind == "b" and not others and all(size == 1 for size in values.shape[::-1][trailing:]):
        mask = b.reshape(mask, (*mask.shape, *[1] * trailing))
        values = b.reshape(values, values.shape[max(values.type.rank - trailing, 0) :])
        return b.add(ops.Where(), mask, b.apply("add", x, values) if accumulate else values, x)
    tensors, order, result_order = _split_indices(x, _without_masks(b, indices))
    values = b.reshape(values, (*[1] * len(result_order), *values.shape)[values.type.rank :])
    if len(tensors) == 1 and tensors[0].type.rank == 1 and not accumulate:
        values = b.expand(values, resized(x.shape, order[0], *tensors[0].shape))
        return b.add(ops.Put(order[0], wrap=True), x, tensors[0], values)
    result = b.add(ops.IndexPut(accumulate), b.permute(x, order), b.permute(values, _inverse(result_order)), *tensors)
    return b.permute(result, _inverse(order))


@converts("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    b: Builder, table: Value, indices: Value, offsets: Value, scale_gradient: bool, mode: int, sparse: bool,
    weights: Value | None, include_last_offset: bool, padding: Any = -1,
) -> list[Value]:  # fmt: skip
    op = ops.EmbeddingBag(("sum", "mean", "max")[mode], bool(include_last_offset), None if padding < 0 else padding)
    return [b.add(op, table, indices, offsets, *([weights] if weights else []))]


@converts("embedding_bag.padding_idx")
def _padded_embedding_bag(b: Builder, table: Value, *rest: Any) -> list[Value]:
    arguments: Any = (*rest[:-1], -1 if rest[-1] is None else rest[-1] % table.shape[0])
    return _embedding_bag(b, table, *arguments)


def _steps(b: Builder, count: Dim, step: Dim, start: Operand = 0) -> Value:
    return b.apply("add", b.apply("mul", b.add(ops.Arange(count)), step), start)


@converts("flip", "prims::rev")
def _flip(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    for axis in [axis_of(x, axis) for axis in axes if x.shape]:
        x = b.add(ops.Take(axis), x, _steps(b, x.shape[axis], -1, x.shape[axis] - 1))
    return x


@converts("unfold", "unfold_copy")
def _unfold(b: Builder, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    if not x.shape:
        return b.expand(x, b.result.shape)
    axis = axis_of(x, axis)
    starts = b.reshape(_steps(b, b.result.shape[axis], step), (b.result.shape[axis], 1))
    windows = b.add(ops.Take(axis), x, _steps(b, size, 1, starts))
    return b.permute(windows, [*range(axis + 1), *range(axis + 2, b.result.rank), axis + 1])


def _diagonal_indices(b: Builder, x: Value, count: Dim, offset: Dim, *axes: int) -> list[Value | None]:
    starts = {axis_of(x, axes[0]): dims.maximum(-offset, 0), axis_of(x, axes[1]): dims.maximum(offset, 0)}
    return [_steps(b, count, 1, starts[axis]) if axis in starts else None for axis in range(x.type.rank)]


@converts("diagonal", "diagonal_copy")
def _diagonal(b: Builder, x: Value, *where: Any) -> Value:
    tensors, order, _ = _split_indices(x, _diagonal_indices(b, x, b.result.shape[-1], *where))
    return b.permute(b.add(ops.Index(), b.permute(x, order), *tensors), [*range(1, b.result.rank), 0])


@converts("diagonal_scatter")
def _diagonal_scatter(b: Builder, x: Value, values: Value, *where: Any) -> Value:
    tensors, order, _ = _split_indices(x, _diagonal_indices(b, x, values.shape[-1], *where))
    values = b.permute(b.cast(values, x.dtype), [values.type.rank - 1, *range(values.type.rank - 1)])
    return b.permute(b.add(ops.IndexPut(), b.permute(x, order), values, *tensors), _inverse(order))
