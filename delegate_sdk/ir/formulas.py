"""Sizes that are computed in floating point, such as int(0.7 * height).

Each becomes a named dimension of its own, which the runtime works out before any step. So a backend meets only
integer arithmetic on sizes, and the rounding is that of Python's floats, which no such arithmetic could copy.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from delegate_sdk.errors import GraphError
from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Bounds, Expr, Symbol

Formula: TypeAlias = Any  # a size, a float, or a tuple of a name in FUNCTIONS and its operands
LARGEST = 1 << 62
ROUNDINGS: dict[str, Callable[..., float]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}
FUNCTIONS: dict[str, Callable[..., float]] = {
    **ROUNDINGS,
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "minimum": min,
    "maximum": max,
    "eq": operator.eq,
    "le": operator.le,
}


class Derived(NamedTuple):
    size: Symbol
    formula: Formula


def leaves(formula: Formula) -> Iterator[Any]:
    if isinstance(formula, tuple):
        for operand in formula[1:]:
            yield from leaves(operand)
    else:
        yield formula


def is_valid(formula: Formula) -> bool:
    if not isinstance(formula, tuple):
        return type(formula) in (int, float, Expr)
    name, *operands = formula or [None]
    known = isinstance(name, str) and name in FUNCTIONS
    return known and len(operands) == (1 if name in ROUNDINGS else 2) and all(map(is_valid, operands))


def _value(formula: Formula, sizes: Mapping[str, int]) -> float:
    if isinstance(formula, tuple):
        result = float(FUNCTIONS[formula[0]](*(_value(operand, sizes) for operand in formula[1:])))
    else:
        result = float(dims.substitute(formula, sizes))  # type: ignore[arg-type]
    if not abs(result) < LARGEST:
        raise OverflowError
    return result


def with_derived(sizes: Mapping[str, int], derived: Iterable[Derived]) -> dict[str, int]:
    """`sizes`, and the dimensions that follow from them."""
    known = dict(sizes)
    for (name, low, high), formula in derived:
        try:
            known[name] = int(_value(formula, known))
        except (ArithmeticError, GraphError):
            raise GraphError(f"the size {name} = {text(formula)} has no value") from None
        if known[name] < low or (high is not None and known[name] > high):
            raise GraphError(f"the size {name} = {text(formula)} is outside its bounds")
    return known


def bounds(formula: Formula) -> Bounds:
    """Every function only rises or falls with each operand, so the extremes lie at the operands' own."""
    if not isinstance(formula, tuple):
        return dims.bounds(formula)
    name, spans = formula[0], [bounds(operand) for operand in formula[1:]]
    if name in ("eq", "le"):
        return 0, 1
    if name == "div" and spans[1][0] <= 0 <= spans[1][1]:
        return -math.inf, math.inf
    ends = [[float(min(max(end, -LARGEST), LARGEST)) for end in span] for span in spans]
    corners = [FUNCTIONS[name](*corner) for corner in itertools.product(*ends)]
    return min(corners), max(corners)


def text(formula: Formula) -> str:
    return f"{formula[0]}({', '.join(map(text, formula[1:]))})" if isinstance(formula, tuple) else str(formula)
