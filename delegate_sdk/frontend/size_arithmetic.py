"""The meaning of the functions in torch's size expressions and guards.

Floats appear where a size is scaled or truly divided. They are kept as exact fractions where float64 arithmetic
would be exact too. Otherwise they become formulas, and what is rounded from one is a dimension of its own.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from delegate_sdk.ir import Dim, dims
from delegate_sdk.ir.formulas import Formula

_LARGEST_DENOMINATOR = 1 << 16  # of a float constant, so that its product with a size needs no rounding


class Inexpressible(Exception):
    """The expression has no form that the runtime can work out."""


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


class Real(NamedTuple):
    formula: Formula

    @property
    def whole(self) -> Dim:
        raise Inexpressible


Number: TypeAlias = Ratio | Real


def number(value: float) -> Number:
    if not math.isfinite(value):
        raise Inexpressible
    return Real(value) if value.as_integer_ratio()[1] > _LARGEST_DENOMINATOR else Ratio(*value.as_integer_ratio())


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


# Each under its names in sympy, in Python's syntax tree, in the text of guards, and in a graph.
_EXACT: dict[str, Callable[..., Ratio]] = {
    "Add add": _folded(_add),
    "Sub sub": lambda a, b: _add(a, _negate(b)),
    "USub neg": _negate,
    "Mul Mult mul": _folded(_multiply),
    "IntTrueDiv FloatTrueDiv Div truediv": _divide,
    "FloorDiv CleanDiv floordiv": _on_integers("floordiv"),
    "Mod PythonMod mod": _on_integers("mod"),
    "Pow PowByNatural pow": _power,
    "Min And min sym_min": _folded(_on_integers("min")),
    "Max Or max sym_max": _folded(_on_integers("max")),
    "Not sym_not": lambda a: Ratio(dims.apply("eq", a.top, 0)),
    "Abs abs": lambda a: Ratio(dims.maximum(a.top, -a.top), a.bottom),
    "Identity ToFloat float sym_float": lambda a: a,
    "FloorToInt floor": _floor,
    "CeilToInt ceiling ceil": lambda a: _negate(_floor(_negate(a))),
    "TruncToInt TruncToFloat trunc int sym_int": _truncate,
    "Equality Eq eq": _crosswise(lambda a, b: dims.apply("eq", a, b)),
    "Unequality NotEq ne": _crosswise(lambda a, b: 1 - dims.apply("eq", a, b)),
    "LessThan LtE le": _crosswise(lambda a, b: dims.apply("le", a, b)),
    "GreaterThan GtE ge": _crosswise(lambda a, b: dims.apply("le", b, a)),
    "StrictLessThan Lt lt": _crosswise(lambda a, b: dims.apply("le", a + 1, b)),
    "StrictGreaterThan Gt gt": _crosswise(lambda a, b: dims.apply("le", b + 1, a)),
}


def _chained(name: str) -> Callable[..., Formula]:
    return lambda *operands: functools.reduce(lambda a, b: (name, a, b), operands)


# The same in floats, by the first of those names. A formula's functions have the names of core ops.
_REAL: dict[str, Callable[..., Formula]] = {
    "Add": _chained("add"),
    "Sub": lambda a, b: ("add", a, ("mul", b, -1)),
    "USub": lambda a: ("mul", a, -1),
    "Mul": _chained("mul"),
    "IntTrueDiv": _chained("div"),
    "Min": _chained("minimum"),
    "Max": _chained("maximum"),
    "Abs": lambda a: ("maximum", a, ("mul", a, -1)),
    "Identity": lambda a: a,
    "FloatPow Pow": _chained("pow"),
    "OpaqueUnaryFn_sqrt sqrt sym_sqrt _sym_sqrt": lambda a: ("sqrt", a),
    "OpaqueUnaryFn_log2 log2 sym_log2 _sym_log2": lambda a: ("log2", a),
}
# Those whose result is an integer.
_ROUNDED: dict[str, Callable[..., Formula]] = {
    "FloorToInt": lambda a: ("floor", a),
    "CeilToInt": lambda a: ("ceil", a),
    "TruncToInt": lambda a: ("trunc", a),
    "RoundToInt round": lambda a: ("round", a),
    "Equality": lambda a, b: ("eq", a, b),
    "Unequality": lambda a, b: ("eq", ("eq", a, b), 0),
    "LessThan": lambda a, b: ("le", a, b),
    "GreaterThan": lambda a, b: ("le", b, a),
    "StrictLessThan": lambda a, b: ("eq", ("le", b, a), 0),
    "StrictGreaterThan": lambda a, b: ("eq", ("le", a, b), 0),
}
_FIRST_NAMES = {name: names.split()[0] for names in _EXACT for name in names.split()}
_EXACT, _REAL, _ROUNDED = ({n: f for names, f in t.items() for n in names.split()} for t in (_EXACT, _REAL, _ROUNDED))


def _formula(operand: Number) -> Formula:
    if isinstance(operand, Real):
        return operand.formula
    if isinstance(operand.top, int) and isinstance(operand.bottom, int):
        return operand.top / operand.bottom
    return operand.top if operand.bottom == 1 else ("div", *operand)


def apply(name: str, operands: Sequence[Number], derive: Callable[[Formula], Dim]) -> Number:
    """`derive` gives the dimension that stands for a formula's value."""
    name = _FIRST_NAMES.get(name, name)
    if name in _EXACT and all(isinstance(operand, Ratio) for operand in operands):
        with contextlib.suppress(Inexpressible):
            return _EXACT[name](*operands)
    if name in _ROUNDED and (name != "round" or len(operands) == 1):
        return Ratio(derive(_ROUNDED[name](*map(_formula, operands))))
    if name in _REAL:
        return Real(_REAL[name](*map(_formula, operands)))
    raise Inexpressible
