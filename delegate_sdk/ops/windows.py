"""Sliding windows over the spatial axes of [batch, channels, ...], which convolutions and pools share."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.types import Array, require

Ints = tuple[int, ...]


def window_counts(
    sizes: Sequence[Dim], kernel: Sequence[Dim], stride: Ints, before: Ints, after: Ints, dilation: Ints
) -> list[Dim]:
    require(min(*stride, *dilation, 1) > 0 and min(*before, *after, 0) >= 0, "a stride, dilation or padding is invalid")
    fixed = (k for k in kernel if isinstance(k, int))
    require(max(*stride, *dilation, *before, *after, *fixed, 0, 0) < 2**31, "a window's geometry needs over 31 bits")
    counts = [
        (n + a + b - d * (k - 1) - 1) // s + 1
        for n, k, s, a, b, d in zip(sizes, kernel, stride, before, after, dilation, strict=True)
    ]
    require(all(dims.bounds(n)[1] > 0 for n in (*counts, *kernel)), "the window is empty or larger than the input")
    return counts


def padded(x: Array, before: Ints, after: Ints, value: Any = 0) -> Array:
    widths = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    return np.pad(x, widths, constant_values=value) if any(before) or any(after) else x


def taps(x: Array, kernel: Ints, stride: Ints, dilation: Ints) -> Iterator[Array]:
    """For each position in the window, in C order, the view of padded `x` that it covers."""
    reach = [n - d * (k - 1) for n, k, d in zip(x.shape[2:], kernel, dilation, strict=True)]
    for tap in itertools.product(*map(range, kernel)):
        yield x[:, :, *(slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilation, reach, stride, strict=True))]
