"""Convolutions. Those that have no kernel of their own are made of the 2-d one, or of matrix products."""

import functools
import math
import operator
from typing import TypeAlias

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Node, Shape
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.codes import centered, narrowed, real
from delegate_xnnpack_like.lowerings.layers import add_layer, as_images, is_integer, layer_problem, source
from delegate_xnnpack_like.lowerings.rules import (
    Lowering,
    falls_back,
    geometry_problem,
    is_float,
    lowers,
    unless,
    window,
)
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, arange, constant, term

Convolution: TypeAlias = ops.Conv | ops.ConvTranspose
_EXACT_SUM = 1 << 24  # float32 holds every integer up to this
_DEPTHWISE_GROUP = 16  # the most channels in a group that the depthwise kernel takes
_FEW_COLUMNS = 8  # with fewer outputs in a group, most of a vector of them would be wasted


def _window(op: Convolution) -> Table:
    return window(stride=op.stride, dilation=op.dilation, before=op.before, after=op.after)


def _geometry_problem(node: Node, op: Convolution) -> Decline | None:
    return geometry_problem(node.inputs[0], op.stride, op.dilation, op.before, op.after)


def _tiles(b: Builder, node: Node, op: ops.Conv) -> list[int]:
    """The library knows which windows have a transform. This leaves out those whose weights need not be read."""
    weight, window = node.inputs[1], node.inputs[1].type.static_shape[2:][-2:]
    fits = window == (3, 3) and op.stride[-2:] == (1, 1) if weight.quant else len(window) == 2 and min(window) >= 3
    allowed = b.options.winograd and fits and op.groups == 1 and bool(weight.quant) == is_integer(node)
    return [0, *(weights.safe_tiles(weight) if allowed else ())]


def _stacked_frames(x: Term, op: Convolution, kernel: Shape, shape: Shape, zero: int = 0) -> Term:
    """A channels-last image for each frame of the result. A channel has a copy for each frame that the window sees."""
    frames = x.pad(2, op.before[0], op.after[0], zero).unfold(2, shape[2], kernel[2], op.stride[0], op.dilation[0])
    images = frames.permute(0, 2, 3, 4, 1, 5).reshape(shape[0] * shape[2], *x.shape[3:], x.shape[1] * kernel[2])
    return images.permute(0, 3, 1, 2)


def _as_volume(images: Term, shape: Shape) -> Term:
    return images.reshape(shape[0], shape[2], shape[1], *shape[3:]).permute(0, 2, 1, 3, 4)


def _centered_weight(node: Node) -> Array:
    weight = node.inputs[1]
    return weight.quant.centered(weight.data) if weight.quant else weight.data.astype(FLOAT32, copy=False)


def _sums_exactly(node: Node, axes: tuple[int, ...]) -> bool:
    """Whether float32 holds an integer layer's sums over these axes of its weight."""
    return bool(255 * np.abs(_centered_weight(node)).sum(axes, FLOAT64).max() <= _EXACT_SUM)


def _is_depthwise_volume(node: Node, op: Convolution) -> bool:
    """Stacking its frames would give the groups more inputs than outputs, which the depthwise kernel cannot take."""
    weight = node.inputs[1]
    if not isinstance(op, ops.Conv) or weight.type.rank != 5 or not weight.is_constant or op.groups == 1:
        return False
    outputs, inputs, frames, _, _ = weight.type.static_shape
    if not (0 < inputs == outputs // op.groups <= _DEPTHWISE_GROUP and frames > 1):
        return False
    return _sums_exactly(node, (1, 2, 3, 4)) if is_integer(node) else is_float(weight.dtype)


@lowers("conv", "conv_transpose", any_dtype=True)
def lower_conv(node: Node) -> Lowering | Decline:
    op, (x, weight, _) = node.op, node.inputs
    assert isinstance(op, Convolution)

    def lower(b: Builder, chain: Chain) -> Tensor:
        kind, tiles = ("Conv", {"tiles": _tiles(b, node, op)}) if isinstance(op, ops.Conv) else ("ConvTranspose", {})
        images, shape = Term(b, source(b, node)), node.output.shape
        if x.type.rank == 5:
            zero = int(x.quant.zero_point) if x.quant and is_integer(node) else 0
            images = _stacked_frames(images, op, weight.shape, shape, zero)
        result = add_layer(b, chain, kind, [images.tensor], window=_window(op), groups=op.groups, **tiles)
        return _as_volume(Term(b, result), shape).tensor if x.type.rank == 5 else result

    problem = _geometry_problem(node, op)
    if (problem := layer_problem(node) if problem is None else problem) is not None:
        return problem
    if isinstance(op, ops.ConvTranspose) and (x.type.rank == 5 or math.prod(op.stride) > 1024):
        return Decline("the kernel takes up to two spatial axes, and 1024 separate convolutions")
    if x.type.rank == 5 and weight.quant and weight.quant.scale.shape[2:3] not in ((), (1,)):
        return Decline(f"{weight.name} has a scale for each frame")
    return _compose if _is_depthwise_volume(node, op) else lower


def _frame_by_frame(x: Term, weight: Array, op: Convolution, shape: Shape) -> Term:
    """The sum of a 2-d convolution for each frame of a constant weight."""
    b, x, parts = x.b, x.pad(2, op.before[0], op.after[0]), []
    bias = b.blob(np.zeros(len(weight), FLOAT32))
    for frame in range(weight.shape[2]):
        filters = np.ascontiguousarray(weight[:, :, frame])
        layer = {"weight": {"type": "float32", "shape": filters.shape, "blob": b.blob(filters)}, "bias": bias}
        images = as_images(x.slice(2, frame * op.dilation[0], shape[2], op.stride[0]))
        options: Table = {"layer": layer, "window": _window(op), "groups": op.groups, "tiles": [0]}
        parts.append(images.operator("Conv", shape=(*images.shape[:2], *shape[3:]), **options))
    return _as_volume(functools.reduce(operator.add, parts), shape)


def _with_computed_weight(x: Term, weight: Term, op: Convolution, shape: Shape) -> Term:
    if x.rank < 5:
        return x.operator("Convolve", weight, shape=shape, window=_window(op), groups=op.groups)
    filters = weight.reshape(weight.shape[0], weight.shape[1] * weight.shape[2], *weight.shape[3:])
    images = _stacked_frames(x, op, weight.shape, shape)
    return _as_volume(_with_computed_weight(images, filters, op, (images.shape[0], shape[1], *shape[3:])), shape)


def _by_columns(x: Term, weight: Term, op: Convolution, shape: Shape) -> Term:
    """The weight times a matrix with a column for each window."""
    rank, depth = x.rank, math.prod(weight.shape[1:])
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True), 2):
        x = x.pad(axis, before, after)
    for axis, (stride, dilation) in enumerate(zip(op.stride, op.dilation, strict=True), 2):
        x = x.unfold(axis, shape[axis], weight.shape[axis], stride, dilation)
    columns = x.permute(0, 1, *range(rank, x.rank), *range(2, rank))
    columns = columns.reshape(shape[0], op.groups, depth, math.prod(shape[2:]))
    return (weight.reshape(op.groups, shape[1] // op.groups, depth) @ columns).reshape(*shape)


def _transposed(x: Term, weight: Term, bias: Term, op: Convolution, shape: Shape) -> Term:
    """A matrix product gives a row of channels for each pixel and tap, and each is added where it lands.

    Those sums have the bias's dtype.
    """
    (batch, _, *sizes), (inputs, columns, *kernel), groups = x.shape, weight.shape, op.groups
    pixels, taps, depth = math.prod(sizes), math.prod(kernel), inputs // groups
    rows = x.moveaxis(1, -1).reshape(batch, pixels, groups, depth).permute(0, 2, 1, 3)
    parts = rows @ weight.moveaxis(1, -1).reshape(groups, depth, taps * columns)
    parts = parts.astype(bias.dtype).reshape(batch, groups, pixels * taps, columns)
    extents = [before + n + max(after, 0) for before, n, after in zip(op.before, shape[2:], op.after, strict=True)]
    steps = [math.prod(extents[axis + 1 :]) for axis in range(len(sizes))]
    offsets = arange(x.b, 1).reshape()
    for count, spacing, step in zip((*sizes, *kernel), (*op.stride, *op.dilation), steps * 2, strict=True):
        offsets = offsets.reshape(*offsets.shape, 1) + arange(x.b, count) * (step * spacing)
    whole = bias.reshape(groups, 1, columns).expand(batch, groups, math.prod(extents), columns)
    whole = whole.scatter("add", 2, offsets.reshape(pixels * taps, 1), parts)
    whole = whole.permute(0, 2, 1, 3).reshape(batch, *extents, groups * columns).moveaxis(-1, 1)
    for axis, before in enumerate(op.before, 2):
        whole = whole.slice(axis, before, shape[axis])
    return whole


def _by_channel(vector: Term, shape: Shape) -> Term:
    return vector.reshape(shape[1], *[1] * (len(shape) - 2))


def _products(b: Builder, node: Node) -> Term:
    """With the bias; or, for a layer that `is_integer`, the exact sums without it."""
    op, (x, weight, bias), shape = node.op, node.inputs, node.output.shape
    assert isinstance(op, Convolution)
    if is_integer(node) and isinstance(op, ops.ConvTranspose):
        dtype = FLOAT32 if _sums_exactly(node, (0,)) else FLOAT64
        zeros = constant(b, 0, FLOAT32 if _sums_exactly(node, (0, *range(2, len(shape)))) else FLOAT64)
        return _transposed(centered(b, x, dtype), centered(b, weight, dtype), zeros.expand(shape[1]), op, shape)
    if is_integer(node):
        return _frame_by_frame(centered(b, x), _centered_weight(node), op, shape)
    signal, fits, columns = real(b, x), _geometry_problem(node, op) is None, shape[1] // op.groups
    if isinstance(op, ops.ConvTranspose):
        return _transposed(signal, real(b, weight), real(b, bias), op, shape)
    if fits and _is_depthwise_volume(node, op):
        sums = _frame_by_frame(signal, _centered_weight(node), op, shape)
    elif fits and signal.dtype == FLOAT32 and not (isinstance(columns, int) and columns < _FEW_COLUMNS):
        sums = _with_computed_weight(signal, real(b, weight), op, shape)
    else:
        sums = _by_columns(signal, real(b, weight), op, shape)
    return sums + _by_channel(real(b, bias), shape)


def _compose(b: Builder, chain: Chain) -> Tensor:
    node, bias = chain.head, chain.head.inputs[2]
    assert isinstance(node.op, Convolution)
    y = _products(b, node)
    if integer := is_integer(node):
        multipliers = (
            _by_channel(constant(b, each, FLOAT32), y.shape) for each in node.op.multipliers(node, bias.data)
        )
        y = y.astype(FLOAT32).apply("fma", *multipliers)
    if chain.residual:
        y += term(b, chain.residual)
    if not chain.result.quant and (chain.low, chain.high) != (-math.inf, math.inf):
        y = y.apply("clamp", parameters=(chain.low, chain.high))
    return narrowed(y if chain.activation == "copy" else y.apply(chain.activation), chain, in_steps=integer).tensor


@falls_back("conv", "conv_transpose", quantized=True)
def lower_any_conv(node: Node) -> Lowering | Decline:
    if node.inputs[0].type.rank > 5:
        return Decline(f"it has {node.inputs[0].type.rank - 2} spatial axes; the kernels take up to three")
    if not any(value.quant for value in (*node.inputs, node.output)):
        return _compose
    if not is_integer(node) or isinstance(node.op, ops.Conv):
        return Decline("the integer kernels do not take its weight, its result or its geometry")
    return unless(weights.weight_problem(*node.inputs[1:]), _compose)
