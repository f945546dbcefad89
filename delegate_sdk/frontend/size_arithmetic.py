"""The meaning of the functions in torch's size expressions and guards.

Floats appear where a size is scaled or truly divided. They are kept as exact fractions, and only
where float64 arithmetic would be exact too.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from delegate_sdk.ir import Dim, dims

_LARGEST_DENOMINATOR = 1 << 16  # of a float constant, so that its product with a size needs no rounding


class Inexpressible(Exception):
    """The expression has no exact form in integers."""


class Ratio(NamedTuple):
    top: Dim
    bottom: Dim = 1  # positive

    @property
    def whole(self) -> Dim:
        if self.bottom != 1:
            raise Inexpressible
        return self.top

    @property
    def exact(self) -> "Ratio":
        """Itself, if float64 holds it without rounding; only then may more arithmetic follow."""
        if not isinstance(self.bottom, int) or self.bottom & (self.bottom - 1):
            raise Inexpressible
        return self


def number(value: float) -> Ratio:
    if not math.isfinite(value) or value.as_integer_ratio()[1] > _LARGEST_DENOMINATOR:
        raise Inexpressible
    return Ratio(*value.as_integer_ratio())


def _add(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(a.exact.top * b.exact.bottom + b.top * a.bottom, a.bottom * b.bottom)


def _multiply(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(a.exact.top * b.exact.top, a.bottom * b.bottom)


def _divide(a: Ratio, b: Ratio) -> Ratio:
    if b.top == 0 or not dims.provably_le(0, b.top):
        raise Inexpressible
    return Ratio(a.exact.top * b.exact.bottom, a.bottom * b.top)


def _negate(a: Ratio) -> Ratio:
    return Ratio(-a.top, a.bottom)


def _floor(a: Ratio) -> Ratio:
    return Ratio(a.top // a.bottom)


def _truncate(a: Ratio) -> Ratio:
    return Ratio(dims.maximum(a.top, 0) // a.bottom - dims.maximum(-a.top, 0) // a.bottom)


def _power(base: Ratio, exponent: Ratio) -> Ratio:
    if not isinstance(exponent.whole, int) or exponent.whole < 0:
        raise Inexpressible
    return Ratio(dims.product([base.whole] * exponent.whole))


def _crosswise(function: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(function(a.top * b.bottom, b.top * a.bottom))


def _on_integers(function: str) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(dims.apply(function, a.whole, b.whole))


def _folded(function: Callable[[Ratio, Ratio], Ratio]) -> Callable[..., Ratio]:
    return lambda *args: functools.reduce(function, args)


# Each under its names in sympy, in Python's syntax tree, and in the text of guards.
_FUNCTIONS: dict[str, Callable[..., Ratio]] = {
    "Add": _folded(_add),
    "Sub": lambda a, b: _add(a, _negate(b)),
    "USub": _negate,
    "Mul Mult": _folded(_multiply),
    "IntTrueDiv FloatTrueDiv Div": _divide,
    "FloorDiv CleanDiv": _on_integers("floordiv"),
    "Mod PythonMod": _on_integers("mod"),
    "Pow PowByNatural": _power,
    "Min And min sym_min": _folded(_on_integers("min")),
    "Max Or max sym_max": _folded(_on_integers("max")),
    "Not sym_not": lambda a: Ratio(dims.apply("eq", a.top, 0)),
    "Abs abs": lambda a: Ratio(dims.maximum(a.top, -a.top), a.bottom),
    "Identity ToFloat float sym_float": lambda a: a,
    "FloorToInt floor": _floor,
    "CeilToInt ceiling ceil": lambda a: _negate(_floor(_negate(a))),
    "TruncToInt TruncToFloat trunc int sym_int": _truncate,
    "Equality Eq": _crosswise(lambda a, b: dims.apply("eq", a, b)),
    "Unequality NotEq": _crosswise(lambda a, b: 1 - dims.apply("eq", a, b)),
    "LessThan LtE": _crosswise(lambda a, b: dims.apply("le", a, b)),
    "GreaterThan GtE": _crosswise(lambda a, b: dims.apply("le", b, a)),
    "StrictLessThan Lt": _crosswise(lambda a, b: dims.apply("le", a + 1, b)),
    "StrictGreaterThan Gt": _crosswise(lambda a, b: dims.apply("le", b + 1, a)),
}
_BY_NAME = {name: function for names, function in _FUNCTIONS.items() for name in names.split()}


def apply(name: str, *operands: Ratio) -> Ratio:
    if name not in _BY_NAME:
        raise Inexpressible
    return _BY_NAME[name](*operands)
