"""Elementwise ops, casts, and the steps between floats and codes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Dim, DType, Node, Quantization, Shape, TensorType, Value
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes, is_half, on_codes
from delegate_xnnpack_like.lowerings.rotary import rotation
from delegate_xnnpack_like.lowerings.rules import INT64, LOOKUP, Lowering, is_float, lowers, not_real, unless

Operand = Tensor | tuple[Tensor, Quantization | None]
COMPARISONS = "eq ne lt le gt ge"
FLOAT_OPS = f"""sigmoid silu hardsigmoid hardswish gelu gelu_tanh tanh erf exp expm1 log log1p sqrt rsqrt
    reciprocal sin cos floor ceil round trunc abs neg relu clamp leaky_relu elu add sub mul div maximum minimum pow
    where {COMPARISONS}""".split()
INTEGER_OPS = f"add sub mul maximum minimum where and or xor not neg abs {COMPARISONS}".split()


def joint_shape(shapes: Sequence[Shape]) -> list[Dim]:
    """The library checks, at each set of sizes, that they do broadcast to this."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return [next((size for size in column if size != 1), 1) for column in columns]


def emit_map(
    b: Builder,
    op: str,
    operands: Sequence[Operand],
    dtype: DType = FLOAT32,
    quant: Quantization | None = None,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    **options: Any,
) -> Tensor:
    """`op` over broadcast operands. If the result is quantized, `low` and `high` are codes."""
    tensors, scalings = zip(*((each, None) if isinstance(each, Tensor) else each for each in operands), strict=True)
    if any(scalings):
        options["scales"] = [float(scaling.scale) if scaling else 1.0 for scaling in scalings]
        options["zero_points"] = [int(scaling.zero_point) if scaling else 0 for scaling in scalings]
    if quant:
        options |= {"inverse": float(quant.inverse_scale), "zero_point": int(quant.zero_point)}
        low, high = (min(max(bound, quant.qmin), quant.qmax) - options["zero_point"] for bound in (low, high))
    shape = joint_shape([tensor.shape for tensor in tensors])
    return b.add("Map", tensors, dtype, shape, op=op, low=low, high=high, **options)


def operand(b: Builder, value: Value) -> Operand:
    return b.tensor(value), value.quant


def floats(b: Builder, value: Value, order: Sequence[int] | None = None) -> Tensor:
    """A value that passes `not_real`, as float32. If that is work, it lays the axes out in `order`."""
    return (
        emit_map(b, "copy", [operand(b, value)], order=order)
        if value.quant or is_half(value.dtype)
        else b.tensor(value)
    )


def stored(b: Builder, x: Tensor, type_: TensorType) -> Tensor:
    """Float32 results, rounded or quantized as their type is."""
    return emit_map(b, "copy", [x], type_.dtype, type_.quant) if type_.quant or is_half(type_.dtype) else x


def parameters_of(op: Any) -> tuple[str, Sequence[float]]:
    if op.name == "relu":
        return "clamp", (0.0, math.inf)
    return op.name, [float(value) for value in op.attributes.values()]


@lowers(*FLOAT_OPS, *INTEGER_OPS)
def lower_arithmetic(node: Node) -> Lowering | Decline:
    data = node.inputs[node.op.name == "where" :]
    name, parameters = parameters_of(node.op)
    integers = not is_float(data[0].type.real.dtype)
    if node.op.name not in (INTEGER_OPS if integers else FLOAT_OPS):
        return Decline(f"no kernel for {node.op.name} on {data[0].dtype}")
    if any(map(math.isnan, parameters)):
        return Decline("an attribute is NaN")
    real = [value for value in (*data, node.output) if is_float(value.type.real.dtype)]
    if (problem := not_real(*real)) is not None:
        return problem

    def lower(b: Builder, chain: Chain) -> Tensor:
        if len(chain.nodes) == 1 and (found := rotation(node)):
            return b.add("Rotate", [*map(b.tensor, found)], FLOAT32, node.output.shape)
        operands, result = [operand(b, value) for value in node.inputs], node.output
        options: dict[str, Any] = {"integers": integers, "parameters": parameters or None}
        return emit_map(b, name, operands, result.dtype, result.quant, low=chain.low, high=chain.high, **options)

    return lower


@lowers(LOOKUP)
def lower_lookup(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        entries = np.arange(256, dtype=np.uint8).view(node.inputs[0].dtype)
        for member in chain.nodes:
            entries = on_codes(member, entries)
        x = b.tensor(node.inputs[0])
        return b.add("Lookup", [x], chain.result.dtype, x.shape, entries=entries.tobytes())

    return lower


@lowers("convert")
def lower_convert(node: Node) -> Lowering | Decline:
    x, result = node.inputs[0], node.output
    integers = not is_float(x.type.real.dtype) and not is_float(result.type.real.dtype)

    def lower(b: Builder, chain: Chain) -> Tensor:
        if integers or result.quant or result.dtype.itemsize > 1 or result.dtype.kind == "b":
            return emit_map(b, "copy", [operand(b, x)], result.dtype, result.quant, integers=integers)
        wide = emit_map(b, "copy", [operand(b, x)], INT64)  # so that bytes wrap
        return emit_map(b, "copy", [wide], result.dtype, integers=True)

    return unless(not_real(*(value for value in (x, result) if value.quant)), lower)


def quantize_with(
    b: Builder, x: Tensor, inverse: Tensor, zero_point: Tensor, dtype: DType, qmin: int, qmax: int
) -> Tensor:
    rounded = emit_map(b, "round", [emit_map(b, "mul", [x, inverse])])
    return emit_map(b, "add", [rounded, zero_point], dtype, Quantization(1.0, 0, qmin, qmax))


def dequantize_with(b: Builder, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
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

    def lower(b: Builder, chain: Chain) -> Tensor:
        source = operand(b, x)
        if x.quant and not is_bytes(x):
            source = dequantize_with(b, b.tensor(x), b.constant(x.quant.scale), b.constant(x.quant.zero_point, FLOAT32))
        if (quant := result.quant) and not is_bytes(result):
            real = emit_map(b, "copy", [source])
            parameters = b.constant(quant.inverse_scale), b.constant(quant.zero_point, FLOAT32)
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

    def lower(b: Builder, chain: Chain) -> Tensor:
        x, scale, zero_point = node.inputs
        inverse = emit_map(b, "reciprocal", [floats(b, scale)])
        return quantize_with(b, floats(b, x), inverse, b.tensor(zero_point), op.dtype, op.qmin, op.qmax)

    return unless(not_real(*node.inputs[:2]), lower)


@lowers("dequantize_dynamic")
def lower_dequantize_dynamic(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        codes, scale, zero_point = node.inputs
        return stored(b, dequantize_with(b, b.tensor(codes), floats(b, scale), b.tensor(zero_point)), node.output.type)

    return unless(not_real(node.inputs[1], node.output), lower)


@lowers("batch_norm")
def lower_batch_norm(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        x = node.inputs[0]
        shape = (x.shape[1], *[1] * (x.type.rank - 2))
        scale, shift = (b.view("Reshape", floats(b, value), shape) for value in node.inputs[1:])
        return emit_map(
            b, "add", [emit_map(b, "mul", [operand(b, x), scale]), shift], node.output.dtype, node.output.quant
        )

    return unless(not_real(*node.inputs, node.output), lower)
