"""Sampling and max pooling over the spatial axes of [batch, channels, ...]."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk.ir.types import FLOAT64, Array
from delegate_sdk.ops.pooling import cubic_weights
from delegate_sdk.ops.windows import Ints

__all__ = ["adaptive_max_pool", "antialiased_resize", "fractional_max_pool", "grid_sample", "max_pool_with_indices"]


def _window_maxima(x: Array, windows: Sequence[Array]) -> tuple[Array, Array]:
    """Maxima and their flat positions. `windows` holds each trailing axis's [outputs, taps] positions."""
    lead, sizes = x.shape[: -len(windows)], x.shape[-len(windows) :]
    flat, best, where = x.reshape(*lead, math.prod(sizes)), np.zeros((), x.dtype), np.full((), -1)
    for tap in itertools.product(*(window.T for window in windows)):
        grid = np.ix_(*tap)
        inside = math.prod((p >= 0) & (p < n) for p, n in zip(grid, sizes, strict=True)) != 0
        position = np.ravel_multi_index(grid, sizes, mode="clip")
        value = flat[..., position]
        better = inside & ((where < 0) | (value > best) | (value != value))
        best, where = np.where(better, value, best), np.where(better, position, where)
    return best, where


def max_pool_with_indices(x: Array, counts: Ints, window: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Any:
    axes = zip(counts, window, stride, padding, dilation, strict=True)
    return _window_maxima(x, [np.add.outer(np.arange(c) * s - p, np.arange(k) * d) for c, k, s, p, d in axes])


def adaptive_max_pool(x: Array, counts: Ints) -> Any:
    windows = []
    for count, n in zip(counts, x.shape[-len(counts) :], strict=True):
        start, end = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
        windows.append(np.minimum(np.add.outer(start, np.arange((end - start).max())), end[:, None] - 1))
    return _window_maxima(x, windows)


def fractional_max_pool(x: Array, window: Ints, counts: Ints, samples: Array) -> Any:
    sizes, results = x.shape[-len(window) :], []
    samples = samples.reshape(-1, len(window))[:, :: -1 if len(window) == 2 else 1]  # in 2-d, the width's is first
    for plane, draws in zip(x.reshape(-1, *sizes), samples, strict=False):
        windows = []
        for n, k, count, u in zip(sizes, window, counts, draws, strict=True):
            step = x.dtype.type(n - k) / max(count - 1, 1)
            starts = ((np.arange(count - 1, dtype=x.dtype) + u) * step).astype(int) - int(u * step)
            windows.append(np.add.outer(np.append(starts, n - k), np.arange(k)))
        results.append(_window_maxima(plane, windows))
    return tuple(map(np.stack, zip(*results, strict=True)))


def _confined(position: Array, n: int, padding: str, align_corners: bool) -> Any:
    if padding == "reflection":
        low, span = (0, n - 1) if align_corners else (-0.5, n)
        position = span - np.abs(np.abs(position - low) % (2 * span) - span) + low if span else position * 0
    return position if padding == "zeros" else np.fmin(np.fmax(position, 0), n - 1)


def grid_sample(x: Array, grid: Array, mode: str, padding: str, align_corners: bool) -> Any:
    axes: list[list[tuple[Any, Any]]] = []
    for n, g in zip(x.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        position = (g + 1) * ((n - 1) / 2) if align_corners else (g + 1) * (n / 2) - 0.5
        position = position if mode == "cubic" else _confined(position, n, padding, align_corners)
        first = np.floor(position)
        if mode == "cubic":
            weights = enumerate(cubic_weights(position - first), -1)
            axes.append([(_confined(first + k, n, padding, align_corners), weight) for k, weight in weights])
        elif mode == "linear":
            axes.append([(first, first + 1 - position), (first + 1, position - first)])
        else:
            axes.append([(np.rint(position), 1)])
    batch, total = np.arange(len(x)).reshape(-1, *[1] * len(axes)), np.zeros((*grid.shape[:-1], x.shape[1]))
    for tap in itertools.product(*axes):
        inside = np.all([(p >= 0) & (p < n) for (p, _), n in zip(tap, x.shape[2:], strict=True)], 0)
        values = np.moveaxis(x, 1, -1)[batch, *(np.where(inside, p, 0).astype(np.intp) for p, _ in tap)]
        total += np.where(inside[..., None], values, 0) * np.asarray(math.prod(w for _, w in tap))[..., None]
    return np.moveaxis(total, -1, 1)


def _keys(t: Array) -> Any:
    return np.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)


# mode: (reach, weight at a distance)
_FILTERS: dict[str, tuple[int, Any]] = {
    "linear": (1, lambda t: 1 - t),
    "cubic": (2, _keys),
    "lanczos": (3, lambda t: np.sinc(t) * np.sinc(t / 3)),
}


def antialiased_resize(x: Array, mode: str, sizes: Ints, scales: Sequence[float | None], align_corners: bool) -> Any:
    reach, kernel = _FILTERS[mode]
    for axis, (n, size, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 2):
        if n == size:
            continue
        ratio = ((n - 1) / (size - 1) if size > 1 else 0) if align_corners else 1 / scale if scale else n / size
        centers, width = (np.arange(size)[:, None] + 0.5) * ratio, max(ratio, 1)
        taps = np.floor(centers - reach * width + 0.5).astype(int) + np.arange(math.ceil(2 * reach * width) + 1)
        distance = np.abs(taps + 0.5 - centers) / width
        weights = np.where((distance < reach) & (taps >= 0) & (taps < n), kernel(distance), 0)
        weights = weights / weights.sum(1, keepdims=True)
        parts = np.moveaxis(x, axis, -1)[..., np.clip(taps, 0, n - 1)]
        x = np.moveaxis(np.where(weights != 0, parts * weights, 0).sum(-1, FLOAT64), -1, axis)
    return x
