"""Between floats and codes of any width, with any number of scales."""

import math
from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, DType, Node, Quantization, Shape, Value
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes
from delegate_xnnpack_like.lowerings.elementwise import emit_map, floats
from delegate_xnnpack_like.lowerings.rules import Lowering, falls_back, resized
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, composes, constant, term, where


def _spread(b: Builder, parameter: Array, dtype: DType, shape: Shape) -> Term:
    """A parameter for each block, repeated so that it broadcasts against `shape`."""
    x = constant(b, parameter, dtype)
    for axis, blocks in enumerate(parameter.shape):
        if blocks not in (1, shape[axis]):
            outer, inner = math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :])
            repeated = x.reshape(outer, 1, inner).expand(outer, shape[axis] // blocks, inner)
            x = repeated.reshape(*resized(x.shape, axis, shape[axis]))
    return x


def centered(b: Builder, value: Value, dtype: DType = FLOAT32) -> Term:
    """Codes less their zero points."""
    assert value.quant is not None
    x = term(b, value).astype(dtype)
    return x if value.quant.symmetric else x - _spread(b, value.quant.zero_point, dtype, value.shape)


def real(b: Builder, value: Value) -> Term:
    """The numbers that a value stands for; as float32 if they are codes or 16-bit floats."""
    if value.quant is None or is_bytes(value):
        return Term(b, floats(b, value))
    return centered(b, value) * _spread(b, value.quant.scale, FLOAT32, value.shape)


def _sum_dtype(codes: DType) -> DType:
    return FLOAT32 if codes.itemsize < 4 else FLOAT64


def _codes(steps: Term, zero_point: Term, low: float, high: float, dtype: DType) -> Term:
    """From float32 values that are already divided by their scale. NaN gets code 0."""
    wide = _sum_dtype(dtype)
    codes = (steps.apply("round").astype(wide) + zero_point.astype(wide)).apply("clamp", parameters=(low, high))
    return where(codes.apply("eq", codes), codes, 0).astype(dtype)


def narrowed(x: Term, chain: Chain, in_steps: bool = False) -> Term:
    """Real numbers as the chain's result holds them. `in_steps` says that they are already divided by its scale."""
    result, quant = chain.result, chain.result.quant
    if quant is None:
        return x.astype(result.dtype)
    x, bounds = x.astype(FLOAT32), (float(chain.low), float(chain.high))
    if is_bytes(result):
        quant = Quantization(1.0, quant.zero_point, quant.qmin, quant.qmax) if in_steps else quant
        return Term(x.b, emit_map(x.b, "copy", [x.tensor], result.dtype, quant, low=chain.low, high=chain.high))
    steps = x if in_steps else x * _spread(x.b, quant.inverse_scale, FLOAT32, x.shape)
    return _codes(steps, _spread(x.b, quant.zero_point, _sum_dtype(result.dtype), x.shape), *bounds, result.dtype)


@falls_back("quantize", "dequantize", "rescale", quantized=True)
def lower_recode(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        return narrowed(real(b, node.inputs[0]), chain).tensor

    return lower


@composes("quantize_dynamic")
def quantize_dynamic(op: ops.QuantizeDynamic, x: Term, scale: Term, zero_point: Term) -> Term:
    return _codes(x.astype(FLOAT32) * (1 / scale), zero_point, float(op.qmin), float(op.qmax), op.dtype)


@composes("dequantize_dynamic")
def dequantize_dynamic(op: Any, codes: Term, scale: Term, zero_point: Term) -> Term:
    return (codes.astype(FLOAT32) - zero_point.astype(FLOAT32)) * scale


@falls_back("choose_qparams")
def lower_choose_qparams(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.ChooseQParams)

    def lower(b: Builder, chain: Chain) -> dict[Value, Tensor]:
        x = real(b, node.inputs[0])
        low, high = (x.reduce(name, op.axes).apply(name, 0) for name in ("minimum", "maximum"))
        if op.symmetric:
            scale = ((0 - low).apply("maximum", high) / ((op.qmax - op.qmin) / 2)).apply("maximum", op.eps)
            zero_point = x.like(int((op.qmin + op.qmax + 1) / 2)).expand(*scale.shape)
        else:
            scale = ((high - low) / (op.qmax - op.qmin)).apply("maximum", op.eps)
            zero_point = (op.qmin - (low / scale).apply("round")).clip(op.qmin, op.qmax)
            zero_point = where(zero_point.apply("eq", zero_point), zero_point, 0)
        results = {value: y.astype(value.dtype) for value, y in zip(node.outputs, (scale, zero_point), strict=True)}
        for member in chain.nodes[1:]:
            assert isinstance(member.op, ops.QuantizeDynamic)
            results[member.output] = quantize_dynamic(member.op, x, *map(results.__getitem__, node.outputs))
        return {value: y.tensor for value, y in results.items()}

    return lower
