"""Size expressions as plain data, for a backend that evaluates them on its device."""

import functools
from typing import Any

from delegate_sdk.ir import Dim, Expr, dims


def size_tree(size: Dim) -> Any:
    """An integer, a named dimension's name, or `(function, left, right)`, whose last two are trees in turn.

    The functions are "add", "mul", "floordiv" and "mod" as in Python, "min", "max", "eq" and "le".
    The last two give 0 or 1.
    """
    if not isinstance(size, Expr):
        return int(size)
    terms = []
    for atoms, factor in size.terms.items():
        factors = [*[factor] * (factor != 1 or not atoms), *map(_atom, atoms)]
        terms.append(functools.reduce(lambda left, right: ("mul", left, right), factors))
    return functools.reduce(lambda left, right: ("add", left, right), terms)


def _atom(atom: dims.Symbol | dims.Call) -> Any:
    return atom.name if isinstance(atom, dims.Symbol) else (atom.function, size_tree(atom.left), size_tree(atom.right))


def size_bounds(size: Dim) -> tuple[float, float]:
    """An interval that holds every value that the size can have. An end with no bound is infinite."""
    return dims.bounds(size)
