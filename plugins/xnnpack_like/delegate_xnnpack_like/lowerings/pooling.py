"""Pools and resizing."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, geometry_problem, lowers, not_real, resized, unless, window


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
        axes = zip(op.padding, op.stride, op.window, op.dilation, strict=True)
        after = [min(p + s - 1, d * (k - 1)) if op.ceil_mode else p for p, s, k, d in axes]
        options: dict[str, Any] = {
            "window": window(size=op.window, stride=op.stride, dilation=op.dilation, before=op.padding, after=after)
        }
        if isinstance(op, ops.AvgPool):
            options |= {"average": True, "counts_padding": op.count_padding}
            options |= {"fixed_divisor": op.divisor is not None, "divisor": op.divisor}
        out = b.add("Pool", [x], x.dtype, result.shape, **options)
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
