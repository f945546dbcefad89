"""PT2E's and torchao's quantization ops.

Imported integers stay plain, as they are to PyTorch; `reinterpret` nodes join them to quantized types,
and vanish when q/dq is folded.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts, widened
from delegate_sdk.frontend.tensors import Refusal, to_dtype
from delegate_sdk.ir import Dim, DType, Op, Quantization, Value, dims
from delegate_sdk.ir.types import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, is_float, is_half
from delegate_sdk.passes.control import known

Blocks = Sequence[Dim]  # the parameters' shape: for each axis, how many blocks it has


def _overloads(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed::{name}{overload}" for overload in ("", *overloads)]


def _static(scale: Operand, zero_point: Operand | None, blocks: Blocks, qmin: int, qmax: int) -> Quantization | None:
    parameters = []
    for given in (scale, zero_point or 0):
        data = known(given) if isinstance(given, Value) else np.asarray(given)
        if data is None:
            return None
        parameters.append(data.reshape(blocks if data.size > 1 else ()))  # type: ignore[arg-type]
    return Quantization(parameters[0], parameters[1], qmin, qmax)


def _is_integral(zero_point: Operand | None) -> bool:
    if not isinstance(zero_point, Value) or not is_float(zero_point.dtype):
        return True
    data = known(filled.inputs[0] if (filled := zero_point.made_by("expand")) else zero_point)
    return data is not None and bool((data == np.rint(data)).all())


def _blockwise(
    b: Builder, compute: Callable[..., Value], x: Value, scale: Operand, zero_point: Operand | None, blocks: Blocks
) -> Value:
    """compute(x, scale, zero_point), with each axis of several blocks split so that the parameters broadcast."""
    shape: list[Dim] = []
    spread: list[Dim] = []
    for size, count in zip(x.shape, blocks, strict=True):
        split = count not in (1, size)
        shape += [count, size // count] if split else [size]
        spread += [count, 1] if split else [count]
    given = ((scale, FLOAT32), (zero_point or 0, INT32))
    parameters = [p if isinstance(p, Value) else b.cast(p, dtype) for p, dtype in given]
    parameters = [b.reshape(p, [1] * len(spread) if p.type.size == 1 else spread) for p in parameters]
    return b.reshape(compute(b.reshape(x, shape), *parameters), x.shape)


def _dynamic(b: Builder, op: Op) -> Callable[..., Value]:
    return lambda x, scale, zero_point: b.add(op, x, b.cast(scale, FLOAT32), b.cast(zero_point, INT32))


def _promoted(dtype: DType, other: DType) -> DType:
    """The dtype of PyTorch's arithmetic on a float tensor and another."""
    if dtype == other or not is_float(other):
        return dtype
    return FLOAT64 if FLOAT64 in (dtype, other) else FLOAT32


def _scaled(b: Builder, x: Value, scale: Value) -> Value:
    """x * (1 / scale), each step rounded to the dtype that it has in PyTorch."""
    inverse = b.apply("reciprocal", scale, dtype=scale.dtype if is_float(scale.dtype) else FLOAT32)
    return b.apply("mul", x, inverse, dtype=_promoted(inverse.dtype, x.dtype))


def _in_floats(b: Builder, qmin: int, qmax: int, shift_first: bool) -> Callable[..., Value]:
    """Quantizing as plain arithmetic, for what the quantize ops do not mean."""

    def compute(x: Value, scale: Value, zero_point: Value) -> Value:
        scaled = _scaled(b, x if shift_first else b.cast(x, widened(x.dtype)), scale)
        dtype = _promoted(scaled.dtype, zero_point.dtype)
        if shift_first:
            codes = b.apply("round", b.apply("add", scaled, zero_point, dtype=dtype))
        else:
            codes = b.apply("add", b.apply("round", scaled), zero_point, dtype=dtype)
        return b.apply("minimum", b.apply("maximum", codes, qmin, dtype=widened(dtype)), qmax)

    return compute


def quantize(
    b: Builder,
    x: Value,
    scale: Operand,
    zero_point: Operand | None,
    blocks: Blocks,
    qmin: int,
    qmax: int,
    dtype: DType | None = None,
) -> Value:
    dtype = dtype or b.result.dtype
    if not _is_integral(zero_point):
        return _blockwise(b, _in_floats(b, qmin, qmax, shift_first=False), x, scale, zero_point, blocks)
    if isinstance(scale, Value) and is_half(scale.dtype):  # PyTorch rounds 1 / scale to 16 bits, and our ops do not
        x = _blockwise(b, lambda part, s, _: _scaled(b, part, s), b.cast(x, FLOAT32), scale, None, blocks)
        scale = b.graph.constant(np.ones((), FLOAT32))
    quant = _static(scale, zero_point, blocks, qmin, qmax)
    if quant is None:
        return _blockwise(b, _dynamic(b, ops.QuantizeDynamic(dtype, qmin, qmax)), x, scale, zero_point, blocks)
    codes = b.graph.add(ops.Quantize(), x, like=x.type.with_dtype(dtype, quant))
    return b.add(ops.Reinterpret(quantized=False), codes)


def dequantize(
    b: Builder, x: Value, scale: Operand, zero_point: Operand | None, blocks: Blocks, qmin: int, qmax: int
) -> Value:
    if is_float(x.dtype) or not _is_integral(zero_point):

        def compute(codes: Value, s: Value, z: Value) -> Value:
            return b.apply("mul", b.apply("sub", codes, z, dtype=b.wide), s)

        return _blockwise(b, compute, x, scale, zero_point, blocks)
    quant = _static(scale, zero_point, blocks, *_true_range(x, qmin, qmax))
    if quant is None:
        return _blockwise(b, _dynamic(b, ops.DequantizeDynamic(b.result.dtype)), x, scale, zero_point, blocks)
    if x.is_constant:
        return b.add(ops.Dequantize(b.result.dtype), Value(x.name, x.type.with_dtype(x.dtype, quant), x.storage))
    plain = x.made_by("reinterpret")
    if plain and plain.inputs[0].quant and plain.inputs[0].quant.same_values(quant):
        return b.add(ops.Dequantize(b.result.dtype), plain.inputs[0])
    codes = b.graph.add(ops.Reinterpret(quantized=True), x, like=x.type.with_dtype(x.dtype, quant))
    return b.add(ops.Dequantize(b.result.dtype), codes)


def _true_range(x: Value, qmin: int, qmax: int) -> tuple[int, int]:
    """A range that holds x's codes. PyTorch never checks the one that a dequantize states, but our types promise it."""
    limits = _range(x.dtype, None, None)
    data = None if (qmin, qmax) == limits else known(x)
    if data is None or qmin < limits[0] or qmax > limits[1]:
        return limits
    return (qmin, qmax) if qmin <= data.min(initial=qmin) and data.max(initial=qmax) <= qmax else limits


def _fake_quantize(
    b: Builder, x: Value, scale: Operand, zero_point: Operand, blocks: Blocks, qmin: int, qmax: int
) -> Value:
    if isinstance(zero_point, Value) and is_float(zero_point.dtype):
        raise Refusal("fake quantization has float zero points; convert the model first, or use integer ones")
    dtype = next(d for d in (INT8, UINT8, INT32, INT64) if np.iinfo(d).min <= qmin and qmax <= np.iinfo(d).max)
    scale = b.cast(scale, FLOAT32)
    codes = quantize(b, x, scale, zero_point, blocks, qmin, qmax, dtype)
    return dequantize(b, codes, scale, zero_point, blocks, qmin, qmax)


def _channels(x: Value, axis: int) -> Blocks:
    return [size if index == axis_of(x, axis) else 1 for index, size in enumerate(x.shape)]


def _blocks(x: Value, block: Sequence[Dim]) -> Blocks:
    return [1 if length == size else size // length for size, length in zip(x.shape, block, strict=True)]


def _range(dtype: DType, qmin: int | None, qmax: int | None) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min if qmin is None else qmin), int(limits.max if qmax is None else qmax)


def _affine_range(dtype: Any, qmin: int | None, qmax: int | None) -> tuple[int, int]:
    """torchao also names ranges by dtypes of fewer than 8 bits, such as torch.uint4."""
    small = re.fullmatch(r"torch\.(u?)int([1-7])", str(dtype))
    if small is None:
        return _range(to_dtype(dtype), qmin, qmax)
    count = 1 << int(small[2])
    low = 0 if small[1] else -count // 2
    return int(low if qmin is None else qmin), int(low + count - 1 if qmax is None else qmax)


def _tokens(x: Value) -> Blocks:
    return [*x.shape[:-1], 1]


def _groups(x: Value, size: int) -> Blocks:
    return [x.shape[0], dims.maximum(x.shape[1] // size, 1)]


for _name, _convert in (("quantize", quantize), ("dequantize", dequantize)):

    @converts(*_overloads(f"{_name}_per_tensor", ".tensor", ".tensor2"))
    def _per_tensor(
        b: Builder, x: Value, s: Any, z: Any, qmin: Any, qmax: Any, _: Any, *, convert: Any = _convert, **__: Any
    ) -> Any:
        bounds = [known(bound) if isinstance(bound, Value) else bound for bound in (qmin, qmax)]
        if any(bound is None for bound in bounds):
            raise Refusal("the quantized range is computed at run time; make it a constant")
        s = b.cast(s, widened(s.dtype)) if isinstance(s, Value) else s  # PyTorch makes it a Python number
        return convert(b, x, s, z, [1] * x.type.rank, *(np.asarray(bound).item() for bound in bounds))

    @converts(*_overloads(f"{_name}_per_channel"))
    def _per_channel(
        b: Builder,
        x: Value,
        s: Any,
        z: Any,
        axis: int,
        qmin: int,
        qmax: int,
        _: Any,
        *,
        convert: Any = _convert,
        **__: Any,
    ) -> Any:
        return convert(b, x, s, z, _channels(x, axis), qmin, qmax)

    @converts(f"torchao::{_name}_affine")
    def _affine(
        b: Builder,
        x: Value,
        block: Any,
        s: Any,
        z: Any,
        dtype: Any,
        qmin: Any,
        qmax: Any,
        *_: Any,
        convert: Any = _convert,
        **__: Any,
    ) -> Any:
        if convert is quantize and x.dtype != FLOAT32:  # then torchao rounds each step to 16 bits
            return NotImplemented
        return convert(b, x, s, z, _blocks(x, block), *_affine_range(dtype, qmin, qmax))


# These two add the zero point before they round, which decides ties differently.
@converts(*_overloads("quantize_per_token"))
def _quantize_per_token(b: Builder, x: Value, s: Value, z: Value, qmin: int, qmax: int, _: Any) -> Value:
    return _blockwise(b, _in_floats(b, qmin, qmax, shift_first=True), x, s, z, _tokens(x))


@converts(*_overloads("quantize_per_channel_group"))
def _quantize_groups(b: Builder, x: Value, s: Value, z: Value, qmin: int, qmax: int, _: Any, size: int) -> Value:
    return _blockwise(b, _in_floats(b, qmin, qmax, shift_first=True), x, s, z, _groups(x, size))


@converts(*_overloads("dequantize_per_token"))
def _dequantize_per_token(b: Builder, x: Value, s: Value, z: Value, qmin: int, qmax: int, *_: Any) -> Value:
    return dequantize(b, x, s, z, _tokens(x), qmin, qmax)


@converts(*_overloads("dequantize_per_channel_group"))
def _dequantize_groups(
    b: Builder, x: Value, s: Value, z: Value | None, qmin: int, qmax: int, _: Any, size: int, __: Any
) -> Value:
    return dequantize(b, x, s, z, _groups(x, size), qmin, qmax)


@converts("fake_quantize_per_tensor_affine", "fake_quantize_per_tensor_affine.tensor_qparams")
def _fake_per_tensor(b: Builder, x: Value, s: Any, z: Any, qmin: int, qmax: int) -> Value:
    return _fake_quantize(b, x, s, z, [1] * x.type.rank, qmin, qmax)


@converts("fake_quantize_per_channel_affine", *_overloads("fake_quant_per_channel"))
def _fake_per_channel(b: Builder, x: Value, s: Value, z: Value, axis: int, qmin: int, qmax: int) -> Value:
    return _fake_quantize(b, x, s, z, _channels(x, axis), qmin, qmax)


@converts("quantized_decomposed::convert_element_type.no_fuse")
def _convert_element_type(b: Builder, x: Value, _: Any) -> Value:
    return b.cast(x, b.result.dtype)


def _choose(b: Builder, x: Value, op: ops.ChooseQParams) -> list[Value]:
    outputs = _choose_in_16_bits(b, x, op) if is_half(x.dtype) else b.graph.add_node(op, [x]).outputs
    return [b.reshape(value, result.shape) for value, result in zip(outputs, b.results, strict=True)]


def _extremes(b: Builder, x: Value, axes: tuple[int, ...]) -> list[Value]:
    """The ends of the least range that holds x and zero."""
    return [b.apply(f"{end}imum", ops.reduce(b.graph, end, x, axes), 0) for end in ("min", "max")]


def _choose_in_16_bits(b: Builder, x: Value, op: ops.ChooseQParams) -> list[Value]:
    """`op`, but with the range and the scale rounded to x's dtype, as PyTorch has them."""
    low, high = _extremes(b, x, op.axes)
    span = b.apply("maximum", b.apply("neg", low), high) if op.symmetric else b.apply("sub", high, low)
    scale = b.cast(b.apply("div", span, (op.qmax - op.qmin) / (1 + op.symmetric), dtype=FLOAT32), x.dtype)
    scale = b.apply("maximum", scale, op.eps, dtype=FLOAT32)
    zero_point = b.apply("sub", op.qmin, b.apply("round", b.apply("div", low, scale, dtype=FLOAT32)))
    return [scale, b.apply("minimum", b.apply("maximum", zero_point, op.qmin), op.qmax)]


@converts("quantized_decomposed::choose_qparams.tensor")
def _choose_qparams(b: Builder, x: Value, qmin: int, qmax: int, eps: float, _: Any) -> list[Value]:
    return _choose(b, x, ops.ChooseQParams(tuple(range(x.type.rank)), qmin, qmax, float(eps)))


@converts("quantized_decomposed::choose_qparams_symmetric.tensor")
def _choose_qparams_symmetric(b: Builder, x: Value, qmin: int, qmax: int, eps: float, dtype: Any) -> list[Value]:
    scale, _ = _choose(b, x, ops.ChooseQParams(tuple(range(x.type.rank)), qmin, qmax, float(eps), True))
    return [scale, b.full(scale.shape, 128 if to_dtype(dtype) == UINT8 else 0, INT64)]


@converts(*_overloads("choose_qparams_per_token"))
def _choose_per_token(b: Builder, x: Value, _: Any) -> list[Value]:
    largest = ops.reduce(b.graph, "max", b.apply("abs", x, dtype=b.result.dtype), (x.type.rank - 1,))
    scale = b.apply("div", b.apply("maximum", largest, 1e-5), 127)
    return [scale, b.full(scale.shape, 0, scale.dtype)]


@converts(*_overloads("choose_qparams_per_token_asymmetric"), *_overloads("_choose_qparams_per_token_asymmetric_impl"))
def _choose_per_token_asymmetric(b: Builder, x: Value, _: Any) -> list[Value]:
    low, high = _extremes(b, x, (x.type.rank - 1,))
    scale = b.apply("maximum", b.apply("div", b.apply("sub", high, low), 255), 2.0**-23)
    low, high = b.apply("div", low, scale), b.apply("div", high, scale)
    from_low = b.apply("gt", b.apply("add", b.apply("add", low, -128), b.apply("add", high, 127)), 0)
    zero_point = b.add(ops.Where(), from_low, b.apply("sub", -128, low), b.apply("sub", 127, high))
    return [scale, b.apply("round", b.apply("minimum", b.apply("maximum", zero_point, -128), 127))]


@converts("torchao::choose_qparams_affine")
def _choose_qparams_affine(
    b: Builder, x: Value, mapping: str, block: Sequence[Dim], dtype: Any, qmin: Any, qmax: Any, eps: Any, *_: Any
) -> Any:
    grouped = any(length not in (1, size) for size, length in zip(x.shape, block, strict=True))
    axes = tuple(axis for axis, length in enumerate(block) if length != 1)
    if mapping not in ("ASYMMETRIC", "SYMMETRIC") or x.dtype != FLOAT32 or grouped or not axes:
        return NotImplemented
    least = 2.0**-126 if eps is None else float(eps)
    return _choose(b, x, ops.ChooseQParams(axes, *_affine_range(dtype, qmin, qmax), least, mapping == "SYMMETRIC"))
