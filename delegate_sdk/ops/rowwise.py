"""Rows that carry their own scale and bias, in FBGEMM's fused layouts. A row is the last axis.

A packed row is its codes, low bits first, then the scale and the bias, little-endian and unpadded.
A row that holds NaN or infinity, or whose scale or bias overflows, decodes to NaN throughout.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from delegate_sdk.errors import GraphError
from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT16, FLOAT32, FLOAT64, UINT8, Array, DType, TensorType, is_half, require
from delegate_sdk.ops.registry import register

__all__ = ["DequantizeRowwise", "Layout", "QuantizeRowwise"]

_TRAILERS = {8: ("float32", "float16"), 4: ("float16",), 2: ("float16",)}  # the first is the default


class Layout(NamedTuple):
    """The width of a code, and the dtype of the scale and bias."""

    bits: int
    trailer: str

    @classmethod
    def of(cls, bits: int, trailer: str | None = None) -> Self:
        require(isinstance(bits, int | np.integer) and bits in _TRAILERS, f"bits must be 8, 4 or 2, not {bits!r}")
        allowed = _TRAILERS[bits]
        require(
            trailer in (None, *allowed), f"the trailer of {bits}-bit rows is {' or '.join(allowed)}, not {trailer!r}"
        )
        return cls(int(bits), allowed[allowed.index(trailer) if trailer else 0])

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def trailer_bytes(self) -> int:
        return 8 if self.trailer == "float32" else 4

    def row_bytes(self, columns: Dim) -> Dim:
        if dims.provably_differ(columns % self.per_byte, 0):
            raise GraphError(
                f"{self.bits}-bit rows need a multiple of {self.per_byte} columns, and there are {columns}; "
                "pad the last axis, or use 8 bits"
            )
        return columns // self.per_byte + self.trailer_bytes

    def columns(self, row_bytes: Dim) -> Dim:
        if dims.provably_le(row_bytes, self.trailer_bytes - 1):
            raise GraphError(
                f"a row of {row_bytes} bytes cannot hold its {self.trailer} scale and bias; "
                "give the bits and trailer that it was quantized with"
            )
        return (row_bytes - self.trailer_bytes) * self.per_byte


def _is_narrow(dtype: DType) -> bool:
    return dtype == FLOAT32 or is_half(dtype)


class _Rowwise(Op):
    bits: int = 8
    trailer: str | None = None  # None: float32 for 8 bits, else float16

    @property
    def layout(self) -> Layout:  # public
        return Layout.of(self.bits, self.trailer)


@register
class QuantizeRowwise(_Rowwise):
    """float32, float16 or bfloat16 [..., columns] -> uint8 [..., row bytes]"""

    name = "quantize_rowwise"

    def infer(self, x: TensorType) -> TensorType:
        require(_is_narrow(x.dtype) and x.rank, "it takes float32, float16 or bfloat16, of rank 1 or more")
        return TensorType(UINT8, (*x.shape[:-1], self.layout.row_bytes(x.shape[-1])))

    def evaluate(self, x: Array) -> Array:
        layout, top, largest = self.layout, 2**self.bits - 1, np.finfo(FLOAT32).max
        with np.errstate(all="ignore"):
            low, high = x.min(-1, keepdims=True, initial=largest), x.max(-1, keepdims=True, initial=-largest)
            # min() picks either zero; counting -0 as the smaller makes the bytes the same everywhere.
            low = np.where(np.signbit(x).any(-1, keepdims=True), -np.abs(low), low)
            if layout.trailer == "float32":
                bias, spread = low, (high - low) + np.float32(0)
                scale, inverse = spread / top, top / (spread + np.float32(1e-8))
            else:
                bias = low.astype(FLOAT16).astype(FLOAT32)
                scale = ((high - bias) / top).astype(FLOAT16).astype(FLOAT32)
                scale[scale == 0] = 1
                inverse = 1 / scale
            finite = np.isfinite(x).all(-1, keepdims=True)
            scaled = np.rint((x - bias) * inverse)
            codes = np.where(finite & (scaled > 0), np.minimum(scaled, top), 0).astype(UINT8)
        packed = codes[..., :: layout.per_byte]
        for place in range(1, layout.per_byte):
            packed = packed | codes[..., place :: layout.per_byte] << (place * self.bits)
        trailer = np.where(finite, np.concatenate([scale, bias], -1), np.nan).astype(layout.trailer, order="C")
        return np.concatenate([packed, trailer.view(UINT8)], -1)


@register
class DequantizeRowwise(_Rowwise):
    """uint8 [..., row bytes] -> fma(code, scale, bias) in float32, then rounded to `dtype`, ties to even."""

    name = "dequantize_rowwise"
    dtype: DType = FLOAT32

    def infer(self, packed: TensorType) -> TensorType:
        require(packed.dtype == UINT8 and packed.rank, "it takes uint8, of rank 1 or more")
        require(_is_narrow(self.dtype), "it gives float32, float16 or bfloat16")
        return TensorType(self.dtype, (*packed.shape[:-1], self.layout.columns(packed.shape[-1])))

    def evaluate(self, packed: Array) -> Array:
        layout = self.layout
        stored, trailer = np.split(packed, [packed.shape[-1] - layout.trailer_bytes], -1)
        codes = stored[..., None] >> np.arange(0, 8, self.bits, dtype=UINT8) & (2**self.bits - 1)
        codes = codes.reshape(*stored.shape[:-1], math.prod(codes.shape[-2:]))
        with np.errstate(all="ignore"):
            scale, bias = np.split(np.array(trailer, order="C").view(layout.trailer).astype(FLOAT32), 2, -1)
            if layout.trailer == "float16":  # the product is exact
                return np.asarray(codes * scale + bias)
            return _add_once(codes * scale.astype(FLOAT64), bias.astype(FLOAT64))


def _add_once(a: Array, b: Array) -> Array:
    """a + b in float32, with one rounding. An inexact float64 sum is made odd, so that it cannot pass for a tie."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    nudged = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    total[nudged] = np.nextafter(total[nudged], error[nudged] * np.inf)
    return np.asarray(total.astype(FLOAT32))
