"""Convolutions, products and pools. Images are channels-last here."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tosa_tools.tosa_serializer as ts

from delegate_sdk import ops, toolkit
from delegate_sdk.ir import Node
from delegate_tosa.builder import INT8, PROPAGATE, SUMS, Builder, Tensor, constant, require, sizes

_MOST_STEP = 8192  # of a window or a stride, at TOSA's level 8K


def _pair(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    """A signal is an image that is one pixel high."""
    require(len(values) <= 2, "it has more than two spatial axes")
    require(max(values) <= _MOST_STEP, f"a window, stride or padding is above {_MOST_STEP}")
    return (fill, *values)[-2:]


def _image(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, (x.shape[0], *(1, *x.shape[1:-1])[-2:], x.shape[-1]))


def _result_shape(node: Node) -> tuple[int, ...]:
    batch, channels, *spatial = node.output.type.static_shape
    return batch, *spatial, channels


def _windowed(b: Builder, x: Tensor, before: Sequence[int], after: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The input and TOSA's padding. Its windows must end just where the input does, so unread rows are cut off."""
    x, before, after = _image(b, x), _pair(before, 0), _pair(after, 0)
    shape = [size + min(extra, 0) for size, extra in zip(x.shape, (0, *after, 0), strict=True)]
    require(min(shape) > 0, "its windows lie in the padding alone")
    return b.slice(x, (0,) * 4, shape), [before[0], max(after[0], 0), before[1], max(after[1], 0)]


def _parameters(node: Node, x: Tensor) -> tuple[Any, Tensor]:
    weight = node.inputs[1]
    require(weight.quant and weight.quant.symmetric and weight.dtype == np.int8, "its weight is not symmetric int8")
    return weight.data, constant(toolkit.integer_bias(node), SUMS[x.dtype])


def _sums(b: Builder, op: str, x: Tensor, weight: Any, bias: Tensor, shape: Sequence[int], *geometry: Any) -> Tensor:
    operands = x, constant(weight, INT8), bias, x.zero, constant([0], INT8)
    return b.add(op, operands, Tensor(tuple(shape), bias.dtype), *geometry, False, bias.dtype)


def conv(b: Builder, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    op: Any = node.op
    (weight, bias), (batch, *counts, channels) = _parameters(node, x), _result_shape(node)
    axes = zip(counts, op.stride, weight.shape[2:], op.dilation, x.shape[1:], op.before, strict=False)
    after = [(count - 1) * step + gap * (taps - 1) + 1 - size - pad for count, step, taps, gap, size, pad in axes]
    x, padding = _windowed(b, x, op.before, after)
    geometry, shape = (padding, _pair(op.stride), _pair(op.dilation)), (batch, *(1, *counts)[-2:])
    weight = weight.reshape(*weight.shape[:2], *_pair(weight.shape[2:])).transpose(0, 2, 3, 1)
    scale = toolkit.result_scale(node)
    if op.groups == x.shape[-1] > 1:
        weight = weight.transpose(1, 2, 0, 3).reshape(*weight.shape[1:3], op.groups, -1)
        result = b.finish(
            _sums(b, "DEPTHWISE_CONV2D", x, weight, bias, (*shape, channels), *geometry), scale, node.output
        )
        return b.reshape(result, _result_shape(node))
    parts, depth, width = [], weight.shape[-1], channels // op.groups
    assert bias.data is not None
    for group in range(op.groups):
        own, part = (
            slice(group * width, (group + 1) * width),
            b.slice(x, (0, 0, 0, group * depth), (*x.shape[:3], depth)),
        )
        sums = _sums(b, "CONV2D", part, weight[own], constant(bias.data[own], bias.dtype), (*shape, width), *geometry)
        parts.append(
            b.finish(sums, scale._replace(multiplier=scale.multiplier[own], shift=scale.shift[own]), node.output)
        )
    result = b.add("CONCAT", parts, parts[0].shaped((*shape, channels)), 3) if parts[1:] else parts[0]
    return b.reshape(result, _result_shape(node))


def conv_transpose(b: Builder, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    op: Any = node.op
    (weight, bias), (batch, *counts, channels) = _parameters(node, x), _result_shape(node)
    require(op.groups == 1 and max(op.dilation) == 1, "TOSA's transposed convolution has no groups or dilation")
    window, before, after = _pair(weight.shape[2:]), _pair(op.before, 0), _pair(op.after, 0)
    require(
        all(max(ends) < taps for *ends, taps in zip(before, after, window, strict=True)), "it cuts off a whole window"
    )
    weight = weight.reshape(*weight.shape[:2], *window).transpose(1, 2, 3, 0)
    geometry = [-before[0], -after[0], -before[1], -after[1]], _pair(op.stride)
    sums = _sums(b, "TRANSPOSE_CONV2D", _image(b, x), weight, bias, (batch, *(1, *counts)[-2:], channels), *geometry)
    return b.reshape(b.finish(sums, toolkit.result_scale(node), node.output), _result_shape(node))


def linear(b: Builder, node: Node, x: Tensor, *_: Tensor) -> Tensor:
    """TOSA has it only as a 1x1 convolution."""
    (weight, bias), rows = _parameters(node, x), math.prod(x.shape[:-1])
    x, shape = b.reshape(x, (1, rows, 1, x.shape[-1])), (1, rows, 1, len(weight))
    sums = _sums(b, "CONV2D", x, weight[:, None, None], bias, shape, [0] * 4, [1, 1], [1, 1])
    return b.reshape(b.finish(sums, toolkit.result_scale(node), node.output), node.output.type.static_shape)


def matmul(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    require(x.dtype == y.dtype, "its operands have different widths")
    *batch, rows, columns = shape = node.output.type.static_shape
    x, y = (b.reshape(b.tile(z, (*batch, *z.shape[-2:])), (math.prod(batch), *z.shape[-2:])) for z in (x, y))
    sums = b.add("MATMUL", [x, y, x.zero, y.zero], Tensor((x.shape[0], rows, columns), SUMS[x.dtype]))
    return b.reshape(b.finish(sums, toolkit.result_scale(node), node.output), shape)


def pool(b: Builder, node: Node, x: Tensor) -> Tensor:
    form, (batch, *counts, channels) = toolkit.pooling_of(node), _result_shape(node)
    assert form is not None
    require(max(form.dilation) == 1, "TOSA's pools have no dilation")
    window, stride, shape = _pair(form.window), _pair(form.stride), (batch, *(1, *counts)[-2:], channels)
    x, padding = _windowed(b, x, form.before, form.after)
    if form.kind == "max":
        require(max(padding[:2]) < window[0] and max(padding[2:]) < window[1], "its padding is as wide as its window")
        result = b.add("MAX_POOL2D", [x], x.shaped(shape), window, stride, padding, PROPAGATE)
        scale = toolkit.FixedScale.between(node.inputs[0], node.output)
    else:  # AVG_POOL2D would round before the result gets its own scale, and it never counts padding
        require(
            isinstance(form.divisor, int), "its divisor varies at the edges; use count_include_pad, and no ceil_mode"
        )
        ones, zeros = np.ones((*window, channels, 1), np.int8), constant(np.zeros(channels, np.int64), SUMS[x.dtype])
        result = _sums(b, "DEPTHWISE_CONV2D", x, ones, zeros, shape, padding, stride, [1, 1])
        scale = toolkit.result_scale(node)
    return b.reshape(b.finish(result, scale, node.output), _result_shape(node))


def resize(b: Builder, node: Node, x: Tensor) -> Tensor:
    op, (batch, *counts, channels) = node.op, _result_shape(node)
    assert isinstance(op, ops.Resize)
    factors = [count // size for count, size in zip(counts, x.shape[1:], strict=False)]
    for axis, (factor, size) in enumerate(zip(factors, x.shape[1:], strict=False)):
        repeats = np.array_equal(op.samples(axis, size)[0][0], np.arange(size).repeat(factor))
        require(repeats and factor <= 256, "it does not repeat each pixel a whole number of times, up to 256")
    (height, width), x = _pair(factors), _image(b, x)
    geometry = sizes(2 * height, 2, 2 * width, 2), sizes(1 - height, 1 - width), sizes(height - 1, width - 1)
    result = b.add("RESIZE", [x, *geometry], x.shaped((batch, *(1, *counts)[-2:], channels)), ts.ResizeMode.NEAREST)
    result = b.finish(result, toolkit.FixedScale.between(node.inputs[0], node.output), node.output)
    return b.reshape(result, _result_shape(node))
