"""Functions that put elements into bins."""

import bisect
import math
from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.types import FLOAT64, Array
from delegate_sdk.ops.indexing import checked

__all__ = ["histc", "histogram", "searchsorted", "segment_reduce"]


def searchsorted(edges: Array, x: Array, right: bool, order: Array | None) -> Any:
    edges = edges if order is None else np.take_along_axis(edges, checked(order, edges.shape[-1]), -1)
    result = np.empty(x.shape, np.int64)
    for row in np.ndindex(edges.shape[:-1]):
        result[row] = np.searchsorted(edges[row], x[row], "right" if right else "left")
    return result


def _limits(x: Array, given: Any) -> tuple[Any, Any]:
    low, high = given or ((x.min(), x.max()) if x.size else (0, 1))
    if not -math.inf < low <= high < math.inf:
        raise InputError(f"the histogram's range [{low}, {high}] is not finite")
    return low, high


def histc(x: Array, bins: int, low: Any, high: Any) -> Any:
    low, high = _limits(x, None if low == high and x.size else (low, high))
    low, high = map(x.dtype.type, (low - 1, high + 1) if low == high else (low, high))
    inside = x[(x >= low) & (x <= high)]
    return np.bincount(np.minimum(((inside - low) * bins / (high - low)).astype(int), bins - 1), minlength=bins)


def _even_edges(x: Array, bins: int, limits: Any) -> Array:
    low, high = map(float, _limits(x, limits))
    low, high = (low - 0.5, high + 0.5) if low == high else (low, high)
    return np.linspace(low, high, bins + 1).astype(x.dtype)


def histogram(x: Array, bins: tuple[Any, ...], limits: Any, weights: Array | None, density: bool) -> Any:
    """Of points whose coordinates lie along the last axis; each of `bins` is a count or edges. Gives counts, edges."""
    points = x.reshape(-1, len(bins))
    edges = [
        _even_edges(points[:, i], given, limits and limits[2 * i : 2 * i + 2]) if isinstance(given, int) else given
        for i, given in enumerate(bins)
    ]
    inside = np.all([(e[0] <= column) & (column <= e[-1]) for e, column in zip(edges, points.T, strict=True)], 0)
    # Not np.histogramdd, which rejects edges out of order; PyTorch bisects whatever it is given.
    cells = [
        np.array([min(bisect.bisect(e, value), len(e) - 1) - 1 for value in column], np.intp)
        for e, column in zip((e.tolist() for e in edges), points[inside].T.tolist(), strict=True)
    ]
    counts = np.zeros([len(e) - 1 for e in edges])
    np.add.at(counts, tuple(cells), 1 if weights is None else weights.ravel()[inside])
    return counts / counts.sum() / math.prod(np.ix_(*map(np.diff, edges))) if density else counts, *edges


# name: (function, its value on no elements)
_SEGMENT_REDUCTIONS: dict[str, tuple[Any, float]] = {
    "sum": (np.add, 0),
    "mean": (np.add, 0),
    "prod": (np.multiply, 1),
    "max": (np.maximum, -math.inf),
    "min": (np.minimum, math.inf),
}


def segment_reduce(x: Array, how: str, lengths: Any, offsets: Any, axis: int, initial: float | None) -> Any:
    function, identity = _SEGMENT_REDUCTIONS[how]
    edges = np.insert(lengths.cumsum(-1), 0, 0, -1) if offsets is None else offsets
    if (np.diff(checked(edges, x.shape[axis] + 1)) < 0).any():
        raise InputError("a segment has a negative length")
    axis %= x.ndim
    result = np.empty((*x.shape[:axis], edges.shape[-1] - 1, *x.shape[axis + 1 :]))
    for *row, k in np.ndindex(result.shape[: axis + 1]):
        part = x[*row, edges[*row, k] : edges[*row, k + 1]]
        total = function.reduce(part, 0, FLOAT64, initial=identity if initial is None else initial)
        result[*row, k] = total / (len(part) or np.float64(initial is not None)) if how == "mean" else total
    return result
