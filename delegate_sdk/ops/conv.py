"""Convolutions over [batch, channels, ...] with any number of spatial axes."""

import math

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.types import Array, TensorType, require
from delegate_sdk.ops.linear import Weighted
from delegate_sdk.ops.registry import common_dtype, register
from delegate_sdk.ops.windows import padded, taps, window_counts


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
        views = list(taps(padded(x, self.before, self.after), weight.shape[2:], self.stride, self.dilation))
        batch, _, *counts = views[0].shape
        depth = math.prod(weight.shape[1:])
        columns = np.stack(views, 2).reshape(batch, self.groups, depth, math.prod(counts))
        filters = weight.reshape(self.groups, weight.shape[0] // self.groups, depth)
        return np.asarray(filters @ columns).reshape(batch, weight.shape[0], *counts)

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * dims.product(node.inputs[1].shape[1:])


@register
class ConvTranspose(_Convolution):
    """The weight is [inputs, outputs / groups, ...]. `before` and `after` are cut off; a negative `after` adds."""

    name = "conv_transpose"
    weight_axis = 1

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
        filters = weight.reshape(self.groups, depth, math.prod(weight.shape[1:])).transpose(0, 2, 1)
        parts = filters @ x.reshape(batch, self.groups, depth, math.prod(sizes))
        parts = parts.reshape(batch, channels, math.prod(kernel), *sizes)
        extents = [
            (n - 1) * s + d * (k - 1) + 1 for n, k, s, d in zip(sizes, kernel, self.stride, self.dilation, strict=True)
        ]
        full = np.zeros((batch, channels, *extents), x.dtype)
        for tap, view in enumerate(taps(full, kernel, self.stride, self.dilation)):
            view += parts[:, :, tap]
        full = padded(full, (0,) * len(sizes), tuple(max(-b, 0) for b in self.after))
        return full[:, :, *(slice(a, n - b) for a, n, b in zip(self.before, extents, self.after, strict=True))]

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.inputs[0].type.size * dims.product(node.inputs[1].shape[1:])
