"""Normalizations. Weights and biases are always present."""

from typing import Any

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim, Shape
from delegate_sdk.ir.graph import Graph, Value
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT64, Array, TensorType, require, shapes_may_match
from delegate_sdk.ops.elementwise import elementwise
from delegate_sdk.ops.movement import Reshape
from delegate_sdk.ops.reduction import reduce
from delegate_sdk.ops.registry import common_dtype, register


@register
class BatchNorm(Op):
    """x * scale + shift on axis 1: a batch norm in inference, with its statistics worked in."""

    name = "batch_norm"

    def infer(self, x: TensorType, scale: TensorType, shift: TensorType) -> TensorType:
        fits = x.rank >= 2 and all(shapes_may_match(p.shape, x.shape[1:2]) for p in (scale, shift))
        require(fits, "there is one scale and shift for each channel")
        return x.with_dtype(common_dtype(x, scale, shift, kinds="f"))

    def evaluate(self, x: Array, scale: Array, shift: Array) -> Any:
        shape = (x.shape[1], *[1] * (x.ndim - 2))
        return x * scale.reshape(shape) + shift.reshape(shape)

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x = inputs[0]
        scale, shift = (graph.add(Reshape((x.shape[1], *[1] * (x.type.rank - 2))), p) for p in inputs[1:])
        return elementwise(graph, "add", elementwise(graph, "mul", x, scale), shift)


class _TrailingNorm(Op):
    """Normalizes over the last axes: as many as the weight has."""

    eps: float

    def check(self, x: TensorType, *parameters: TensorType) -> TensorType:
        rank = parameters[0].rank
        fits = 0 < rank <= x.rank and all(shapes_may_match(p.shape, x.shape[-rank:]) for p in parameters)
        require(fits, "the parameters' shape is not the end of the input's")
        return x.with_dtype(common_dtype(x, *parameters, kinds="f"))

    def scaled(self, x: Array, weight: Array) -> Any:
        power = _trailing_mean(np.square(x, dtype=FLOAT64), weight)
        return x * (1 / np.sqrt(power + self.eps)).astype(x.dtype) * weight

    def expand_scaled(self, graph: Graph, x: Value, weight: Value) -> Value:
        power = reduce(graph, "mean", elementwise(graph, "mul", x, x), _last_axes(x, weight))
        factor = elementwise(graph, "rsqrt", elementwise(graph, "add", power, self.eps))
        return elementwise(graph, "mul", elementwise(graph, "mul", x, factor), weight)


def _trailing_mean(x: Array, weight: Array) -> Any:
    return x.sum(tuple(range(-weight.ndim, 0)), FLOAT64, keepdims=True) / np.float64(weight.size)


def _last_axes(x: Value, weight: Value) -> tuple[int, ...]:
    return tuple(range(x.type.rank - weight.type.rank, x.type.rank))


@register
class RmsNorm(_TrailingNorm):
    name = "rms_norm"

    def infer(self, x: TensorType, weight: TensorType) -> TensorType:
        return self.check(x, weight)

    def evaluate(self, x: Array, weight: Array) -> Any:
        return self.scaled(x, weight)

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        return self.expand_scaled(graph, *inputs)


@register
class LayerNorm(_TrailingNorm):
    name = "layer_norm"

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        return self.check(x, weight, bias)

    def evaluate(self, x: Array, weight: Array, bias: Array) -> Any:
        return self.scaled((x - _trailing_mean(x, weight)).astype(x.dtype), weight) + bias

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias = inputs
        centered = elementwise(graph, "sub", x, reduce(graph, "mean", x, _last_axes(x, weight)))
        return elementwise(graph, "add", self.expand_scaled(graph, centered, weight), bias)


@register
class GroupNorm(Op):
    """Normalizes each group of axis 1's channels, over those and all later axes; the parameters are per channel."""

    name = "group_norm"
    groups: Dim
    eps: float

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        result = BatchNorm().infer(x, weight, bias)
        divides = dims.bounds(self.groups)[1] > 0 and not dims.provably_differ(x.shape[1] % self.groups, 0)
        require(divides, "the groups do not divide the channels")
        return result

    def grouped(self, shape: Shape) -> Any:
        return shape[0], self.groups, shape[1] // self.groups * dims.product(shape[2:])

    def evaluate(self, x: Array, weight: Array, bias: Array) -> Any:
        rows = x.reshape(self.grouped(x.shape))
        plain = LayerNorm(self.eps).evaluate(rows, np.ones(rows.shape[2], x.dtype), np.zeros((), x.dtype))
        return BatchNorm().evaluate(plain.reshape(x.shape), weight, bias)

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias = inputs
        rows = graph.add(Reshape(self.grouped(x.shape)), x)
        centered = elementwise(graph, "sub", rows, reduce(graph, "mean", rows, (2,)))
        power = reduce(graph, "mean", elementwise(graph, "mul", centered, centered), (2,))
        factor = elementwise(graph, "rsqrt", elementwise(graph, "add", power, self.eps))
        plain = graph.add(Reshape(x.shape), elementwise(graph, "mul", centered, factor))
        return graph.add(BatchNorm(), plain, weight, bias)
