"""Convolutions: as matrix products over windows, depthwise, by Winograd's method, or transposed."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Node
from delegate_xnnpack_like.builder import Builder, blocks
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings import depthwise, gemm, images, winograd
from delegate_xnnpack_like.lowerings.elementwise import floats
from delegate_xnnpack_like.lowerings.images import CHANNELS_LAST
from delegate_xnnpack_like.lowerings.rules import Lowering, epilogue, lowers, unless
from delegate_xnnpack_like.views import View


def _problem(node: Node) -> Decline | None:
    op = node.op
    assert isinstance(op, ops.Conv | ops.ConvTranspose)
    problem = images.geometry_problem(node.inputs[0], op.stride, op.dilation, op.before, op.after)
    return gemm.layer_problem(node) if problem is None else problem


def _operands(b: Builder, chain: Chain) -> tuple[View, View, dict[str, Any]]:
    """The input, the result, and the arguments that finish it."""
    node, codes = chain.head, gemm.is_integer(chain.head)
    x = images.image(b, b.view(node.inputs[0]) if codes else floats(b, node.inputs[0]))
    out = b.new(
        node.output.dtype if codes else FLOAT32, images.image_shape(node.output.type.static_shape), CHANNELS_LAST
    )
    finish = epilogue(chain) if codes else gemm.float_epilogue(epilogue(chain), node)
    return x, out, finish | {"residual": chain.residual and images.image(b, b.view(chain.residual))}


def _direct(
    b: Builder, node: Node, x: View, out: View, form: Hashable, filters: Callable[[Array], Array], **arguments: Any
) -> None:
    """`filters` makes the weight [outputs, inputs / groups, height, width]."""
    groups = node.op.attributes["groups"]
    channels, columns = x.shape[1] // groups, out.shape[1] // groups
    depth = channels * arguments["window_height"] * arguments["window_width"]

    def arrange(weight: Array) -> Array:
        return filters(weight).reshape(groups, columns, channels, -1)

    codes = gemm.is_integer(node)
    arguments |= (gemm.integer_operands if codes else gemm.float_operands)(b, node, (form, groups), arrange)
    pointwise = depth == channels and x.shape[2:] == out.shape[2:]
    pointwise &= [arguments[name] for name in ("top", "left", "stride_y", "stride_x")] == [0, 0, 1, 1]
    gemm.call_gemm(
        b, "qs8_gemm" if codes else "f32_gemm", out.size // out.shape[1], columns, depth, groups, gathers=not pointwise,
        x=x, x_stride=x.shape[1], x_batch=channels, channels=channels, out=out, out_stride=out.shape[1],
        out_batch=columns, **arguments,
    )  # fmt: skip


@lowers("conv")
def lower_conv(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        op, shape = node.op, images.image_shape(node.inputs[1].type.static_shape)
        assert isinstance(op, ops.Conv)
        x, out, arguments = _operands(b, chain)
        arguments |= images.geometry(x, out, shape[2:], op.stride, op.dilation, op.before)
        if depthwise.takes(b, chain):
            depthwise.emit(b, node, x, out, **arguments)
        elif tile := winograd.choose_tile(b, node, out):
            out = winograd.emit(b, chain, x, out, tile, arguments)
        else:
            _direct(b, node, x, out, "conv", lambda weight: weight.reshape(shape), **arguments)
        return out if gemm.is_integer(node) else gemm.quantized_later(b, out, chain)

    return unless(_problem(node), lower)


def _phase(offset: int, window: int, stride: int, dilation: int, before: int, size: int) -> tuple[list[int], int, int]:
    """The outputs offset, offset + stride, ... of a transposed convolution are an ordinary one: its taps, dilation
    and padding. Where no tap lands, one that reads only padding leaves the bias."""
    taps = [k for k in reversed(range(window)) if (offset + before - k * dilation) % stride == 0]
    if not taps:
        return [], 1, -size
    return taps, dilation // math.gcd(stride, dilation), (taps[0] * dilation - offset - before) // stride


@lowers("conv_transpose")
def lower_conv_transpose(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        op, shape = node.op, images.image_shape(node.inputs[1].type.static_shape)
        assert isinstance(op, ops.ConvTranspose)
        x, out, finish = _operands(b, chain)
        strides = images.two(op.stride)
        axes = list(
            zip(shape[2:], strides, images.two(op.dilation), images.two(op.before, 0), x.shape[2:], strict=True)
        )
        for offsets in itertools.product(*(range(min(s, n)) for s, n in zip(strides, out.shape[2:], strict=True))):
            taps, dilation, before = zip(
                *(_phase(o, *axis) for o, axis in zip(offsets, axes, strict=True)), strict=True
            )
            target = out
            for axis, offset, stride in zip((2, 3), offsets, strides, strict=True):
                target = target.slice(axis, offset, blocks(out.shape[axis] - offset, stride), stride)
            part = target if target.shape == out.shape else b.new(out.dtype, target.shape, CHANNELS_LAST)
            rows, columns = taps if all(taps) else ([0], [0])

            def filters(
                weight: Array, rows: list[int] = rows, columns: list[int] = columns, used: bool = all(taps)
            ) -> Array:
                chosen = weight.reshape(op.groups, -1, *shape[1:])[..., rows, :][..., columns].swapaxes(1, 2)
                return (
                    chosen.reshape(out.shape[1], -1, len(rows), len(columns))
                    if used
                    else np.zeros_like(chosen).reshape(out.shape[1], -1, 1, 1)
                )

            geometry = images.geometry(x, part, (len(rows), len(columns)), (1, 1), dilation, before)
            _direct(b, node, x, part, ("transposed", *map(tuple, taps)), filters, **geometry, **finish)
            if part is not target:
                b.copy(part, target)
        return out if gemm.is_integer(node) else gemm.quantized_later(b, out, chain)

    problem = _problem(node)
    if problem is None and math.prod(node.op.attributes["stride"]) > 1024:
        return Decline("its strides make more than 1024 separate convolutions")
    return unless(problem, lower)
