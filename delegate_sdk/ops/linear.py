"""Matrix products, and the integer arithmetic that they share with convolutions."""

from typing import Any, ClassVar

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Graph, Node, Value
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    Array,
    TensorType,
    broadcast_shapes,
    is_half,
    require,
    shapes_may_match,
    to_codes,
)
from delegate_sdk.ops.elementwise import Convert, elementwise
from delegate_sdk.ops.movement import Permute, Reshape
from delegate_sdk.ops.quantization import DequantizeDynamic, check_dynamic_parameters
from delegate_sdk.ops.registry import common_dtype, register


class Weighted(Op):
    """An op on (x, weight, bias), where each output channel is a sum of products plus its bias.

    With x and the weight quantized, the sums are exact integers, and `finish` rounds them once.
    """

    weight_axis: ClassVar[int] = 0  # public: the weight's axis of output channels

    def products(self, x: Array, weight: Array) -> Array:
        raise NotImplementedError

    def by_channel(self, vector: Array, rank: int) -> Array:
        """A vector over output channels, shaped to broadcast against the result."""
        return vector

    def channel_scales(self, node: Node) -> Array:
        """The weight's scale for each output channel, or one for all."""
        quant = node.inputs[1].quant
        assert quant is not None
        return quant.scale.reshape(-1)

    def evaluate(self, x: Array, weight: Array, bias: Array) -> Any:
        return self.products(x, weight) + self.by_channel(bias, x.ndim)

    def is_integer(self, node: Node) -> bool:  # public
        """Whether the node has one scale for each output channel's sum."""
        x, weight = node.inputs[:2]
        return bool(
            x.quant
            and x.quant.per_tensor
            and weight.quant
            and weight.quant.per_channel(weight.shape, self.weight_axis)
            and (node.output.quant is None or node.output.quant.per_tensor)
        )

    def multipliers(self, node: Node, bias: Array) -> tuple[Array, Array]:  # public
        """(m, b) per channel, such that fma(float32(sum), m, b) is the result, divided by its scale if it has one."""
        x, result = node.inputs[0].quant, node.output.quant
        assert x is not None
        inverse = result.inverse_scale.astype(FLOAT64) if result else 1.0
        scales = x.scale.astype(FLOAT64) * self.channel_scales(node) * inverse
        offsets = to_real(bias, node.inputs[2].type).astype(FLOAT64) * inverse
        return np.broadcast_to(scales, bias.shape).astype(FLOAT32), offsets.astype(FLOAT32)

    def finish(self, node: Node, sums: Array, bias: Array) -> Array:
        scales, offsets = (self.by_channel(p, sums.ndim) for p in self.multipliers(node, bias))
        fused = (sums.astype(FLOAT32).astype(FLOAT64) * scales + offsets).astype(FLOAT32)
        quant = node.output.quant
        return to_codes(fused, quant.zero_point, quant.qmin, quant.qmax, node.output.dtype) if quant else fused

    def kernel(self, node: Node) -> Kernel:
        if not self.is_integer(node):
            return super().kernel(node)
        x_quant, weight_quant = node.inputs[0].quant, node.inputs[1].quant
        assert x_quant is not None and weight_quant is not None

        def run(x: Array, weight: Array, bias: Array) -> list[Array]:
            # float64 holds these integers exactly, and has BLAS behind it.
            sums = self.products(x_quant.centered(x, FLOAT64), weight_quant.centered(weight, FLOAT64))
            return [self.finish(node, sums, bias)]

        return run


def _linear_shape(x: TensorType, weight: TensorType, bias: TensorType) -> tuple[Dim, ...]:
    require(x.rank >= 1 and weight.rank == 2 and bias.rank == 1, "the weight is a matrix and the bias a vector")
    require(not dims.provably_differ(x.shape[-1], weight.shape[1]), "the input's width differs from the weight's")
    require(not dims.provably_differ(bias.shape[0], weight.shape[0]), "the bias does not match the weight")
    return (*x.shape[:-1], weight.shape[0])


def _rows_times(x: Array, weight: Array) -> Array:
    rows = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])  # one large product, not a stack of small ones
    return np.asarray(rows @ weight.T).reshape(*x.shape[:-1], weight.shape[0])


@register
class Linear(Weighted):
    """x[..., K] times weight[N, K] transposed, plus bias[N]. There is always a bias."""

    name = "linear"

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        return TensorType(common_dtype(x, weight, bias, kinds="iuf"), _linear_shape(x, weight, bias))

    def products(self, x: Array, weight: Array) -> Array:
        return _rows_times(x, weight)

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * node.inputs[1].shape[1]

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias = inputs
        rows = x if x.type.rank > 1 else graph.add(Reshape((1, *x.shape)), x)
        result = elementwise(graph, "add", graph.add(MatMul(), rows, graph.add(Permute((1, 0)), weight)), bias)
        return result if x.type.rank > 1 else graph.add(Reshape(bias.shape), result)


@register
class DynamicLinear(Op):
    """`linear` on plain codes whose scale and zero point, one per row or one in all, are computed at run time.

    The operands are codes, a quantized weight (per tensor, row or group of columns), bias, scale and zero point.
    """

    name = "dynamic_linear"
    sees_quantization = True

    @property
    def labels(self) -> list[str]:
        return ["linear"]

    def infer(
        self, x: TensorType, weight: TensorType, bias: TensorType, scale: TensorType, zero_point: TensorType
    ) -> TensorType:
        require(x.dtype.kind in "iu" and not x.quant and weight.quant, "x is plain codes and the weight quantized")
        require(bias.dtype == FLOAT32, "the bias is float32")
        check_dynamic_parameters(x, scale, zero_point)
        require(all(p.shape[-1:] in ((), (1,)) for p in (scale, zero_point)), "the parameters vary within a row")
        return TensorType(FLOAT32, _linear_shape(x, weight, bias))

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * node.inputs[1].shape[1]

    def kernel(self, node: Node) -> Kernel:
        quant = node.inputs[1].quant
        assert quant is not None

        def run(x: Array, weight: Array, bias: Array, scale: Array, zero_point: Array) -> list[Array]:
            real_weight = quant.centered(weight, FLOAT64) * quant.spread(quant.scale, weight.shape)
            sums = _rows_times(x.astype(FLOAT64) - zero_point, real_weight)
            return [to_stored(sums * scale + bias, node.output.type)]

        return run

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias, scale, zero_point = inputs
        return graph.add(Linear(), graph.add(DequantizeDynamic(), x, scale, zero_point), weight, bias)


@register
class GroupedLinear(Op):
    """`linear` on int8 codes[..., G, n], which are each row's G groups, with a scale[..., G, 1] computed at run time.

    The operands are the codes, a quantized weight[N, G * n], the bias and the scale. There is no zero point.
    """

    name = "grouped_linear"
    sees_quantization = True

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType, scale: TensorType) -> TensorType:
        require(x.dtype == INT8 and x.rank >= 2 and not x.quant and weight.quant, "x is plain int8, and w quantized")
        require(bias.dtype == scale.dtype == FLOAT32, "the bias and the scale are float32")
        require(shapes_may_match(scale.shape, (*x.shape[:-1], 1)), "there is one scale for each group")
        return TensorType(FLOAT32, _linear_shape(x.with_shape(_joined(x.shape)), weight, bias))

    def arithmetic(self, node: Node) -> Dim:
        return Linear().arithmetic(node)

    def kernel(self, node: Node) -> Kernel:
        def run(x: Array, weight: Array, bias: Array, scale: Array) -> list[Array]:
            rows = (x * scale).reshape(*x.shape[:-2], weight.shape[1])
            return [Linear().evaluate(rows, to_real(weight, node.inputs[1].type), bias)]

        return run

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias, scale = inputs
        real = graph.add(DequantizeDynamic(), x, scale, graph.constant(0, INT32))
        return graph.add(Linear(), graph.add(Reshape(_joined(x.shape)), real), weight, bias)


def _joined(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return (*shape[:-2], shape[-2] * shape[-1])


@register
class MixedLinear(Op):
    """A float32 `linear` whose weight is stored as float16 or bfloat16."""

    name = "mixed_linear"

    def infer(self, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        require(x.dtype == bias.dtype == FLOAT32 and is_half(weight.dtype), "only the weight has 16 bits")
        return TensorType(FLOAT32, _linear_shape(x, weight, bias))

    def evaluate(self, x: Array, weight: Array, bias: Array) -> Any:
        return Linear().evaluate(x, weight, bias)

    def arithmetic(self, node: Node) -> Dim:
        return Linear().arithmetic(node)

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        x, weight, bias = inputs
        return graph.add(Linear(), x, graph.add(Convert(FLOAT32), weight), bias)


@register
class MatMul(Op):
    """a[..., M, K] times b[..., K, N]; the leading axes broadcast."""

    name = "matmul"

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank >= 2 and b.rank >= 2, "the operands are matrices")
        require(not dims.provably_differ(a.shape[-1], b.shape[-2]), "the inner sizes differ")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType(common_dtype(a, b, kinds="iuf"), (*batch, a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Any:
        return a @ b

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * node.inputs[0].shape[-1]
