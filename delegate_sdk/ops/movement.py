"""Ops that rearrange elements. Axes are never negative."""

from typing import Any

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim, Shape
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Kernel, Op
from delegate_sdk.ir.types import Array, DType, TensorType, broadcast_shapes, require, shapes_may_match
from delegate_sdk.ops.registry import check_axes, common_dtype, register


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The numpy index that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def resized(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with `axis` replaced by `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@register
class Reshape(Op):
    name = "reshape"
    moves = True
    shape: tuple[Dim, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(not dims.provably_differ(x.size, dims.product(self.shape)), "the element counts differ")
        return x.with_shape(self.shape)

    def evaluate(self, x: Any) -> Any:
        return x.reshape(self.shape)


@register
class Permute(Op):
    name = "permute"
    moves = True
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.axes) == list(range(x.rank)), "the axes are not a permutation")
        return x.with_shape([x.shape[axis] for axis in self.axes])

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)


@register
class Expand(Op):
    """Broadcasts to `shape`."""

    name = "expand"
    moves = True
    shape: tuple[Dim, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(shapes_may_match(broadcast_shapes(self.shape, x.shape), self.shape), "it would shrink an axis")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Any:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]


class _Window(Op):
    """The elements start, start + step, ... of one axis, `size` of them, all inside the tensor."""

    axis: int
    start: Dim
    size: Dim
    step: int = 1

    def window_shape(self, x: TensorType) -> Shape:
        check_axes(x, self.axis)
        require(self.step > 0 and dims.bounds(self.start)[1] >= 0, "the start or step is negative")
        last = self.start + (self.size - 1) * self.step
        require(self.size == 0 or not dims.provably_le(x.shape[self.axis], last), "it ends outside the tensor")
        return resized(x.shape, self.axis, self.size)

    @property
    def index(self) -> tuple[Any, ...]:  # public
        return along(self.axis, slice(self.start, self.start + self.size * self.step, self.step))


@register
class Slice(_Window):
    name = "slice"
    moves = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.window_shape(x))

    def evaluate(self, x: Array) -> Any:
        return x[self.index]


class Update(Op):
    """Base of the ops whose result is operand 0 with some elements overwritten."""

    updates = True

    def evaluate(self, x: Array, *rest: Array) -> Array:
        result = np.array(x, order="C")
        self.update(result, *rest)
        return result

    def arithmetic(self, node: Node) -> Dim:
        return 0


@register
class SliceUpdate(_Window, Update):
    name = "slice_update"

    def infer(self, x: TensorType, values: TensorType) -> TensorType:
        require(shapes_may_match(values.shape, self.window_shape(x)), "the values do not fill the slice")
        return x.with_dtype(common_dtype(x, values))

    def update(self, x: Array, values: Array) -> None:
        x[self.index] = values


@register
class Concat(Op):
    name = "concat"
    moves = True
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        first = parts[0]
        check_axes(first, self.axis)
        total: Dim = 0
        for part in parts:
            same = shapes_may_match(resized(part.shape, self.axis), resized(first.shape, self.axis))
            require(same and part.rank == first.rank, "the other axes differ")
            total = total + part.shape[self.axis]
        return TensorType(common_dtype(*parts), resized(first.shape, self.axis, total))

    def evaluate(self, *parts: Array) -> Any:
        return np.concatenate(parts, self.axis)


@register
class Pad(Op):
    """Adds `before` and `after` elements to each axis: `value`, or by numpy's mode "reflect", "edge" or "wrap"."""

    name = "pad"
    before: tuple[Dim, ...]
    after: tuple[Dim, ...]
    mode: str = "constant"
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        require(self.mode in ("constant", "reflect", "edge", "wrap"), "the mode is unknown")
        require(all(dims.bounds(n)[1] >= 0 for n in self.before + self.after), "padding is negative")
        if self.mode != "constant":
            axes = zip(self.before, x.shape, self.after, strict=True)
            require(all(n != 0 or dims.bounds(a + b)[0] <= 0 for a, n, b in axes), "an axis has nothing to repeat")
        elif x.dtype.kind in "iu":
            limits = np.iinfo(x.dtype)
            require(limits.min - 1 < self.value < limits.max + 1, f"the value does not fit {x.dtype}")
        return x.with_shape([a + n + b for a, n, b in zip(self.before, x.shape, self.after, strict=True)])

    def evaluate(self, x: Array) -> Any:
        widths: Any = list(zip(self.before, self.after, strict=True))
        extra: Any = {"constant_values": self.value} if self.mode == "constant" else {"mode": self.mode}
        return np.pad(x, widths, **extra) if widths else x

    def arithmetic(self, node: Node) -> Dim:
        return 0


@register
class Bitcast(Op):
    """The same little-endian bytes as another dtype. If that has another width, the last axis grows or shrinks."""

    name = "bitcast"
    sees_quantization = True
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.quant is None, "its operand is not quantized")
        require(self.dtype.kind != "b", "most bytes are not bools")
        if x.dtype.itemsize == self.dtype.itemsize:
            return x.with_dtype(self.dtype)
        require(x.rank, "a scalar keeps its width")
        width, row_bytes = self.dtype.itemsize, x.shape[-1] * x.dtype.itemsize
        require(not dims.provably_differ(row_bytes % width, 0), "a row's bytes do not fill whole elements")
        return TensorType(self.dtype, (*x.shape[:-1], row_bytes // width))

    def kernel(self, node: Node) -> Kernel:
        shape = node.output.type.static_shape
        return lambda x: [np.ascontiguousarray(x).reshape(-1).view(self.dtype).reshape(shape)]

    def arithmetic(self, node: Node) -> Dim:
        return 0
