"""Ops that read or write at positions computed at run time. An index out of range is an InputError."""

from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import FLOAT32, Array, TensorType, broadcast_shapes, require, shapes_may_match
from delegate_sdk.ops.movement import Update, along, resized
from delegate_sdk.ops.registry import check_axes, common_dtype, register


def checked(indices: Array, size: int, wrap: bool = False) -> Array:
    """`indices`, once they are known to fit an axis of `size`; with `wrap`, negative ones count from its end."""
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not (-size if wrap else 0) <= index < size:
                raise InputError(f"index {index} is out of range for an axis of size {size}")
    return indices


def picks_rows(kernel: Kernel) -> Kernel:
    """Marks a kernel that needs only `shape` and indexing of its first operand, which may then stay packed."""
    vars(kernel)["picks_rows"] = True
    return kernel


def real_rows(stored: Array, type_: TensorType, indices: Array, axis: int = 0) -> Array:
    """The real numbers at `indices` on `axis`. Only these are widened or dequantized, since a table may be huge."""
    rows, quant = np.asarray(stored[along(axis, indices)]), type_.quant
    if quant is None or quant.per_tensor:
        return to_real(rows, type_)
    blocks = along(axis, indices.astype(np.intp) // max(stored.shape[axis] // max(quant.scale.shape[axis], 1), 1))
    scale, zero_point = (quant.spread(p[blocks], rows.shape) for p in (quant.scale, quant.zero_point))
    return np.asarray((rows.astype(FLOAT32) - zero_point.astype(FLOAT32)) * scale)


@register
class Take(Op):
    """x[:, ..., indices] on `axis`. An embedding is a take on axis 0."""

    name = "take"
    moves = True
    axis: int = 0
    wrap: bool = False

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axes(x, self.axis)
        common_dtype(indices, kinds="i")
        return x.with_shape(resized(x.shape, self.axis, *indices.shape))

    def evaluate(self, x: Array, indices: Array) -> Any:
        return x[along(self.axis, checked(indices, x.shape[self.axis], self.wrap))]

    def kernel(self, node: Node) -> Kernel:
        table, quant = node.inputs[0].type, node.inputs[0].quant
        same_codes = quant is None or quant.per_tensor
        same_codes &= (table.dtype, quant) == (node.output.dtype, node.output.quant)

        def run(stored: Array, indices: Array) -> list[Array]:
            if same_codes:
                return [np.asarray(self.evaluate(stored, indices))]
            indices = checked(indices, stored.shape[self.axis], self.wrap)
            return [to_stored(real_rows(stored, table, indices, self.axis), node.output.type)]

        return picks_rows(run)


@register
class Put(Update):
    """x[:, ..., indices] = values on `axis`, for a vector of indices. Of equal indices the last wins."""

    name = "put"
    axis: int = 0
    wrap: bool = False

    def infer(self, x: TensorType, indices: TensorType, values: TensorType) -> TensorType:
        check_axes(x, self.axis)
        common_dtype(indices, kinds="i")
        fits = indices.rank == 1 and shapes_may_match(values.shape, resized(x.shape, self.axis, *indices.shape))
        require(fits, "the values do not match the indices")
        return x.with_dtype(common_dtype(x, values))

    def update(self, x: Array, indices: Array, values: Array) -> None:
        x[along(self.axis, checked(indices, x.shape[self.axis], self.wrap))] = values


def _indexed_shape(x: TensorType, indices: tuple[TensorType, ...]) -> TensorType:
    require(0 < len(indices) <= x.rank, "there must be one to rank indices")
    for index in indices:
        common_dtype(index, kinds="i")
    return x.with_shape((*broadcast_shapes(*(index.shape for index in indices)), *x.shape[len(indices) :]))


def _leading(x: Array, indices: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(checked(index, size, wrap=True) for index, size in zip(indices, x.shape, strict=False))


@register
class Index(Op):
    """x[i, j, ...] on the leading axes, with indices that broadcast and may be negative."""

    name = "index"
    moves = True

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return _indexed_shape(x, indices)

    def evaluate(self, x: Array, *indices: Array) -> Any:
        return x[_leading(x, indices)]


@register
class IndexPut(Update):
    """x[i, j, ...] = values, or += with `accumulate`. The operands are x, values, then the indices."""

    name = "index_put"
    accumulate: bool = False

    def infer(self, x: TensorType, values: TensorType, *indices: TensorType) -> TensorType:
        target = _indexed_shape(x, indices).shape
        require(shapes_may_match(broadcast_shapes(target, values.shape), target), "the values do not fit")
        return x.with_dtype(common_dtype(x, values))

    def update(self, x: Array, values: Array, *indices: Array) -> None:
        if self.accumulate:
            np.add.at(x, _leading(x, indices), values)
        else:
            x[_leading(x, indices)] = values


@register
class Gather(Op):
    """result[i, j, k] = x[i, indices[i, j, k], k] for axis 1. The other axes have equal sizes."""

    name = "gather"
    moves = True
    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axes(x, self.axis)
        common_dtype(indices, kinds="i")
        same = shapes_may_match(resized(x.shape, self.axis), resized(indices.shape, self.axis))
        require(same and x.rank == indices.rank, "the other axes differ")
        return x.with_shape(indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Any:
        return np.take_along_axis(x, checked(indices, x.shape[self.axis]), self.axis)


_COMBINERS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@register
class Scatter(Op):
    """x[i, indices[i, j, k], k] = values[i, j, k] for axis 1; the other axes may be shorter than x's.

    Values that meet are combined by "sum", "mean", "prod", "max" or "min", with x's own element if `include_self`.
    With "last", the last one wins.
    """

    name = "scatter"
    axis: int
    combine: str = "last"
    include_self: bool = True

    def infer(self, x: TensorType, indices: TensorType, values: TensorType) -> TensorType:
        check_axes(x, self.axis)
        common_dtype(indices, kinds="i")
        require(self.combine == "last" or self.combine in _COMBINERS, "the combination is unknown")
        require(x.rank == indices.rank and shapes_may_match(indices.shape, values.shape), "the values do not fit")
        return x.with_dtype(common_dtype(x, values))

    def evaluate(self, x: Array, indices: Array, values: Array) -> Any:
        axes: list[Array] = list(np.indices(indices.shape, sparse=True))
        axes[self.axis] = checked(indices, x.shape[self.axis])
        where, result = _leading(x, tuple(axes)), np.array(x)
        if self.combine == "last":
            result[where] = values
            return result
        if not self.include_self:
            result[where] = {"sum": 0, "mean": 0, "prod": 1}.get(self.combine, values)
        _COMBINERS[self.combine].at(result, where, values)
        if self.combine != "mean":
            return result
        counts = np.full(x.shape, int(self.include_self))
        np.add.at(counts, where, 1)
        return (np.divide if x.dtype.kind == "f" else np.floor_divide)(result, np.maximum(counts, 1))
