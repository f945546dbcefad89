"""Ops that rearrange or create elements. Most make only a view."""

from collections.abc import Callable
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like.builder import Builder, constant, table
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.indexing import take, updated
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, changes_codes, lowers, unless
from delegate_xnnpack_like.views import View

_VIEWS: dict[str, Callable[[Builder, View, Any], View]] = {
    "reshape": lambda b, x, op: b.reshape(x, op.shape),
    "permute": lambda b, x, op: x.permute(op.axes),
    "expand": lambda b, x, op: x.broadcast(op.shape),
    "slice": lambda b, x, op: x.slice(op.axis, op.start, op.size, op.step),
}


@lowers(*_VIEWS)
def lower_view(node: Node) -> Lowering | Decline:
    return unless(
        changes_codes(node, node.inputs), lambda b, _: _VIEWS[node.op.name](b, b.view(node.inputs[0]), node.op)
    )


@lowers("reinterpret")
def lower_reinterpret(node: Node) -> Lowering | Decline:
    same = node.inputs[0].dtype == node.output.dtype
    return unless(None if same else Decline("it changes the dtype"), lambda b, _: b.view(node.inputs[0]))


@lowers("arange", "size")
def lower_sizes(node: Node) -> Lowering | Decline:
    return lambda b, _: constant(node.op.evaluate(), INT64)


def _like(b: Builder, model: View, result: Value) -> View:
    """Room for `result`, laid out as `model` is."""
    return b.new(result.dtype, result.type.static_shape, model.order if model.is_dense(model.order) else None)


@lowers("concat")
def lower_concat(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        assert isinstance(node.op, ops.Concat)
        parts, axis, start = [b.view(value) for value in node.inputs], node.op.axis, 0
        out = _like(b, max(parts, key=lambda part: part.size), node.output)
        for part in parts:
            b.copy(part, out.slice(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return out

    return unless(changes_codes(node, node.inputs), lower)


@lowers("pad")
def lower_pad(node: Node) -> Lowering | Decline:
    op: Any = node.op
    result, quant = node.output, node.output.quant

    def lower(b: Builder, chain: Chain) -> View:
        x = b.view(node.inputs[0])
        widths = list(enumerate(zip(op.before, op.after, strict=True)))
        if op.mode != "constant":
            for axis, pair in widths:
                x = take(b, x, axis, table(np.pad(np.arange(x.shape[axis]), pair, op.mode), INT64)) if any(pair) else x
            return x
        number = np.asarray(op.value)
        fill = constant(quant.quantize(number.astype(FLOAT32), result.dtype) if quant else number.astype(result.dtype))
        inside = out = _like(b, x, result)
        for axis, (before, after) in widths:
            b.copy(fill, inside.slice(axis, 0, before))
            b.copy(fill, inside.slice(axis, before + x.shape[axis], after))
            inside = inside.slice(axis, before, x.shape[axis])
        b.copy(x, inside)
        return out

    return unless(changes_codes(node, node.inputs), lower)


@lowers("slice_update")
def lower_slice_update(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        op: Any = node.op
        out = updated(b, node)
        b.copy(b.view(node.inputs[1]), out.slice(op.axis, op.start, op.size, op.step))
        return out

    return unless(changes_codes(node, node.inputs), lower)
