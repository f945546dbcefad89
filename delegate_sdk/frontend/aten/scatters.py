"""Overloads that write, or accumulate, at positions given by a tensor."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.aten.indexing import at_least_1d
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts
from delegate_sdk.ir import Value, dims
from delegate_sdk.ir.types import INT64
from delegate_sdk.ops.movement import resized

_COMBINATIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def _scatter(
    b: Builder, x: Value, axis: int, indices: Value, source: Operand, reduce: str = "last", include_self: bool = True
) -> Value:
    if 0 in indices.shape:
        return x
    indices, values = at_least_1d(b, indices), b.cast(source, x.dtype)
    for other, (size, needed) in enumerate(zip(values.shape, indices.shape, strict=False)):
        values = values if size == needed else b.add(ops.Slice(other, 0, needed), values)
    op = ops.Scatter(axis_of(x, axis), _COMBINATIONS.get(reduce, reduce), include_self)
    return b.reshape(b.add(op, at_least_1d(b, x), indices, b.expand(values, indices.shape)), x.shape)


converts("scatter_add")(lambda b, x, axis, indices, source: _scatter(b, x, axis, indices, source, "sum"))


@converts("index_reduce")
def _index_reduce(
    b: Builder, x: Value, axis: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    source = at_least_1d(b, source)
    indices = b.reshape(indices, resized((1,) * source.type.rank, axis_of(x, axis), indices.type.size))
    return _scatter(b, x, axis, b.expand(indices, source.shape), source, reduce, include_self)


@converts("index_add")
def _index_add(b: Builder, x: Value, axis: int, indices: Value, source: Value, alpha: Operand) -> Value:
    return _index_reduce(b, x, axis, indices, source if alpha == 1 else b.apply("mul", source, alpha), "sum")


@converts("put")
def _put(b: Builder, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = [b.reshape(part, (part.type.size,)) for part in (x, source, b.cast(indices, INT64))]
    return b.reshape(b.add(ops.IndexPut(accumulate), *flat), x.shape)


def _into_planes(b: Builder, values: Value, indices: Value, axes: int, combine: str) -> Value:
    """Zeros, with values at the flat positions in each plane that a max pool gave."""
    planes = dims.product(values.shape[:-axes])
    zeros = b.full((planes, dims.product(b.result.shape[-axes:])), 0, values.dtype)
    rows = (b.reshape(part, (planes, dims.product(values.shape[-axes:]))) for part in (indices, values))
    return b.reshape(b.add(ops.Scatter(1, combine), zeros, *rows), b.result.shape)


@converts("max_unpool2d", "max_unpool3d")
def _max_unpool(b: Builder, x: Value, indices: Value, sizes: Sequence[int], *_: Any) -> Value:
    return _into_planes(b, x, indices, len(sizes), "last")


converts("max_pool2d_with_indices_backward")(lambda b, gradient, *rest: _into_planes(b, gradient, rest[-1], 2, "sum"))
