"""Pools and resizing."""

import math

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Node
from delegate_xnnpack_like.builder import Builder, blocks, table
from delegate_xnnpack_like.engine import TYPES
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings import images
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.indexing import split_at, take
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, lowers, not_real, unless
from delegate_xnnpack_like.views import View


@lowers("max_pool", "avg_pool")
def lower_pool(node: Node) -> Lowering | Decline:
    op, source, result = node.op, node.inputs[0], node.output
    assert isinstance(op, ops.MaxPool | ops.AvgPool)
    quant = source.quant

    def lower(b: Builder, chain: Chain) -> View:
        # The largest code is the largest value, and needs no clamp if every code of the dtype is in range.
        whole_range = quant and quant.scale > 0 and quant.qmax - quant.qmin == 255
        on_codes = op.name == "max_pool" and whole_range and (source.dtype, quant) == (result.dtype, result.quant)
        x = images.image(b, b.view(source) if on_codes else floats(b, source))
        out = b.new(x.dtype, images.image_shape(result.type.static_shape), images.CHANNELS_LAST)
        divisors = table(op.divisors(source.type.static_shape[2:]), FLOAT32) if isinstance(op, ops.AvgPool) else None
        taps = math.prod(map(min, zip(images.two(op.window), x.shape[2:], strict=True)))
        down = min(blocks(b.pieces(out.size * max(taps / 4, 1)), out.shape[0]), out.shape[2])
        geometry = images.geometry(x, out, op.window, op.stride, op.dilation, op.padding)
        b.call(
            op.name, out.shape[0] * down, x=x, x_type=TYPES[x.dtype], out=out, divisors=divisors, down=down,
            channels=x.shape[1], **geometry,
        )  # fmt: skip
        return out if on_codes else stored(b, out, result.type)

    problem = images.geometry_problem(source, op.window, op.stride, op.dilation, op.padding)
    return unless(not_real(source, result) if problem is None else problem, lower)


def _blend(b: Builder, x: View, axis: int, indices: Array, weights: Array) -> View:
    """Weighted sums along `axis`, by indices and weights that are [outputs, taps]."""
    count, taps = indices.shape
    x, order, outer, inner = split_at(b, x, axis)
    out = b.new(FLOAT32, (*x.shape[:axis], count, *x.shape[axis + 1 :]), order)
    b.split(
        "blend", outer * count, inner * taps, out=out, x=x, indices=table(indices, INT64),
        scale=table(weights, FLOAT32), outer=outer, size=x.shape[axis], count=count, inner=inner, taps=taps,
    )  # fmt: skip
    return out


@lowers("resize")
def lower_resize(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        assert isinstance(node.op, ops.Resize)
        x = floats(b, node.inputs[0])
        for axis in reversed(range(2, len(x.shape))):
            indices, weights = node.op.samples(axis - 2, x.shape[axis])
            x = (
                take(b, x, axis, table(indices[0], INT64))
                if len(indices) == 1
                else _blend(b, x, axis, indices.T, weights.T)
            )
        return stored(b, x, node.output.type)

    return unless(not_real(node.inputs[0], node.output), lower)


@lowers("adaptive_avg_pool")
def lower_adaptive_avg_pool(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        x = floats(b, node.inputs[0])
        for axis, size in enumerate(node.output.type.static_shape[2:], 2):
            edges = np.arange(size + 1)[:, None] * x.shape[axis]
            starts, stops = edges[:-1] // size, -(-edges[1:] // size)
            indices = starts + np.arange((stops - starts).max())
            weights = np.broadcast_to(1 / (stops - starts), indices.shape)
            x = _blend(b, x, axis, np.where(indices < stops, indices, -1), weights)
        return stored(b, x, node.output.type)

    return unless(not_real(node.inputs[0], node.output), lower)
