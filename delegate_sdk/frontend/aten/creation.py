"""Overloads that make a tensor from numbers."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand, converts
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ir.types import FLOAT64, INT64, is_float

# overload: the fill, for tensors whose shape and dtype are the result's
_FILLS = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"], 0),
    **dict.fromkeys(["empty.memory_format", "empty_like", "new_empty", "empty_strided", "new_empty_strided"], 0),
    **dict.fromkeys(["empty_permuted", "prims::empty_strided", "prims::empty_permuted"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
}

for _name, _fill in _FILLS.items():
    converts(_name)(lambda b, *_, fill=_fill, **__: b.full(b.result.shape, fill, b.result.dtype))


@converts("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar", "fill.Tensor")
def _full(b: Builder, *args: Any) -> Value:
    return b.full(b.result.shape, args[-1], b.result.dtype)


@converts("arange.start", "arange.start_step")
def _arange(b: Builder, start: Operand, end: Operand, step: Operand = 1) -> Value:
    counts = b.add(ops.Arange(b.result.shape[0]))
    dtype = FLOAT64 if is_float(b.result.dtype) else INT64
    counts = counts if step == 1 else b.apply("mul", counts, step, dtype=dtype)
    return counts if start == 0 else b.apply("add", counts, start, dtype=dtype)


converts("arange")(lambda b, end: _arange(b, 0, end))
converts("prims::iota")(lambda b, _, start, step, **__: _arange(b, start, 0, step))


def _spaced(b: Builder, start: Operand, end: Operand, steps: Dim) -> Value:
    """As in PyTorch, the second half is counted back from the end, which is then exact."""
    start, end, counts = b.cast(start, FLOAT64), b.cast(end, FLOAT64), b.add(ops.Arange(steps))
    step = b.apply("div", b.apply("sub", end, start), dims.maximum(steps - 1, 1))
    rising = b.apply("add", start, b.apply("mul", step, counts))
    falling = b.apply("sub", end, b.apply("mul", step, b.apply("sub", steps - 1, counts)))
    return b.add(ops.Where(), b.apply("lt", counts, dims.maximum(steps // 2, 1)), rising, falling)


_SPACINGS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")


@converts(*(f"linspace{overload}" for overload in _SPACINGS))
def _linspace(b: Builder, start: Operand, end: Operand, steps: Dim) -> Value:
    return _spaced(b, b.cast(start, b.result.dtype), b.cast(end, b.result.dtype), steps)


@converts(*(f"logspace{overload}" for overload in _SPACINGS))
def _logspace(b: Builder, start: Operand, end: Operand, steps: Dim, base: float) -> Value:
    return b.apply("pow", base, _linspace(b, start, end, steps))


def _diagonals(b: Builder) -> Value:
    """Column less row, for the result's last two axes."""
    rows, columns = b.result.shape[-2:]
    return b.apply("sub", b.add(ops.Arange(columns)), b.reshape(b.add(ops.Arange(rows)), (rows, 1)))


def _triangle(b: Builder, comparison: str, x: Value, diagonal: Dim) -> Value:
    return b.add(ops.Where(), b.apply(comparison, _diagonals(b), diagonal), x, b.cast(0, x.dtype))


converts("eye", "eye.m")(lambda b, *_: b.apply("eq", _diagonals(b), 0))
converts("tril")(lambda b, x, diagonal: _triangle(b, "le", x, diagonal))
converts("triu")(lambda b, x, diagonal: _triangle(b, "ge", x, diagonal))
