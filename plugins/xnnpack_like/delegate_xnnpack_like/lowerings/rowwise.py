"""Rows that carry their own scale and bias. The steps are the reference's, so the bytes are the same."""

import math

import numpy as np

from delegate_sdk.ops import rowwise
from delegate_xnnpack_like.fusion import FLOAT32
from delegate_xnnpack_like.lowerings.terms import Term, composes, concat, where

_UINT8, _INT32, _FLOAT16 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float16)
_LARGEST = float(np.finfo(FLOAT32).max)


def _rows(x: Term) -> Term:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@composes("quantize_rowwise")
def quantize_rowwise(op: rowwise.QuantizeRowwise, x: Term) -> Term:
    layout, top, x = op.layout, 2**op.bits - 1, _rows(x)
    low, high = (
        x.reduce("minimum", [1]).apply("minimum", _LARGEST),
        x.reduce("maximum", [1]).apply("maximum", -_LARGEST),
    )
    low = where(x.bitcast(_INT32).reduce("minimum", [1]) < 0, abs(low).apply("neg"), low)  # -0 is the smaller zero
    if layout.trailer == "float32":
        bias, spread = low, high - low + 0
        scale, inverse = spread / top, top / (spread + 1e-8)
    else:
        bias = low.astype(_FLOAT16).widened()
        scale = ((high - bias) / top).astype(_FLOAT16).widened()
        scale = where(scale.apply("eq", 0), 1, scale)
        inverse = 1 / scale
    finite = abs(x).reduce("maximum", [1]) < math.inf
    scaled = ((x - bias) * where(finite, inverse, 0)).apply("round")
    codes, count = where(scaled > 0, scaled.apply("minimum", top), 0), x.shape[1] // layout.per_byte
    packed = codes.slice(1, 0, count, layout.per_byte)
    for place in range(1, layout.per_byte):
        packed += codes.slice(1, place, count, layout.per_byte) * 2 ** (place * op.bits)
    trailer = where(finite, concat(1, scale, bias), math.nan).astype(np.dtype(layout.trailer))
    return concat(1, packed.astype(_UINT8), trailer.bitcast(_UINT8))


@composes("dequantize_rowwise")
def dequantize_rowwise(op: rowwise.DequantizeRowwise, packed: Term) -> Term:
    layout, packed = op.layout, _rows(packed)
    rows, count = packed.shape[0], packed.shape[1] - layout.trailer_bytes
    trailer = packed.slice(1, count, layout.trailer_bytes).bitcast(np.dtype(layout.trailer)).widened()
    rest = packed.slice(1, 0, count).astype(FLOAT32).reshape(rows, count, 1)
    places: list[Term] = []
    for _ in range(1, layout.per_byte):
        upper = (rest * 2.0**-op.bits).apply("floor")
        rest, places = upper, [*places, rest - upper * 2**op.bits]
    codes = concat(2, *places, rest).reshape(rows, count * layout.per_byte)
    return codes.apply("fma", trailer.slice(1, 0, 1), trailer.slice(1, 1, 1))
