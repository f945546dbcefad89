"""Convolutions over [batch, channels, ...] with any number of spatial axes."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.types import Array, TensorType, require
from delegate_sdk.ops.blocks import blocks
from delegate_sdk.ops.linear import Weighted
from delegate_sdk.ops.registry import common_dtype, register
from delegate_sdk.ops.windows import padded, taps, window_counts

BLOCK_ELEMENTS = 1 << 20  # held at once; all would be an image for each tap, and no limit on memory counts them


class _Convolution(Weighted):
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def check(self, x: TensorType, weight: TensorType, bias: TensorType, inputs: Dim, outputs: Dim) -> None:
        require(x.rank == weight.rank >= 3 and bias.rank == 1, "the ranks do not fit")
        require(self.groups > 0 and weight.shape[0] % self.groups == 0, "the groups do not divide the channels")
        require(not dims.provably_differ(x.shape[1], inputs), "the input's channels differ from the weight's")
        require(not dims.provably_differ(bias.shape[0], outputs), "the bias does not match the weight")

    def by_channel(self, vector: Array, rank: int) -> Array:
        return vector.reshape(-1, *[1] * (rank - 2))


@register
class Conv(_Convolution):
    """The weight is [outputs, inputs / groups, ...]; `before` and `after` are the zero padding."""

    name = "conv"

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        self.check(x, weight, bias, weight.shape[1] * self.groups, weight.shape[0])
        counts = window_counts(x.shape[2:], weight.shape[2:], self.stride, self.before, self.after, self.dilation)
        return TensorType(common_dtype(x, weight, bias, kinds="iuf"), (x.shape[0], weight.shape[0], *counts))

    def products(self, x: Array, weight: Array) -> Array:
        axes, depth = x.ndim - 2, math.prod(weight.shape[1:])
        spans = [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], self.dilation, strict=True)]
        windows = sliding_window_view(padded(x, self.before, self.after), spans, tuple(range(2, x.ndim)))
        windows = windows[:, :, *(slice(None, None, step) for step in (*self.stride, *self.dilation))]
        batch, _, *counts = windows.shape[:-axes]
        windows = np.moveaxis(windows, range(-axes, 0), range(2, x.ndim))  # [batch, channels, *kernel, *counts]
        filters = weight.reshape(self.groups, weight.shape[0] // self.groups, depth)

        def product(part: Array) -> Array:
            columns = part.reshape(len(part), self.groups, depth, math.prod(part.shape[-axes:]))
            return np.asarray(filters @ np.ascontiguousarray(columns)).reshape(
                len(part), len(weight), *part.shape[-axes:]
            )

        limit = max(BLOCK_ELEMENTS, weight.size)  # each block reads the whole weight
        if windows.size <= limit:
            return product(windows)
        result = np.empty((batch, len(weight), *counts), x.dtype)
        for images, *where in blocks((batch, *counts), max(limit // (self.groups * depth), 1)):
            result[images, :, *where] = product(windows[images, :, *[slice(None)] * axes, *where])
        return result

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * dims.product(node.inputs[1].shape[1:])


@register
class ConvTranspose(_Convolution):
    """The weight is [inputs, outputs / groups, ...]. `before` and `after` are cut off; a negative `after` adds."""

    name = "conv_transpose"
    weight_axis = 1  # public

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        channels = weight.shape[1] * self.groups
        self.check(x, weight, bias, weight.shape[0], channels)
        require(min(*self.stride, *self.dilation) > 0 and min(self.before) >= 0, "a stride or padding is invalid")
        require(0 not in (*x.shape[2:], *weight.shape[2:]), "a spatial axis of the input or the weight is empty")
        axes = zip(x.shape[2:], weight.shape[2:], self.stride, self.dilation, self.before, self.after, strict=True)
        sizes = [(n - 1) * s + d * (k - 1) + 1 - a - b for n, k, s, d, a, b in axes]
        return TensorType(common_dtype(x, weight, bias, kinds="iuf"), (x.shape[0], channels, *sizes))

    def channel_scales(self, node: Node) -> Array:
        scales = super().channel_scales(node)
        return scales if scales.size == 1 else np.tile(scales, self.groups)

    def products(self, x: Array, weight: Array) -> Array:
        (batch, _, *sizes), kernel = x.shape, weight.shape[2:]
        channels, depth = weight.shape[1] * self.groups, weight.shape[0] // self.groups
        filters = weight.reshape(self.groups, depth, weight.shape[1], math.prod(kernel))
        columns = x.reshape(batch, self.groups, depth, math.prod(sizes))
        extents = [
            (n - 1) * s + d * (k - 1) + 1 for n, k, s, d in zip(sizes, kernel, self.stride, self.dilation, strict=True)
        ]
        full = np.zeros((batch, channels, *extents), x.dtype)
        views = list(taps(full, kernel, self.stride, self.dilation))
        for (some,) in blocks((len(views),), max(BLOCK_ELEMENTS // max(views[0].size, 1), 1)):
            count = len(views[some])
            rows = filters[..., some].reshape(self.groups, depth, weight.shape[1] * count).transpose(0, 2, 1)
            parts = (rows @ columns).reshape(batch, channels, count, *sizes)
            for tap, view in enumerate(views[some]):
                view += parts[:, :, tap]
            del parts  # or two blocks would be held at once
        full = padded(full, (0,) * len(sizes), tuple(max(-b, 0) for b in self.after))
        return full[:, :, *(slice(a, n - b) for a, n, b in zip(self.before, extents, self.after, strict=True))]

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.inputs[0].type.size * dims.product(node.inputs[1].shape[1:])
