"""Reductions, scans and transforms along axes, in any dtype."""

import math
from typing import Any

from delegate_xnnpack_like.lowerings.terms import Term, composes

_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}


def with_axis(x: Term, axis: int) -> tuple[Term, int]:
    """A routine's axis may be negative, and may be that of a scalar."""
    return x.reshape(*x.shape or (1,)), axis % max(x.rank, 1)


def _scan(function: str, x: Term, axis: int) -> Term:
    x, axis = with_axis(x, axis)
    return x.scan(function, axis)


composes(*_REDUCTIONS)(lambda op, x: x.reduce(_REDUCTIONS[op.name], op.axes, may_be_empty=False))
composes("mean")(lambda op, x: x.reduce("add", op.axes) / math.prod(x.shape[axis] for axis in op.axes))
composes("cumsum", widens=False)(lambda op, x: x.scan("add", op.axis))
composes("cumprod", widens=False)(lambda x, axis: _scan("mul", x, axis))
composes("logcumsumexp", widens=False)(lambda x, axis: _scan("logaddexp", x, axis))
composes("fft", widens=False)(lambda op, x: x.operator("Fft", inverse=op.inverse))


@composes("running_extreme", widens=False)
def running_extreme(x: Term, axis: int, largest: bool) -> tuple[Term, Term]:
    x, axis = with_axis(x, axis)
    positions = x.scan("maximum" if largest else "minimum", axis, locates=True)
    return x.gather(axis, positions), positions


@composes("softmax", "log_softmax")
def softmax(op: Any, x: Term) -> Term:
    """Unlike the core's expansions, this takes an axis that turns out to be empty."""
    shifted = x - x.reduce("maximum", [op.axis])
    powers = shifted.apply("exp")
    total = powers.reduce("add", [op.axis])
    return powers / total if op.name == "softmax" else shifted - total.apply("log")
