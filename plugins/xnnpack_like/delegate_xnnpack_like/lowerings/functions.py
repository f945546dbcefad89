"""The elementwise functions, casts and matrix products that the vector kernels lack."""

import math
from typing import Any

import numpy as np

from delegate_xnnpack_like.builder import SCHEMA
from delegate_xnnpack_like.lowerings.elementwise import parameters_of
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, composes, where

_NOT_OPS = ("copy", "erfinv", "lgamma", "mantissa", "exponent", "logaddexp", "fma")


@composes("relu", *(name for name in SCHEMA.enums["Function"] if name not in _NOT_OPS), widens=False)
def elementwise(op: Any, x: Term, *others: Term) -> Term:
    name, parameters = parameters_of(op)
    if name == "where":
        return where(x, *others)
    if op.name == "relu" and not x.is_real:
        return x.apply("maximum", 0)
    if name == "trunc_divide" and x.is_real:
        return (x.widened() / others[0].widened()).apply("trunc")
    return x.apply(name, *others, parameters=parameters)


def _real(x: Term) -> Term:
    return x if x.is_real else x.astype(FLOAT64)


composes("convert", widens=False)(lambda op, x: x)
composes("matmul")(lambda op, left, right: left @ right)
composes("erfinv")(lambda x: _real(x).apply("erfinv"))
composes("lgamma")(lambda x: _real(x).apply("lgamma"))
composes("frexp")(lambda x: (x.apply("mantissa"), x.apply("exponent")))


@composes("nextafter", widens=False)
def nextafter(x: Term, toward: Term, dtype: Any) -> Term:
    """Floats of one sign are in the order of their bits."""
    x, toward = x.astype(np.dtype(dtype)), toward.astype(np.dtype(dtype))
    bits = x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))
    beside_zero = where(toward > 0, bits.like(1), np.iinfo(bits.dtype).min + 1)
    stepped = where((x < toward).apply("eq", x > 0), bits + 1, bits - 1)
    moved = where(x.apply("eq", 0), beside_zero, stepped).bitcast(x.dtype)
    return where((x < toward) | (x > toward), moved, where(x.apply("eq", toward), toward, math.nan))
