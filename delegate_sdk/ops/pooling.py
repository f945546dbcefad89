"""Pools and resizing over the spatial axes of [batch, channels, ...]."""

import functools
from typing import Any

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT32, FLOAT64, Array, DType, TensorType, require
from delegate_sdk.ops.movement import along
from delegate_sdk.ops.registry import common_dtype, register
from delegate_sdk.ops.windows import padded, taps, window_counts


class Pool(Op):
    """With `ceil_mode`, a last window may hang over the padded input, if it starts inside the input."""

    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False

    def counts(self, sizes: tuple[Dim, ...]) -> list[Dim]:
        after = self.padding
        if self.ceil_mode:
            axes = zip(self.padding, self.stride, self.window, self.dilation, strict=True)
            after = tuple(min(p + s - 1, d * (k - 1)) for p, s, k, d in axes)
        return window_counts(sizes, self.window, self.stride, self.padding, after, self.dilation)

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank >= 3, "it needs batch, channel and spatial axes")
        return TensorType(common_dtype(x, kinds="iuf"), (*x.shape[:2], *self.counts(x.shape[2:])))

    def views(self, x: Array, fill: Any) -> list[Array]:
        counts: Any = self.counts(x.shape[2:])
        axes = zip(counts, self.stride, self.window, self.dilation, x.shape[2:], self.padding, strict=True)
        after = tuple(max((c - 1) * s + d * (k - 1) + 1 - n - p, 0) for c, s, k, d, n, p in axes)
        return list(taps(padded(x, self.padding, after, fill), self.window, self.stride, self.dilation))


@register
class MaxPool(Pool):
    name = "max_pool"

    def evaluate(self, x: Array) -> Any:
        return functools.reduce(np.maximum, self.views(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min))


@register
class AvgPool(Pool):
    """Divides each sum by `divisor`, or else by the window's size, less the padding unless `count_padding`."""

    name = "avg_pool"
    count_padding: bool = True
    divisor: int | None = None

    def divisors(self, sizes: tuple[int, ...]) -> Array:  # public
        """What each output position's sum is divided by."""
        counts: Any = self.counts(sizes)
        lengths = []
        for count, n, k, s, p in zip(counts, sizes, self.window, self.stride, self.padding, strict=True):
            start, margin = np.arange(count) * s - p, p if self.count_padding else 0
            lengths.append(np.minimum(start + k, n + margin) - np.maximum(start, -margin))
        areas = functools.reduce(np.multiply.outer, lengths)
        return np.asarray(areas if self.divisor is None else np.full_like(areas, self.divisor))

    def evaluate(self, x: Array) -> Any:
        return functools.reduce(np.add, self.views(x, 0)) / self.divisors(x.shape[2:]).astype(x.dtype)


@register
class AdaptiveAvgPool(Op):
    name = "adaptive_avg_pool"
    sizes: tuple[Dim, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank == len(self.sizes) + 2, "there is one size for each spatial axis")
        return TensorType(common_dtype(x, kinds="f"), (*x.shape[:2], *self.sizes))

    def evaluate(self, x: Array) -> Any:
        sizes: Any = self.sizes
        if 0 in sizes:
            return np.empty((*x.shape[:2], *sizes))
        for axis, size in enumerate(sizes, 2):
            n = x.shape[axis]
            spans = (slice(i * n // size, -(-(i + 1) * n // size)) for i in range(size))
            x = np.stack([x[along(axis, span)].mean(axis, FLOAT64) for span in spans], axis)
        return x


def cubic_weights(t: Array) -> list[Array]:
    a = -0.75  # PyTorch's choice of Keys' parameter
    near = [((a + 2) * u - (a + 3)) * u * u + 1 for u in (t, 1 - t)]
    far = [((a * u - 5 * a) * u + 8 * a) * u - 4 * a for u in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


@register
class Resize(Op):
    """Interpolation by "nearest", "nearest-exact", "linear" or "cubic". A scale of 0 means the sizes' ratio."""

    name = "resize"
    mode: str
    sizes: tuple[Dim, ...]
    scales: tuple[float, ...]
    align_corners: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(self.mode in ("nearest", "nearest-exact", "linear", "cubic"), "the mode is unknown")
        require(x.rank - 2 == len(self.sizes) == len(self.scales), "there is one size and scale for each spatial axis")
        require(0 not in x.shape[2:], "an axis is empty")
        require(all(scale == 0 or scale >= 2**-24 for scale in self.scales), "a scale is negative, NaN or nearly zero")
        dtype = common_dtype(x, kinds="biuf" if self.mode.startswith("nearest") else "f")
        return TensorType(dtype, (*x.shape[:2], *self.sizes))

    def samples(self, axis: int, n: int, dtype: DType = FLOAT32) -> tuple[Array, Array]:  # public
        """Indices and weights, each [taps, outputs], for spatial `axis` with `n` inputs, in `dtype` arithmetic."""
        size: Any = self.sizes[axis]
        real, out = dtype.type, np.arange(size, dtype=dtype)
        ratio = real(1 / self.scales[axis]) if self.scales[axis] else real(n) / real(max(size, 1))
        if self.mode.startswith("nearest"):
            source = (out + 0.5) * ratio if self.mode == "nearest-exact" else out * ratio
            if self.mode == "nearest" and size in (n, 2 * n):
                source = out * n / size
            return np.minimum(source.astype(np.intp), n - 1)[None], np.ones((1, size), dtype)
        source = out * (real(n - 1) / real(max(size - 1, 1))) if self.align_corners else (out + 0.5) * ratio - 0.5
        if self.mode == "linear":
            source = out if size == n else np.maximum(source, 0)
        first = np.minimum(np.floor(source), n - 1)
        t = np.clip(source - first, 0, 1)
        offsets, weights = ((0, 1), [1 - t, t]) if self.mode == "linear" else ((-1, 0, 1, 2), cubic_weights(t))
        return np.clip(np.add.outer(offsets, first.astype(np.intp)), 0, n - 1), np.stack(weights)

    def evaluate(self, x: Array) -> Any:
        for axis in reversed(range(2, x.ndim)):
            indices, weights = self.samples(axis - 2, x.shape[axis], FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
            parts = [x.take(index, axis) for index in indices]
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
            x = parts[0] if len(parts) == 1 else functools.reduce(np.add, map(np.multiply, parts, weights))
        return x
