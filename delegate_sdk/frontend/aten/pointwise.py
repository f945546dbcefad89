"""Elementwise overloads, with PyTorch's type promotion made explicit."""

import math
from typing import Any

import torch

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, Operand, converts
from delegate_sdk.frontend.tensors import to_dtype
from delegate_sdk.ir import DType, Value
from delegate_sdk.ir.types import BOOL, is_float

_UNARY = """sigmoid silu hardsigmoid hardswish tanh erf erfc exp log sqrt rsqrt reciprocal sin cos relu abs neg
    tan sinh cosh exp2 expm1 log2 log10 log1p asin acos atan asinh acosh atanh"""
_ROUNDINGS = "floor ceil round trunc"
# core op: overloads whose operands are cast to the result's dtype
_IN_RESULT_DTYPE = {
    **{name: f"{name} prims::{name}" for name in _UNARY.split()},
    "not": "bitwise_not",
    "atan2": "atan2",
    "hypot": "hypot",
    "copysign": "copysign.Tensor copysign.Scalar",
    "gcd": "gcd prims::gcd",
    **{
        f"shift_{side}": " ".join(
            [f"bitwise_{side}_shift.{overload}" for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
            + [f"__{side[0]}shift__.{overload}" for overload in ("Tensor", "Scalar")]
        )
        for side in ("left", "right")
    },
    "mul": "mul.Tensor mul.Scalar prims::mul",
    "div": "div.Tensor div.Scalar",
    "maximum": "maximum prims::maximum",
    "minimum": "minimum prims::minimum",
    "floor_divide": "floor_divide floor_divide.Scalar",
    "remainder": "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
    "fmod": "fmod.Tensor fmod.Scalar",
    **{
        name: f"bitwise_{name}.Tensor bitwise_{name}.Scalar __{name}__.Tensor __{name}__.Scalar"
        for name in ("and", "or", "xor")
    },
}
_COMPARISONS = "eq ne lt le gt ge"
_STAND_INS = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


def arithmetic(b: Builder, name: str, *operands: Operand) -> Value:
    """PyTorch keeps a number in float32 beside 16-bit tensors, and rounds only the result."""
    tensors_only = all(isinstance(x, Value) and x.dtype == b.result.dtype for x in operands)
    return b.apply(name, *operands, dtype=b.result.dtype if tensors_only else b.wide)


def _in_result_dtype(name: str) -> Converter:
    return lambda b, *operands: arithmetic(b, name, *operands)


def _rounding(name: str) -> Converter:
    return lambda b, x: b.apply(name, x) if is_float(x.dtype) else x


def _logical(name: str) -> Converter:
    return lambda b, *operands: b.apply(name, *operands, dtype=BOOL)


def promoted(b: Builder) -> DType:
    """The dtype in which PyTorch compares the first two arguments."""
    first, second = (_STAND_INS.get(type(x), x) for x in b.examples[:2])
    return to_dtype(torch.result_type(first, second))


def _comparison(name: str) -> Converter:
    return lambda b, x, y: b.apply(name, x, y, dtype=promoted(b))


for _name, _overloads in _IN_RESULT_DTYPE.items():
    converts(*_overloads.split())(_in_result_dtype(_name))
for _name in _ROUNDINGS.split():
    converts(_name)(_rounding(_name))
for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(_logical(_name))
for _name in _COMPARISONS.split():
    converts(f"{_name}.Tensor", f"{_name}.Scalar", f"prims::{_name}")(_comparison(_name))


def _with_alpha(name: str, swap: bool = False) -> Converter:
    def convert(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
        x, y = (y, x) if swap else (x, y)
        return arithmetic(b, name, x, y if alpha == 1 else b.apply("mul", y, alpha, dtype=b.wide))

    return convert


converts("add.Tensor", "add.Scalar", "prims::add")(_with_alpha("add"))
converts("sub.Tensor", "sub.Scalar", "prims::sub")(_with_alpha("sub"))
converts("rsub.Tensor", "rsub.Scalar")(_with_alpha("sub", swap=True))


@converts("div.Tensor_mode", "div.Scalar_mode")
def _div(b: Builder, x: Value, y: Operand, rounding_mode: str | None) -> Value:
    return arithmetic(b, f"{rounding_mode}_divide" if rounding_mode else "div", x, y)


@converts("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _pow(b: Builder, x: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, int | float) and exponent in (2, 3, 0.5, -0.5, -1) and is_float(b.result.dtype):
        x = b.cast(x, b.wide)  # PyTorch has the same special cases
        if exponent < 1:
            return b.apply({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
        square = b.apply("mul", x, x)
        return square if exponent == 2 else b.apply("mul", square, x)
    return arithmetic(b, "pow", x, exponent)


@converts("clamp", "clamp.Tensor", "hardtanh")
def _clamp(b: Builder, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = b.cast(x, b.result.dtype)
    if is_float(x.dtype) and all(isinstance(bound, int | float | None) for bound in (low, high)):
        bounds: Any = (-math.inf if low is None else low, math.inf if high is None else high)
        return b.add(ops.Clamp(*map(float, bounds)), x)
    x = x if low is None else b.apply("maximum", x, low)
    return x if high is None else b.apply("minimum", x, high)


converts("clamp_min", "clamp_min.Tensor")(lambda b, x, low: _clamp(b, x, low, None))
converts("clamp_max", "clamp_max.Tensor")(lambda b, x, high: _clamp(b, x, None, high))
converts("relu6")(lambda b, x: _clamp(b, x, 0, 6))
converts("gelu")(lambda b, x, approximate: b.apply("gelu_tanh" if approximate == "tanh" else "gelu", x))
converts("leaky_relu")(lambda b, x, slope: b.add(ops.LeakyRelu(float(slope)), x))
converts("elu")(lambda b, x, *factors: b.add(ops.Elu(*map(float, factors)), x))


@converts("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "prims::where")
def _where(b: Builder, condition: Value, x: Operand, y: Operand) -> Value:
    return b.add(ops.Where(), b.cast(condition, BOOL), b.cast(x, b.result.dtype), b.cast(y, b.result.dtype))


converts("masked_fill.Scalar", "masked_fill.Tensor")(lambda b, x, mask, fill: _where(b, mask, fill, x))

converts("isnan")(lambda b, x: b.apply("ne", x, x))
converts("prims::div")(lambda b, x, y: arithmetic(b, "div" if is_float(b.result.dtype) else "trunc_divide", x, y))


@converts("isinf")
def _isinf(b: Builder, x: Value) -> Value:
    return b.apply("eq", b.apply("abs", x), math.inf) if is_float(x.dtype) else b.full(x.shape, False, BOOL)


@converts("sign", "sgn")
def _sign(b: Builder, x: Value) -> Value:
    if x.dtype == BOOL:
        return x
    return b.apply("sub", b.apply("gt", x, 0), b.apply("lt", x, 0), dtype=x.dtype)


@converts("signbit")
def _signbit(b: Builder, x: Value) -> Value:
    return b.apply("lt", b.apply("copysign", 1, x) if is_float(x.dtype) else x, 0)


@converts("angle")
def _angle(b: Builder, x: Value) -> Value:
    x = b.cast(x, b.result.dtype)
    return _where(b, b.apply("ne", x, x), x, _where(b, b.apply("lt", x, 0), math.pi, 0))


@converts("round.decimals")
def _round_decimals(b: Builder, x: Value, decimals: int) -> Value:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    factor = 10.0 ** abs(decimals)
    return b.apply(back, b.apply("round", b.apply(there, x, factor, dtype=b.wide)), factor)


def _ignoring_nan(name: str) -> Converter:
    def convert(b: Builder, x: Value, y: Value) -> Value:
        x, y = b.cast(x, b.result.dtype), b.cast(y, b.result.dtype)
        return _where(b, b.apply("ne", x, x), y, _where(b, b.apply("ne", y, y), x, b.apply(name, x, y)))

    return convert


converts("fmax")(_ignoring_nan("maximum"))
converts("fmin")(_ignoring_nan("minimum"))
