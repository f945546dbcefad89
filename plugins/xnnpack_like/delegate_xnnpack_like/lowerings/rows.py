"""Ops along axes: reductions, softmax, norms, and the choice of quantization parameters."""

import itertools
import math
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like.builder import Builder, blocks
from delegate_xnnpack_like.engine import OPS
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, lowers, not_real, unless
from delegate_xnnpack_like.views import View

_REDUCTIONS = {"sum": "add", "mean": "mean", "max": "maximum", "min": "minimum"}


def _real(node: Node) -> Decline | None:
    return not_real(*node.inputs, node.output)


@lowers(*_REDUCTIONS)
def lower_reduction(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        x, axes = floats(b, node.inputs[0]), node.op.attributes["axes"]
        order = x.order
        runs = itertools.groupby(axis in axes for axis in order if x.shape[axis] != 1)
        if sum(reduced for reduced, _ in runs) > 1:  # the kernel reduces one run of axes
            order = sorted(order, key=lambda axis: axis in axes)
        x = b.dense(x, order)
        last = max((i for i, axis in enumerate(order) if axis in axes and x.shape[axis] != 1), default=len(order))
        size, inner = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[axis] for axis in order[last + 1 :])
        out = b.new(FLOAT32, node.output.type.static_shape, order)
        rows = out.size // inner
        b.split(
            "reduce", rows * blocks(inner, b.isa.lanes), size * min(inner, b.isa.lanes), out=out, x=x, rows=rows,
            size=size, inner=inner, op=OPS[_REDUCTIONS[node.op.name]],
        )  # fmt: skip
        return stored(b, out, node.output.type)

    return unless(_real(node), lower)


def _with_last(b: Builder, value: Value, axes: tuple[int, ...]) -> tuple[View, list[int], dict[str, int]]:
    """The value as dense rows that are made of `axes`; that order; and the rows' count and size."""
    order = sorted(range(value.type.rank), key=lambda axis: axis in axes)
    x = floats(b, value, order)
    size = math.prod(x.shape[axis] for axis in axes)
    return x, order, {"rows": x.size // size, "size": size}


@lowers("softmax")
def lower_softmax(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        x, order, rows = _with_last(b, node.inputs[0], (node.op.attributes["axis"],))
        out = b.new(FLOAT32, x.shape, order)
        b.split("softmax", rows["rows"], 4 * rows["size"], out=out, x=x, **rows)
        return stored(b, out, node.output.type)

    return unless(_real(node), lower)


@lowers("layer_norm", "rms_norm")
def lower_norm(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        rank = node.output.type.rank
        x, _, rows = _with_last(b, node.inputs[0], tuple(range(rank - node.inputs[1].type.rank, rank)))
        parameters = dict(
            zip(("weight", "bias"), (b.dense(floats(b, value)) for value in node.inputs[1:]), strict=False)
        )
        out = b.new(FLOAT32, x.shape)
        b.split(
            "normalize",
            rows["rows"],
            2 * rows["size"],
            out=out,
            x=x,
            eps=node.op.attributes["eps"],
            **parameters,
            **rows,
        )
        return stored(b, out, node.output.type)

    return unless(_real(node), lower)


@lowers("choose_qparams")
def lower_choose_qparams(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.ChooseQParams)

    def lower(b: Builder, chain: Chain) -> dict[Value, View]:
        x, order, rows = _with_last(b, node.inputs[0], op.axes)
        values = (*node.outputs, *(member.output for member in chain.nodes[1:]))
        views = [b.new(value.dtype, value.type.static_shape, order) for value in values]
        arguments: dict[str, Any] = dict(zip(("scale", "zero", "out"), views, strict=False))
        b.ranges[arguments["zero"].buffer] = op.qmin, op.qmax
        b.split(
            "quantize_rows", rows["rows"], 2 * rows["size"], x=x, qmin=op.qmin, qmax=op.qmax, eps=op.eps,
            symmetric=op.symmetric, **arguments, **rows,
        )  # fmt: skip
        return dict(zip(values, views, strict=True))

    if node.output.quant or max(-op.qmin, op.qmax) > np.iinfo(np.uint16).max:
        return Decline("the kernel chooses float32 scales for codes of up to 16 bits")
    return unless(not_real(node.inputs[0]), lower)
