"""The integers that stand in for scales and biases on a chip with no floats."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk import ops
from delegate_sdk.errors import GraphError
from delegate_sdk.hooks.answers import ROUNDINGS, Rounding
from delegate_sdk.ir import Array, Node, Value
from delegate_sdk.ir.op import to_real
from delegate_sdk.ir.types import FLOAT64, INT32, INT64, require
from delegate_sdk.toolkit.pooling import pooling_of

_LEAST_SHIFT, _MOST_SHIFT = 2, 62  # TOSA's
BIAS_BITS = {1: 32, 2: 48}  # and those of a layer's sums, by the bytes of an activation


class FixedScale(NamedTuple):
    """The factor `multiplier / 2**shift`. Both are int32 arrays: with no axes, or with an entry for each channel."""

    multiplier: Array
    shift: Array
    bits: int  # of the multiplier, with its sign: 32, or 16 for sums that are wider than 32 bits

    @classmethod
    def of(cls, factor: Any, bits: int = 32) -> FixedScale:
        """The nearest to a factor, or to each in an array. Raises GraphError if one is negative or too large."""
        factor = np.asarray(factor, FLOAT64)
        require(bits in (16, 32), f"a multiplier has 16 or 32 bits, not {bits}")
        require((np.isfinite(factor) & (factor >= 0)).all(), "a factor is negative or not finite")
        fraction, exponent = np.frexp(factor)
        multiplier = np.floor(fraction * 2**31 + 0.5).astype(INT64)
        carry = multiplier >> 31
        multiplier, shift = multiplier >> carry, 31 - exponent - carry
        if bits == 16:
            multiplier, shift = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), shift - 16
        if (shift < _LEAST_SHIFT).any():
            raise GraphError(f"the factor {factor.max():.3g} is too large for a multiplier of {bits} bits")
        excess = np.maximum(shift - _MOST_SHIFT, 0)
        return cls(np.asarray(multiplier >> np.minimum(excess, 32), INT32), np.asarray(shift - excess, INT32), bits)

    @classmethod
    def between(cls, source: Value, result: Value) -> FixedScale:
        """For a rescale, and for any op that moves codes to a type with another scale."""
        return cls.of(scale_of(source) / scale_of(result))

    def apply(self, x: Array, rounding: Rounding) -> Array:
        """Integers times the factor, as int64. "tosa" rounds once, with ties upward.

        "tflite" rounds a 32-bit product twice, the second time with ties away from zero, as TOSA's DOUBLE_ROUND does.
        """
        require(rounding in ROUNDINGS, f"the rounding is {' or '.join(map(repr, ROUNDINGS))}, not {rounding!r}")
        x, shift = np.asarray(x, INT64), self.shift.astype(INT64)
        half = 1 << (shift - 1)
        if rounding == "tflite" and self.bits == 32:
            half = half + np.where(x < 0, -(2**30), 2**30) * (shift > 31)
        return np.asarray((x * self.multiplier + half) >> shift)


class AddScales(NamedTuple):
    """For add and sub: each operand, less its zero point, is shifted left and scaled; so is the sum, by `result`."""

    left_shift: int
    operands: tuple[FixedScale, FixedScale]
    result: FixedScale


def scale_of(value: Value) -> float:
    if value.quant is None or not value.quant.per_tensor:
        raise GraphError(f"{value.name} is {value.type}; it needs one scale")
    return float(value.quant.scale)


def add_scales(node: Node) -> AddScales:
    """Both operands come to a scale that is far finer than either's, so that only the sum is rounded noticeably."""
    a, b = map(scale_of, node.inputs)
    left_shift, common = 20 if all(x.dtype.itemsize == 1 for x in node.inputs) else 15, 2 * max(a, b)
    operands = FixedScale.of(a / common), FixedScale.of(b / common)
    return AddScales(left_shift, operands, FixedScale.of(common / (2**left_shift * scale_of(node.output))))


def result_scale(node: Node) -> FixedScale:
    """From the sum or product of codes, less their zero points, to the result's codes, less theirs.

    For linear and the convolutions, which get one for each channel; and for matmul, mul, sum, mean and average pools.
    """
    op: Any = node.op
    x = node.inputs[0]
    factor: Any
    if isinstance(op, ops.Weighted):
        factor = _sum_scales(node)
    elif op.name in ("matmul", "mul"):
        factor = scale_of(x) * scale_of(node.inputs[1])
    elif op.name in ("sum", "mean"):
        count: Any = math.prod(x.shape[axis] for axis in op.axes if op.name == "mean")
        require(isinstance(count, int) and count, f"{node.name} averages a number of values that varies, or none")
        factor = scale_of(x) / count
    elif (pooling := pooling_of(node)) and pooling.kind == "average":
        factor = scale_of(x) / pooling.divisor
    else:
        raise GraphError(f"{node.name}, a {op.name}, is no sum or product with one factor")
    return FixedScale.of(factor / scale_of(node.output), 16 if x.dtype.itemsize > 1 and op.name != "mul" else 32)


def _sum_scales(node: Node) -> Array:
    op = node.op
    if not isinstance(op, ops.Weighted) or not op.is_integer(node):
        raise GraphError(f"{node.name} needs one scale for its input, and one for each output channel of its weight")
    scales = scale_of(node.inputs[0]) * op.channel_scales(node).astype(FLOAT64)
    return np.broadcast_to(scales, node.inputs[2].type.static_shape)


def integer_bias(node: Node) -> Array:
    """The bias of a linear layer or a convolution, in the scale of its sums: the input's times the weight's.

    It is int32, or for 16-bit activations 48 bits in int64. Raises GraphError if it does not fit.
    """
    scales, (x, _, bias) = _sum_scales(node), node.inputs
    found, bits = np.rint(to_real(bias.data, bias.type) / scales), BIAS_BITS[min(x.dtype.itemsize, 2)]
    require((np.abs(found) < 2 ** (bits - 1)).all(), f"the bias of {node.name} needs more than {bits} bits")
    return np.asarray(found, INT32 if bits == 32 else INT64)
