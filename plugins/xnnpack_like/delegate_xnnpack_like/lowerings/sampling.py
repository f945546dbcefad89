"""Interpolation whose indices and weights are computed by other operators. The formulas are the reference's."""

import math
from collections.abc import Callable, Sequence

from delegate_sdk import ops
from delegate_sdk.ir import Dim
from delegate_xnnpack_like.fusion import FLOAT32
from delegate_xnnpack_like.lowerings.rules import INT64, resized
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, arange, composes, concat, constant, where

_OUTSIDE = -(1 << 48)  # an offset that no other can make positive
_FIRST_TAP = {"linear": 0, "cubic": -1}


def _blended(x: Term, axis: int, indices: Term, weights: Term) -> Term:
    """Weighted sums along an axis, by indices and weights that are [taps, outputs]."""
    indices, weights = indices.permute(1, 0), weights.astype(x.dtype).permute(1, 0)
    shape = resized(x.shape, axis, indices.shape[0])
    if x.dtype == FLOAT32:
        return x.operator("Blend", indices, weights, shape=shape, axis=axis)
    products = x.take(axis, indices) * weights.reshape(*weights.shape, *[1] * (x.rank - 1 - axis))
    return products.fold("add", axis + 1).reshape(*shape)


def _taps(mode: str, first: Term, t: Term) -> tuple[Term, Term]:
    """Positions and weights, [taps, points], for points [1, points] that lie `t` past `first`."""
    weights = [1 - t, t]
    if mode == "cubic":
        a = -0.75
        near = [(u * (a + 2) - (a + 3)) * u * u + 1 for u in (t, 1 - t)]
        far = [((u * a - 5 * a) * u + 8 * a) * u - 4 * a for u in (t + 1, 2 - t)]
        weights = [far[0], *near, far[1]]
    offsets = constant(t.b, [[_FIRST_TAP[mode] + tap] for tap in range(len(weights))], first.dtype)
    return first + offsets, concat(0, *weights)


@composes("resize")
def resize(op: ops.Resize, x: Term) -> Term:
    for axis in reversed(range(2, x.rank)):
        size, scale = op.sizes[axis - 2], op.scales[axis - 2]
        if x.dtype != FLOAT64:  # the nearest, of integers
            shape, sampling = resized(x.shape, axis, size), op.mode.replace("-", "_")
            x = x.operator("Resample", shape=shape, axis=axis, sampling=sampling, ratio=1 / scale if scale else None)
            continue
        n, count, out = x.like(x.shape[axis]), x.like(size), arange(x.b, size, FLOAT64)
        ratio, same = x.like(1 / scale) if scale else n / count, count.apply("eq", n)
        if op.mode.startswith("nearest"):
            plain = where(same | count.apply("eq", n * 2), out * n / count, out * ratio)
            source = plain if op.mode == "nearest" else (out + 0.5) * ratio
            x = x.take(axis, source.apply("minimum", n - 1).astype(INT64))
            continue
        source = out * ((n - 1) / (count - 1).apply("maximum", 1)) if op.align_corners else (out + 0.5) * ratio - 0.5
        source = (where(same, out, source.apply("maximum", 0)) if op.mode == "linear" else source).reshape(1, size)
        first = source.apply("floor").apply("minimum", n - 1)
        positions, weights = _taps(op.mode, first, (source - first).clip(0, 1))
        x = _blended(x, axis, positions.clip(0, n - 1).astype(INT64), weights)
    return x


def _confined(position: Term, n: Term, padding: str, align_corners: bool) -> Term:
    if padding == "reflection":
        low, span = (0.0, n - 1) if align_corners else (-0.5, n)
        position = where(span > 0, span - abs(abs(position - low) % (span * 2) - span) + low, position * 0)
    return position if padding == "zeros" else where(position > 0, position, 0).apply("minimum", n - 1)


def _grid_taps(g: Term, n: Term, mode: str, padding: str, align_corners: bool) -> tuple[Term, Term]:
    position = (g + 1) * ((n - 1) / 2) if align_corners else (g + 1) * (n / 2) - 0.5
    position = position if mode == "cubic" else _confined(position, n, padding, align_corners)
    if mode == "nearest":
        return position.apply("round"), g.like(1).expand(*g.shape)
    first = position.apply("floor")
    positions, weights = _taps(mode, first, position - first)
    return _confined(positions, n, padding, align_corners) if mode == "cubic" else positions, weights


@composes("grid_sample")
def grid_sample(x: Term, grid: Term, mode: str, padding: str, align_corners: bool) -> Term:
    """Each point blends rows of channels. Row 0 is zeros, for the taps outside the image."""
    (batch, channels, *sizes), each = x.shape, math.prod(grid.shape[1:-1])
    points = batch * each
    coordinates = grid.reshape(points, len(sizes)).permute(1, 0)
    rows = (arange(x.b, batch) * math.prod(sizes) + 1).reshape(batch, 1).expand(batch, each).reshape(1, points)
    weights = grid.like(1).expand(1, points)
    for axis, size in enumerate(sizes):
        n, g = grid.like(size), coordinates.slice(0, len(sizes) - 1 - axis, 1)
        positions, factors = _grid_taps(g, n, mode, padding, align_corners)
        offsets = positions.astype(INT64) * math.prod(sizes[axis + 1 :])
        offsets, taps = where((positions >= 0) & (positions < n), offsets, _OUTSIDE), rows.shape[0]
        rows = (rows.reshape(taps, 1, points) + offsets).reshape(taps * offsets.shape[0], points)
        weights = (weights.reshape(taps, 1, points) * factors).reshape(*rows.shape)
    table = x.moveaxis(1, -1).reshape(batch * math.prod(sizes), channels).pad(0, 1, 0)
    return _blended(table, 0, rows.apply("maximum", 0), weights).reshape(*grid.shape[:-1], channels).moveaxis(-1, 1)


def _sinc(t: Term) -> Term:
    return where(t > 0, (t * math.pi).apply("sin") / (t * math.pi), 1)


# mode: (reach, weight at a distance)
_FILTERS: dict[str, tuple[int, Callable[[Term], Term]]] = {
    "linear": (1, lambda t: 1 - t),
    "cubic": (2, lambda t: where(t < 1, (t * 1.5 - 2.5) * t * t + 1, ((2.5 - t * 0.5) * t - 4) * t + 2)),
    "lanczos": (3, lambda t: _sinc(t) * _sinc(t / 3)),
}


def _most_taps(reach: int, n: Dim, size: Dim, scale: float | None, align_corners: bool) -> Dim:
    if scale and not align_corners:
        return math.ceil(2 * reach * max(1 / scale, 1)) + 1
    if isinstance(n, int) and isinstance(size, int):
        return math.ceil(2 * reach * max(n / max(size - align_corners, 1), 1)) + 1
    return 2 * reach * ((1 + align_corners) * n // size + 1) + 1  # (n - 1) / (size - 1) is at most 2 n / size


@composes("antialiased_resize")
def antialiased_resize(
    x: Term, mode: str, sizes: Sequence[Dim], scales: Sequence[float | None], align_corners: bool
) -> Term:
    reach, kernel = _FILTERS[mode]
    for axis, (length, size, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), 2):
        if length == size:
            continue
        n, count = (constant(x.b, each, FLOAT64) for each in (length, size))
        ratio = n.like(1 / scale) if scale else n / count
        ratio = where(count > 1, (n - 1) / (count - 1), 0) if align_corners else ratio
        ratio, most = where(count.apply("eq", n), 1, ratio), _most_taps(reach, length, size, scale, align_corners)
        centers, width = (arange(x.b, size, FLOAT64) + 0.5) * ratio, ratio.apply("maximum", 1)
        taps = (centers - width * reach + 0.5).apply("floor") + arange(x.b, most, FLOAT64).reshape(most, 1)
        distance = abs(taps + 0.5 - centers) / width
        weights = where((distance < reach) & (taps >= 0) & (taps < n), kernel(distance), 0)
        # A tap with no weight reads a zero, so that it cannot spread an infinity.
        indices = where(weights.apply("ne", 0), taps + 1, 0).astype(INT64)
        x = _blended(x.pad(axis, 1, 0), axis, indices, weights / weights.reduce("add", [0]))
    return x
