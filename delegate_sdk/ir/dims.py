"""Sizes: integers, or expressions over named dimensions.

An expression is kept as a polynomial in normal form, so equal sizes usually compare equal. `==` is
structural; `provably_le` and `provably_differ` also use the dimensions' bounds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from delegate_sdk.errors import GraphError

Bounds: TypeAlias = tuple[float, float]
MAX_TEXT = 10_000  # products of sums grow exponentially; real shapes stay under a hundred characters


class Symbol(NamedTuple):
    """A named dimension with inclusive bounds; `high` is None if it has no upper bound."""

    name: str
    low: int = 0
    high: int | None = None

    def __str__(self) -> str:
        return self.name


class Call(NamedTuple):
    """One of FUNCTIONS, applied to sizes that it cannot be simplified on."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Monomial: TypeAlias = tuple[Symbol | Call, ...]


class Expr:  # private constructor
    """A size known only at run time. Supports + - * // % with integers and other expressions."""

    __slots__ = ("_text", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        spelled = {"*".join(map(str, atoms)): (atoms, factor) for atoms, factor in terms.items()}
        order = sorted(spelled, key=lambda text: (not text, text))
        self.terms = dict(spelled[text] for text in order)  # private
        parts = (f"{spelled[t][1]}*{t}".removeprefix("1*") if t else str(spelled[t][1]) for t in order)
        self._text = " + ".join(parts).replace("+ -", "- ")
        if len(self._text) > MAX_TEXT:
            raise GraphError(f"a size expression is longer than {MAX_TEXT} characters")

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _polynomial(
            (tuple(sorted(a + b, key=str)), m * n) for a, m in self.terms.items() for b, n in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return apply("mod", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return apply("mod", other, self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]

# Comparisons give 0 or 1, so a condition on sizes is itself a size.
FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "eq": lambda a, b: int(a == b),
    "le": lambda a, b: int(a <= b),
}


def symbol(name: str, low: int = 0, high: int | None = None) -> Expr:
    return Expr({(Symbol(name, low, high),): 1})


def as_symbol(dim: Dim) -> Symbol | None:
    """The named dimension, if `dim` is one and nothing more."""
    form = linear_form(dim)
    return form[0] if form and form[1:] == (1, 0) else None


def _terms(dim: Dim) -> Iterable[tuple[Monomial, int]]:
    return dim.terms.items() if isinstance(dim, Expr) else [((), int(dim))]


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Expr(total) if any(total) else total.get((), 0)


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 1
    (divisor, scale), *rest = _terms(b)
    if rest:
        return None
    quotient = []
    for atoms, factor in _terms(a):
        left = list(atoms)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % scale:
            return None
        quotient.append((tuple(left), factor // scale))
    return _polynomial(quotient)


def apply(function: str, a: Dim, b: Dim) -> Dim:
    """`function(a, b)` for a name in FUNCTIONS, simplified where the bounds allow."""
    if function in ("floordiv", "mod") and b == 0:
        raise GraphError(f"the size {a} is divided by zero")
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return FUNCTIONS[function](a, b)
    if function in ("floordiv", "mod") and (quotient := _exact_quotient(a, b)) is not None:
        return quotient if function == "floordiv" else 0
    if function in ("min", "max"):
        for small, large in ((a, b), (b, a)):
            if provably_le(small, large):
                return small if function == "min" else large
    if function == "eq" and (a == b or provably_differ(a, b)):
        return int(a == b)
    if function == "le" and (provably_le(a, b) or provably_le(b + 1, a)):
        return int(provably_le(a, b))
    return Expr({(Call(function, a, b),): 1})


def minimum(a: Dim, b: Dim) -> Dim:
    return apply("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return apply("max", a, b)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def _atom_bounds(atom: Symbol | Call) -> Bounds:
    if isinstance(atom, Symbol):
        return atom.low, math.inf if atom.high is None else atom.high
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if atom.function in ("min", "max"):
        pick = min if atom.function == "min" else max
        return pick(a, c), pick(b, d)
    if atom.function in ("eq", "le"):
        return 0, 1
    if atom.function == "mod" and c >= 0:
        return 0, d - 1
    if atom.function == "floordiv" and c >= 0:
        c = max(c, 1)
        low = a if math.isinf(a) else a // c if a < 0 else a // max(d, 1)
        return low, b if math.isinf(b) else max(b, 0) // c
    return -math.inf, math.inf


def bounds(dim: Dim) -> Bounds:
    """An interval, perhaps infinite, that holds every value of `dim`."""
    if not isinstance(dim, Expr):
        return dim, dim
    low: float = 0
    high: float = 0
    for atoms, factor in dim.terms.items():
        span: Bounds = (factor, factor)
        for atom in atoms:
            corners = [x * y if x and y else 0 for y in _atom_bounds(atom) for x in span]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


def provably_le(a: Dim, b: Dim) -> bool:
    return bounds(b - a)[0] >= 0


def provably_differ(a: Dim, b: Dim) -> bool:
    if a == b:
        return False
    low, high = bounds(b - a)
    return low > 0 or high < 0


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the named dimensions in `sizes` replaced; the others stay."""
    if not isinstance(dim, Expr):
        return dim

    def value(atom: Symbol | Call) -> Dim:
        if isinstance(atom, Symbol):
            return sizes[atom.name] if atom.name in sizes else symbol(*atom)
        return apply(atom.function, substitute(atom.left, sizes), substitute(atom.right, sizes))

    total: Dim = 0
    for atoms, factor in dim.terms.items():
        total = total + factor * product(map(value, atoms))
    return total


def symbols(dim: Dim) -> Iterator[Symbol]:
    for atoms, _ in _terms(dim):
        for atom in atoms:
            if isinstance(atom, Symbol):
                yield atom
            else:
                yield from symbols(atom.left)
                yield from symbols(atom.right)


def linear_form(dim: Dim) -> tuple[Symbol, int, int] | None:
    """(symbol, step, offset), if `dim` is step * symbol + offset with a positive step: then a size fixes the symbol."""
    terms = dict(_terms(dim))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((Symbol() as only,), step)] if step > 0:
            return only, step, offset
    return None
