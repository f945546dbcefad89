"""Pools and resizing."""

from collections.abc import Iterator, Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Dim, Node, Shape
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import (
    INT64,
    Lowering,
    geometry_problem,
    lowers,
    not_real,
    resized,
    unless,
    window,
)
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, arange, composes, constant, where


def _pool_image(x: Term, op: ops.MaxPool | ops.AvgPool, shape: Shape) -> Term:
    axes = zip(op.padding, op.stride, op.window, op.dilation, strict=True)
    after = [min(p + s - 1, d * (k - 1)) if op.ceil_mode else p for p, s, k, d in axes]
    options: dict[str, Any] = {
        "window": window(size=op.window, stride=op.stride, dilation=op.dilation, before=op.padding, after=after)
    }
    if isinstance(op, ops.AvgPool):
        options |= {"average": True, "counts_padding": op.count_padding}
        options |= {"fixed_divisor": op.divisor is not None, "divisor": op.divisor}
    return x.operator("Pool", shape=shape, **options)


def _pool_volume(x: Term, op: ops.MaxPool | ops.AvgPool, shape: Shape) -> Term:
    """Each frame is pooled as an image, and then the frames are pooled as the rows of one."""
    (batch, channels, frames, *sizes), (depth, height, width) = x.shape, shape[2:]
    images = x.permute(0, 2, 1, 3, 4).reshape(batch * frames, channels, *sizes)
    images = _pool_image(images, op, (batch * frames, channels, height, width))
    rows = images.reshape(batch, frames, channels, height * width).permute(0, 2, 1, 3)
    steps = {
        name: (getattr(op, name)[0], int(name != "padding")) for name in ("window", "stride", "dilation", "padding")
    }
    divided = {"divisor": 1} if isinstance(op, ops.AvgPool) and op.divisor is not None else {}
    return _pool_image(rows, op.replace(**steps, **divided), (batch, channels, depth, height * width)).reshape(*shape)


@lowers("max_pool", "avg_pool")
def lower_pool(node: Node) -> Lowering | Decline:
    op, source, result = node.op, node.inputs[0], node.output
    assert isinstance(op, ops.MaxPool | ops.AvgPool)
    quant = source.quant

    def lower(b: Builder, chain: Chain) -> Tensor:
        # The largest code is the largest value, and needs no clamp if every code of the dtype is in range.
        whole_range = quant and quant.scale > 0 and quant.qmax - quant.qmin == 255
        on_codes = op.name == "max_pool" and whole_range and (source.dtype, quant) == (result.dtype, result.quant)
        x = b.tensor(source) if on_codes else floats(b, source)
        out = (_pool_volume if source.type.rank == 5 else _pool_image)(Term(b, x), op, result.shape).tensor
        return out if on_codes else stored(b, out, result.type)

    problem = geometry_problem(source, op.window, op.stride, op.dilation, op.padding)
    return unless(not_real(source, result) if problem is None else problem, lower)


@lowers("resize", "adaptive_avg_pool")
def lower_resize(node: Node) -> Lowering | Decline:
    op, result = node.op, node.output

    def lower(b: Builder, chain: Chain) -> Tensor:
        x, axes = floats(b, node.inputs[0]), range(2, result.type.rank)
        for axis in reversed(axes) if isinstance(op, ops.Resize) else axes:
            options: dict[str, Any] = {"sampling": "average"}
            if isinstance(op, ops.Resize):
                ratio = 1 / op.scales[axis - 2] if op.scales[axis - 2] else None
                options = {"sampling": op.mode.replace("-", "_"), "ratio": ratio, "align_corners": op.align_corners}
            x = b.add("Resample", [x], FLOAT32, resized(x.shape, axis, result.shape[axis]), axis=axis, **options)
        return stored(b, x, result.type)

    return unless(not_real(node.inputs[0], result), lower)


def _windows(counts: Sequence[Dim], *steps: Sequence[int]) -> Iterator[Table]:
    """For each spatial axis, a fold's options. `steps` are the windows, strides, paddings and dilations."""
    for count, *row in zip(counts, *steps, strict=True):
        yield {
            "count": count,
            "span": "sliding",
            **dict(zip(("window", "stride", "before", "dilation"), row, strict=True)),
        }


def _folded(x: Term, function: str, windows: Sequence[Table]) -> Term:
    for axis, options in enumerate(windows, x.rank - len(windows)):
        x = x.fold(function, axis, **options)
    return x


def _own_windows(op: ops.MaxPool | ops.AvgPool, x: Term) -> list[Table]:
    return [*_windows(op.counts(x.shape[2:]), op.window, op.stride, op.padding, op.dilation)]


def _adaptive(counts: Sequence[Dim]) -> list[Table]:
    return [{"count": count, "span": "adaptive"} for count in counts]


composes("max_pool")(lambda op, x: _folded(x, "maximum", _own_windows(op, x)))


@composes("avg_pool")
def avg_pool(op: ops.AvgPool, x: Term) -> Term:
    sums, areas = _folded(x, "add", _own_windows(op, x)), constant(x.b, 1 if op.divisor is None else op.divisor, INT64)
    for axis, (k, s, p) in enumerate(
        zip(op.window, op.stride, op.padding, strict=True) if op.divisor is None else (), 2
    ):
        start, margin = arange(x.b, sums.shape[axis]) * s - p, p * op.count_padding
        lengths = (start + k).apply("minimum", x.shape[axis] + margin) - start.apply("maximum", -margin)
        areas = areas.reshape(*areas.shape, 1) * lengths
    return sums / areas.astype(x.dtype) if x.is_real else sums.astype(FLOAT64) / areas.astype(FLOAT64)


@composes("adaptive_avg_pool")
def adaptive_avg_pool(op: ops.AdaptiveAvgPool, x: Term) -> Term:
    ones = x.like(1).expand(*x.shape[2:])
    return _folded(x, "add", _adaptive(op.sizes)) / _folded(ones, "add", _adaptive(op.sizes))


def _maxima(x: Term, windows: Sequence[Table]) -> tuple[Term, Term]:
    """The maxima and their flat positions. The last axis goes first, so that the first in C order wins."""
    flat: Term | None = None
    step: Dim = 1
    for axis, options in reversed(list(enumerate(windows, x.rank - len(windows)))):
        found = x.fold("maximum", axis, locates=True, **options)
        misses = any(each.get("dilation", 1) > 1 for each in windows)  # a dilated window may see only padding
        inside = found.apply("maximum", 0) if misses else found
        if flat is not None:
            inner = flat.gather(axis, inside)
            found = where((inner < 0) | (found < 0), -1, found * step + inner) if misses else found * step + inner
        x, flat, step = x.gather(axis, inside), found, step * x.shape[axis]
    assert flat is not None
    return x, flat


composes("max_pool_with_indices")(lambda x, counts, *steps: _maxima(x, [*_windows(counts, *steps)]))
composes("adaptive_max_pool")(lambda x, counts: _maxima(x, _adaptive(counts)))
