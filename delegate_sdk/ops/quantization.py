"""Ops between real numbers and codes. Those that remain after q/dq folding do real work, `reinterpret` aside."""

from typing import Any

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import (
    FLOAT32,
    INT32,
    Array,
    DType,
    TensorType,
    broadcast_shapes,
    is_float,
    require,
    to_codes,
)
from delegate_sdk.ops.registry import check_axes, common_dtype, register


class _Recode(Op):
    """The identity on real numbers; the node's types say how they are stored. Add with `like=`."""

    elementwise = True

    def kernel(self, node: Node) -> Kernel:
        return lambda x: [to_stored(to_real(x, node.inputs[0].type), node.output.type)]


@register
class Quantize(_Recode):
    """Any float dtype -> codes."""

    name = "quantize"

    def infer(self, x: TensorType) -> TensorType:
        common_dtype(x, kinds="f")
        return x.with_dtype(FLOAT32)


@register
class Rescale(Quantize):
    """Codes -> codes of another scale or zero point."""

    name = "rescale"


@register
class Dequantize(_Recode):
    """Codes -> float32, then rounded to `dtype`."""

    name = "dequantize"
    sees_quantization = True
    dtype: DType = FLOAT32

    def infer(self, x: TensorType) -> TensorType:
        require(x.quant and is_float(self.dtype), "it goes from a quantized type to a float one")
        return x.with_dtype(self.dtype)


@register
class Reinterpret(Op):
    """The same integers with other quantization, or with none. The node's result type says which."""

    name = "reinterpret"
    elementwise = True
    quantized: bool

    def result_types(self, inputs: Any) -> tuple[TensorType, ...]:
        (x,) = inputs
        common_dtype(x, kinds="iu")
        return (x.with_dtype(FLOAT32 if self.quantized else x.dtype),)

    def kernel(self, node: Node) -> Kernel:
        require(node.output.dtype == node.inputs[0].dtype, f"{node.name}: reinterpret cannot change the dtype")
        return lambda x: [x]

    def arithmetic(self, node: Node) -> Dim:
        return 0


@register
class ChooseQParams(Op):
    """The scale (float32) and zero point (int32) that cover x and zero over `axes`, which stay with size 1."""

    name = "choose_qparams"
    axes: tuple[int, ...]
    qmin: int
    qmax: int
    eps: float
    symmetric: bool = False

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        check_axes(x, *self.axes)
        common_dtype(x, kinds="f")
        require(self.qmin < self.qmax, "the range is empty")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(FLOAT32, shape), TensorType(INT32, shape)

    def evaluate(self, x: Array) -> tuple[Any, Any]:
        low, high = x.min(self.axes, keepdims=True, initial=0), x.max(self.axes, keepdims=True, initial=0)
        if self.symmetric:
            scale = np.maximum(np.maximum(-low, high) / ((self.qmax - self.qmin) / 2), self.eps)
            return scale, np.full(np.shape(scale), int((self.qmin + self.qmax + 1) / 2))
        scale = np.maximum((high - low) / (self.qmax - self.qmin), self.eps)
        return scale, np.nan_to_num(np.clip(self.qmin - np.rint(low / scale), self.qmin, self.qmax))


def check_dynamic_parameters(x: TensorType, scale: TensorType, zero_point: TensorType) -> None:
    require((scale.dtype, zero_point.dtype) == (FLOAT32, INT32), "the scale is float32 and the zero point int32")
    require(len(broadcast_shapes(x.shape, scale.shape, zero_point.shape)) == x.rank, "the parameters' rank is too high")


@register
class QuantizeDynamic(Op):
    """`quantize` with a scale and zero point computed at run time. The result is plain integers."""

    name = "quantize_dynamic"
    elementwise = True
    dtype: DType
    qmin: int
    qmax: int

    @property
    def labels(self) -> list[str]:
        return ["quantize"]

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        common_dtype(x, kinds="f")
        check_dynamic_parameters(x, scale, zero_point)
        require(self.dtype.kind in "iu", "codes are integers")
        return x.with_dtype(self.dtype)

    def evaluate(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return to_codes(x.astype(FLOAT32, copy=False) * (1 / scale), zero_point, self.qmin, self.qmax, self.dtype)


@register
class DequantizeDynamic(Op):
    """`dequantize` of plain integers with a scale and zero point computed at run time."""

    name = "dequantize_dynamic"
    elementwise = True
    dtype: DType = FLOAT32

    @property
    def labels(self) -> list[str]:
        return ["dequantize"]

    def infer(self, codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        common_dtype(codes, kinds="iu")
        check_dynamic_parameters(codes, scale, zero_point)
        require(is_float(self.dtype), "the result is a float")
        return codes.with_dtype(self.dtype)

    def evaluate(self, codes: Array, scale: Array, zero_point: Array) -> Any:
        return (codes.astype(FLOAT32) - zero_point.astype(FLOAT32)) * scale
