"""A value's type: dtype, shape and quantization."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from delegate_sdk.errors import GraphError
from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim, Expr, Shape

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

_NUMPY_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
NUMPY_DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _NUMPY_NAMES.split()}  # ir.dtypes adds bfloat16
BOOL, INT8, UINT8, INT32, INT64 = (NUMPY_DTYPES[name] for name in ("bool", "int8", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (NUMPY_DTYPES[name] for name in ("float16", "float32", "float64"))


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def require(condition: object, message: str) -> None:
    """The check that type rules use."""
    if not condition:
        raise GraphError(message)


class Quantization:
    """real = (code - zero_point) * scale, with codes in [qmin, qmax].

    `scale` (float32) and `zero_point` (int32) have one shape: () for the whole tensor, else the tensor's rank,
    each entry serving an equal block. So [N, 1] is per row, and [N, K // 32] is per group of 32 columns.
    """

    __slots__ = ("qmax", "qmin", "reciprocal", "scale", "zero_point")

    def __init__(self, scale: Any, zero_point: Any = 0, qmin: int = -128, qmax: int = 127) -> None:
        given, zeros = np.asarray(scale), np.asarray(zero_point, INT32)
        shape = given.shape if zeros.shape in ((), given.shape) else np.broadcast_shapes(given.shape, zeros.shape)
        if shape and math.prod(shape) == 1:
            given, zeros, shape = given.reshape(()), zeros.reshape(()), ()
        # PyTorch inverts a Python-float scale before rounding it to float32, which decides codes near ties.
        self.reciprocal: float | None = None  # private
        if not shape and 1e-38 < (only := float(given)) < 1e38:  # nothing can overflow, and errstate is slow
            scales, self.reciprocal = given.astype(FLOAT32), float(np.float32(1 / only))
        else:
            with np.errstate(all="ignore"):
                scales = given.astype(FLOAT32, copy=False)
                self.reciprocal = None if shape else float(np.float32(1 / given.astype(FLOAT64)))
            require(np.isfinite(scales).all(), "a quantization scale is not finite; calibrate on finite data")
        self.scale, self.zero_point = _read_only(scales, shape), _read_only(zeros, shape)
        self.qmin, self.qmax = int(qmin), int(qmax)
        if self.qmin > self.qmax:
            raise GraphError(f"the quantized range [{qmin}, {qmax}] is empty")

    @property
    def per_tensor(self) -> bool:
        return self.scale.ndim == 0

    @property
    def axis(self) -> int | None:
        """The one axis along which the parameters vary, if there is exactly one."""
        varying = [axis for axis, size in enumerate(self.scale.shape) if size != 1]
        return varying[0] if len(varying) == 1 else None

    @property
    def symmetric(self) -> bool:
        return not self.zero_point.any()

    @property
    def inverse_scale(self) -> Array:
        """What `quantize` multiplies by."""
        return np.float32(1) / self.scale if self.reciprocal is None else np.asarray(self.reciprocal, FLOAT32)

    def per_channel(self, shape: Sequence[Dim], axis: int) -> bool:
        """Whether a tensor of `shape` has one scale in all, or one for each index of `axis`."""
        return self.per_tensor or (self.axis == axis and self.scale.shape[axis] == shape[axis])

    def with_parameters(self, scale: Array, zero_point: Array) -> Quantization:
        return Quantization(scale, zero_point, self.qmin, self.qmax)

    def spread(self, parameter: Array, shape: Sequence[int]) -> Array:
        """A per-block parameter, repeated so that it broadcasts against a tensor of `shape`."""
        for axis, blocks in enumerate(parameter.shape):
            if blocks not in (1, shape[axis]):
                parameter = np.repeat(parameter, shape[axis] // blocks, axis)
        return parameter

    def quantize(self, x: Array, dtype: DType) -> Array:
        """clamp(rne(x * (1 / scale)) + zero_point) in float32, as PyTorch does."""
        scaled = x.astype(FLOAT32, copy=False) * self.spread(self.inverse_scale, x.shape)
        return to_codes(scaled, self.spread(self.zero_point, x.shape), self.qmin, self.qmax, dtype)

    def centered(self, codes: Array, dtype: DType = FLOAT32) -> Array:
        """code - zero_point, as floats."""
        result = codes.astype(dtype)
        if not self.symmetric:
            result -= self.spread(self.zero_point, codes.shape).astype(dtype)
        return result

    def dequantize(self, codes: Array) -> Array:
        result = self.centered(codes)
        result *= self.spread(self.scale, codes.shape)
        return result

    def same_values(self, other: Quantization) -> bool:  # private
        """Whether equal codes mean equal real numbers."""
        return self is other or (
            np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Quantization)
            and (self.qmin, self.qmax, self.reciprocal) == (other.qmin, other.qmax, other.reciprocal)
            and self.same_values(other)
        )

    def __hash__(self) -> int:
        return hash((self.scale.shape, self.scale.flat[:4].tobytes(), self.qmin, self.qmax))

    def __repr__(self) -> str:
        if self.per_tensor:
            text = f"scale {self.scale:.6g}, zero point {self.zero_point}"
        else:
            text = f"per axis {self.axis}" if self.axis is not None else f"per block {list(self.scale.shape)}"
        return f"{text}, {self.qmin}..{self.qmax}"


def _read_only(array: Array, shape: tuple[int, ...]) -> Array:
    """np.broadcast_to, which takes several times as long in the two usual cases."""
    if array.shape != shape and array.ndim:
        return np.broadcast_to(array, shape)
    view = array.view() if array.shape == shape else np.ndarray(shape, array.dtype, array, 0, (0,) * len(shape))
    view.setflags(write=False)
    return view


def to_codes(scaled: Array, zero_point: Array, qmin: int, qmax: int, dtype: DType) -> Array:
    """Rounds values that are already divided by their scale. NaN gets code 0, as in PyTorch on x86."""
    wide = FLOAT32 if dtype.itemsize < 4 else FLOAT64
    codes = np.asarray(np.clip(np.rint(scaled) + zero_point.astype(wide), qmin, qmax))
    codes[np.isnan(codes)] = 0
    return codes.astype(dtype)


@dataclass(frozen=True, slots=True, repr=False)
class TensorType:
    """What a value holds. With `quant`, its elements are codes that stand for float32 numbers."""

    dtype: DType
    shape: Shape
    quant: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return Expr not in map(type, self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        if not self.is_static:
            raise GraphError(f"{self} has no fixed shape")
        return cast(tuple[int, ...], self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def real(self) -> TensorType:
        """The type of the numbers that it stands for: float32 if it is quantized."""
        return TensorType(FLOAT32, self.shape) if self.quant else self

    def with_shape(self, shape: Sequence[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quant)

    def with_dtype(self, dtype: DType, quant: Quantization | None = None) -> TensorType:
        return TensorType(dtype, self.shape, quant)

    def substitute(self, sizes: Mapping[str, Dim]) -> TensorType:
        return self if self.is_static else self.with_shape([dims.substitute(dim, sizes) for dim in self.shape])

    def check(self) -> None:  # private
        for dim in self.shape:
            if isinstance(dim, int) and dim < 0:
                raise GraphError(f"{self} has a negative size")
        if self.quant is None:
            return
        if self.dtype.kind not in "iu":
            raise GraphError(f"only integers can be quantized, not {self.dtype}")
        codes, blocks = 256**self.dtype.itemsize, self.quant.scale.shape
        least = 0 if self.dtype.kind == "u" else -codes // 2
        if not least <= self.quant.qmin <= self.quant.qmax < least + codes:
            raise GraphError(f"the range of {self} does not fit its dtype")
        if blocks and not (
            len(blocks) == self.rank
            and all(n in (1, dim) or (n > 0 and dim % n == 0) for n, dim in zip(blocks, self.shape, strict=True))
        ):
            raise GraphError(f"scales of shape {list(blocks)} do not divide a tensor of shape {list(self.shape)}")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f"{{{self.quant}}}" if self.quant else "")


def shapes_may_match(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """False only if the shapes differ at every size; a symbolic doubt is settled when sizes are known."""
    return a == b or (len(a) == len(b) and not any(map(dims.provably_differ, a, b)))


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dims.provably_differ(dim, result[axis]):
                raise GraphError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)
