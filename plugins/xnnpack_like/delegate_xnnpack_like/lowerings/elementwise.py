"""Elementwise ops, casts, and the steps between floats and codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, DType, Node, Quantization, TensorType, Value
from delegate_xnnpack_like.builder import Builder, constant, table
from delegate_xnnpack_like.engine import OPS, TYPES
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes, on_codes
from delegate_xnnpack_like.lowerings.rules import LOOKUP, Lowering, lowers, not_real, unless
from delegate_xnnpack_like.views import View, coalesce

Operand = View | tuple[View, Quantization | None]
_COMPARISONS = "eq ne lt le gt ge"
_FLOAT_OPS = f"""sigmoid silu hardsigmoid hardswish gelu gelu_tanh tanh erf exp expm1 log log1p sqrt rsqrt
    reciprocal sin cos floor ceil round trunc abs neg relu clamp leaky_relu elu add sub mul div maximum minimum pow
    where {_COMPARISONS}""".split()
_INTEGER_OPS = f"add sub mul maximum minimum where and or xor not neg abs {_COMPARISONS}".split()
_CHEAP = ("copy", "clamp", "add", "sub", "mul", "maximum", "minimum", "abs", "neg")


def emit_map(
    b: Builder,
    op: str,
    operands: Sequence[Operand],
    dtype: DType = FLOAT32,
    quant: Quantization | None = None,
    *,
    integers: bool = False,
    order: Sequence[int] | None = None,
    **extra: Any,
) -> View:
    """`op` over broadcast operands. The result is laid out in `order`, or else like the first full-sized operand."""
    pairs = [(operand, None) if isinstance(operand, View) else operand for operand in operands]
    shape = np.broadcast_shapes(*(view.shape for view, _ in pairs))
    if order is None:
        whole = (
            v
            for v, _ in pairs
            if v.shape == shape and v.buffer.array is None and v.size * v.dtype.itemsize <= v.buffer.nbytes
        )
        order = next((view.order for view in whole), range(len(shape)))
    out = b.new(dtype, shape, order)
    walks = [view.broadcast(shape).permute(order) for view, _ in pairs]
    sizes, strides = coalesce(walks[0].shape, *(walk.strides for walk in walks))
    arguments: dict[str, Any] = {"low": -math.inf, "high": math.inf, "out_inverse": 1.0}
    for name, (view, scaling), steps in zip("abc", pairs, strides, strict=False):
        arguments |= {name: view, f"{name}_strides": steps, f"{name}_type": TYPES[view.dtype]}
        arguments[f"{name}_scale"] = float(scaling.scale) if scaling else 1.0
        arguments[f"{name}_zero"] = int(scaling.zero_point) if scaling else 0
    arguments |= extra
    if quant:
        zero = int(quant.zero_point)
        low, high = (min(max(arguments[key], quant.qmin), quant.qmax) - zero for key in ("low", "high"))
        arguments |= {"out_inverse": float(quant.inverse_scale), "out_zero": zero, "low": low, "high": high}
    b.split(
        "i64_map" if integers else "f32_map", out.size, 1 if op in _CHEAP else 4, 64,
        op=OPS[op], out=out, out_type=TYPES[dtype], rank=len(sizes), shape=sizes, count=out.size, **arguments,
    )  # fmt: skip
    return out


def operand(b: Builder, value: Value) -> Operand:
    return b.view(value), value.quant


def floats(b: Builder, value: Value, order: Sequence[int] | None = None) -> View:
    """A value that passes `not_real`, as float32; dense in `order`, if one is given."""
    if value.quant:
        return emit_map(b, "copy", [operand(b, value)], order=order)
    return b.view(value) if order is None else b.dense(b.view(value), order)


def stored(b: Builder, view: View, type_: TensorType) -> View:
    """Float results, quantized if their type is."""
    return emit_map(b, "copy", [view], type_.dtype, type_.quant) if type_.quant else view


def _parameters(op: Any) -> tuple[str, Sequence[float]]:
    if op.name == "relu":
        return "clamp", (0.0, math.inf)
    return op.name, [float(value) for value in op.attributes.values()]


@lowers(*_FLOAT_OPS, *_INTEGER_OPS)
def lower_arithmetic(node: Node) -> Lowering | Decline:
    data = node.inputs[node.op.name == "where" :]
    name, parameters = _parameters(node.op)
    integers = data[0].type.real.dtype != FLOAT32
    if node.op.name not in (_INTEGER_OPS if integers else _FLOAT_OPS):
        return Decline(f"no kernel for {node.op.name} on {data[0].dtype}")
    if any(map(math.isnan, parameters)):
        return Decline("an attribute is NaN")
    real = [value for value in (*data, node.output) if value.type.real.dtype == FLOAT32]
    if (problem := not_real(*real)) is not None:
        return problem

    def lower(b: Builder, chain: Chain) -> View:
        extra: dict[str, Any] = dict(zip(("alpha", "beta", "gamma"), parameters, strict=False))
        operands = [operand(b, value) for value in node.inputs]
        result = node.output
        return emit_map(
            b, name, operands, result.dtype, result.quant, integers=integers, low=chain.low, high=chain.high, **extra
        )

    return lower


@lowers(LOOKUP)
def lower_lookup(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        entries = np.arange(256, dtype=np.uint8).view(node.inputs[0].dtype)
        for member in chain.nodes:
            entries = on_codes(member, entries)
        x = b.view(node.inputs[0])
        x = b.dense(x, x.order)
        out = b.new(chain.result.dtype, x.shape, x.order)
        b.split("lookup", x.size, 2, 64, out=out, x=x, table=table(entries), count=x.size)
        return out

    return lower


@lowers("convert")
def lower_convert(node: Node) -> Lowering | Decline:
    x, result = node.inputs[0], node.output
    integers = FLOAT32 not in (x.type.real.dtype, result.type.real.dtype)

    def lower(b: Builder, chain: Chain) -> View:
        if integers or result.quant or result.dtype.itemsize > 1 or result.dtype.kind == "b":
            return emit_map(b, "copy", [operand(b, x)], result.dtype, result.quant, integers=integers)
        wide = emit_map(b, "copy", [operand(b, x)], np.dtype(np.int64))  # so that bytes wrap
        return emit_map(b, "copy", [wide], result.dtype, integers=True)

    return unless(not_real(*(value for value in (x, result) if value.quant)), lower)


def quantize_with(b: Builder, x: View, inverse: View, zero_point: View, dtype: DType, qmin: int, qmax: int) -> View:
    rounded = emit_map(b, "round", [emit_map(b, "mul", [x, inverse])])
    return emit_map(b, "add", [rounded, zero_point], dtype, Quantization(1.0, 0, qmin, qmax))


def dequantize_with(b: Builder, codes: View, scale: View, zero_point: View) -> View:
    return emit_map(b, "mul", [emit_map(b, "sub", [codes, zero_point]), scale])


@lowers("quantize", "dequantize", "rescale")
def lower_recode(node: Node) -> Lowering | Decline:
    x, result = node.inputs[0], node.output
    for value in (x, result):
        sizes = value.quant.scale.shape if value.quant else ()
        if any(n not in (1, size) for n, size in zip(sizes, value.shape, strict=False)):
            return Decline(f"{value.name} has a scale for each group; only linear layers and embeddings take those")
    if result.quant and result.dtype.itemsize != 1:
        return Decline(f"{result.name} is quantized to {result.dtype}; the kernel writes 8 bits")

    def lower(b: Builder, chain: Chain) -> View:
        source = operand(b, x)
        if x.quant and not is_bytes(x):
            source = dequantize_with(b, b.view(x), constant(x.quant.scale), constant(x.quant.zero_point, FLOAT32))
        if (quant := result.quant) and not is_bytes(result):
            real = emit_map(b, "copy", [source])
            parameters = constant(quant.inverse_scale), constant(quant.zero_point, FLOAT32)
            return quantize_with(b, real, *parameters, result.dtype, quant.qmin, quant.qmax)
        return emit_map(b, "copy", [source], result.dtype, result.quant)

    return lower


@lowers("quantize_dynamic")
def lower_quantize_dynamic(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.QuantizeDynamic)
    limits = np.iinfo(op.dtype)
    if op.dtype.itemsize != 1 or not limits.min <= op.qmin <= op.qmax <= limits.max:
        return Decline("the kernel writes 8-bit codes")

    def lower(b: Builder, chain: Chain) -> View:
        x, scale, zero_point = node.inputs
        inverse = emit_map(b, "reciprocal", [floats(b, scale)])
        return quantize_with(b, floats(b, x), inverse, b.view(zero_point), op.dtype, op.qmin, op.qmax)

    return unless(not_real(*node.inputs[:2]), lower)


@lowers("dequantize_dynamic")
def lower_dequantize_dynamic(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        codes, scale, zero_point = node.inputs
        return stored(b, dequantize_with(b, b.view(codes), floats(b, scale), b.view(zero_point)), node.output.type)

    return unless(not_real(node.inputs[1], node.output), lower)


@lowers("batch_norm")
def lower_batch_norm(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        x = node.inputs[0]
        shape = (x.type.static_shape[1], *[1] * (x.type.rank - 2))
        scale, shift = (b.reshape(floats(b, value), shape) for value in node.inputs[1:])
        return emit_map(
            b, "add", [emit_map(b, "mul", [operand(b, x), scale]), shift], node.output.dtype, node.output.quant
        )

    return unless(not_real(*node.inputs, node.output), lower)
