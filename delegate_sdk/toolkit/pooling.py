"""The ops that pool, in one form."""

import math
from typing import Any, Literal, NamedTuple

from delegate_sdk import ops
from delegate_sdk.ir import Node


class Pooling(NamedTuple):
    """Windows over the spatial axes of [batch, channels, ...]. Padding adds nothing to a sum or a maximum."""

    kind: Literal["max", "average"]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]  # how far the last window reaches past the input; negative if it ends sooner
    dilation: tuple[int, ...]
    divisor: Any  # of an average: an integer, or an array over the result's spatial axes if it varies


def pooling_of(node: Node) -> Pooling | None:
    """For max_pool, avg_pool, adaptive_avg_pool, and a mean or max over spatial axes.

    None for any other node, for spatial sizes that vary, and for an adaptive pool with uneven windows.
    """
    op: Any = node.op
    if op.name not in ("max_pool", "avg_pool", "adaptive_avg_pool", "mean", "max"):
        return None
    sizes: Any = node.inputs[0].shape[2:]
    counts: Any = node.output.shape[2:]
    if not sizes or not all(isinstance(size, int) and size > 0 for size in (*sizes, *counts)):
        return None
    kind: Any = "max" if op.name.startswith("max") else "average"
    if not isinstance(op, ops.MaxPool | ops.AvgPool):
        axes = [] if min(getattr(op, "axes", ()), default=2) < 2 else list(map(_even_windows, sizes, counts))
        if not axes or None in axes:
            return None
        window, stride = zip(*filter(None, axes), strict=True)
        zeros, ones = (0,) * len(sizes), (1,) * len(sizes)
        return Pooling(kind, window, stride, zeros, zeros, ones, math.prod(window))
    each = zip(counts, op.stride, op.window, op.dilation, sizes, op.padding, strict=True)
    after = tuple((count - 1) * step + gap * (taps - 1) + 1 - size - pad for count, step, taps, gap, size, pad in each)
    divisor: Any = op.divisors(sizes) if isinstance(op, ops.AvgPool) else math.prod(op.window)
    if not isinstance(divisor, int) and divisor.min() == divisor.max():
        divisor = int(divisor.min())
    return Pooling(kind, op.window, op.stride, op.padding, after, op.dilation, divisor)


def _even_windows(size: int, count: int) -> tuple[int, int] | None:
    """The window and the stride of an adaptive pool along one axis, if each is the same throughout."""
    spans = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    window, stride = spans[0][1], spans[1][0] if count > 1 else 1
    is_even = stride > 0 and all(span == (i * stride, i * stride + window) for i, span in enumerate(spans))
    return (window, stride) if is_even else None
