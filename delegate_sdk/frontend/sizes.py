"""torch's symbolic sizes, in our terms."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from delegate_sdk import ops
from delegate_sdk.frontend import size_arithmetic
from delegate_sdk.frontend.builder import Builder
from delegate_sdk.frontend.size_arithmetic import Inexpressible, Number, Ratio, Real
from delegate_sdk.frontend.tensors import Refusal, type_of
from delegate_sdk.ir import Dim, Expr, Graph, TensorType, Value, dims, formulas
from delegate_sdk.ir.formulas import LARGEST, Derived, Formula
from delegate_sdk.ir.signature import Guard
from delegate_sdk.ir.types import FLOAT64, INT64
from delegate_sdk.ops.control import Control

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass
class _Held:
    """A number from data, such as an `.item()`. It stays a tensor, and costs no step, until a size needs it."""

    value: Value
    graph: Graph
    bounds: dims.Bounds | None  # a float has none
    size: Dim | None = None


class Sizes:
    """Translates one exported program's sizes. They come from its inputs' shapes, from formulas, or from data."""

    def __init__(self, exported: Any, graph: Graph) -> None:
        self.graph = graph  # the one that is being built, which may be a body
        self._ranges = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
        self._symbols = ChainMap[str, Dim | _Held]()
        self._known = ChainMap[Any, Dim]()
        self._names: set[str] = set()
        self._from_data: set[str] = set()
        self.derived: list[Derived] = []
        self.examples: dict[str, int] = {}  # a typical value of each dimension that an input's shape gives
        self.cautions: list[Guard] = []

    @property
    def vary(self) -> bool:
        return bool(self._names)

    @contextlib.contextmanager
    def scope(self, graph: Graph) -> Iterator[None]:
        """For a body or a decomposition, whose own sizes mean nothing outside it."""
        outer = self.graph, self._symbols, self._known
        self.graph, self._symbols, self._known = graph, self._symbols.new_child(), self._known.new_child()
        try:
            yield
        finally:
            self.graph, self._symbols, self._known = outer

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def declare(self, size: Any, fallback_name: str) -> None:
        """Names the symbols in an input's size: as the user's Dim did, if torch remembers."""
        if not isinstance(size, torch.SymInt):
            return
        environment, expression = size.node.shape_env, size.node.expr
        for symbol in sorted(expression.free_symbols, key=str):
            if str(symbol) in self._symbols:
                continue
            sources = [source.name for source in environment.var_to_sources.get(symbol, [])]
            # The root of a derived Dim is its own source.
            given = [environment.source_name_to_debug_name.get(source, source) for source in sources]
            named = next((n for n in given if n.isidentifier() and n != str(symbol)), None)
            name = self._fresh(named or fallback_name)
            low, high = _limits(self._ranges.get(str(symbol)) or environment.var_to_range[symbol])
            step = expression.coeff(symbol)
            if low == 2 and expression != symbol and step.is_Integer and step > 0 and str(expression) in self._ranges:
                # Tracing raised the root's bound to 2; the derived size still has the user's.
                offset = (expression - step * symbol).subs(dict.fromkeys(expression.free_symbols, 0))
                low = min(max(-((int(offset) - _limits(self._ranges[str(expression)])[0]) // int(step)), 0), 2)
            elif low == 2 and not named and (high is None or any(source.startswith("L[") for source in sources)):
                low = 1  # Dim.AUTO is recorded as "2 or more", yet PyTorch runs the program on a size of 1
                self.cautions.append(Guard(dims.apply("le", 2, dims.symbol(name, low, high)), f"{name} >= 2"))
            self._symbols[str(symbol)] = dims.symbol(name, low, high)
            example = max(int(environment.backed_var_to_val.get(symbol, 8)), low)
            self.examples[name] = example if high is None else min(example, high)

    def is_from_data(self, size: object) -> bool:
        return isinstance(size, Expr) and any(symbol.name in self._from_data for symbol in dims.symbols(size))

    def is_open(self, example: Any) -> bool:
        """Whether a size of these tensors, or this number, has a symbol that nothing so far has given a value."""
        return any(
            str(symbol) not in self._symbols
            for leaf in pytree.tree_leaves(example)
            for size in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])
            if isinstance(size, SYMBOLIC)
            for symbol in size.node.expr.free_symbols
        )

    def bind(self, example: Any, ours: Any) -> None:
        """Gives the open symbols of a tensor's shape, or that a number is, the meaning that `ours` has for them."""
        if isinstance(example, torch.Tensor) and isinstance(ours, Value):
            for size, dim in zip(example.shape, ours.shape, strict=False):
                self.bind(size, dim)
        elif isinstance(example, SYMBOLIC) and (symbol := example.node.expr).is_Symbol:
            is_float = isinstance(example, torch.SymFloat)  # a body needs its own copy of the tensor
            if isinstance(ours, Value) and (is_float or str(symbol) not in self._symbols):
                self._symbols[str(symbol)] = _Held(ours, self.graph, None if is_float else self.bounds(example))
            elif isinstance(ours, int | Expr):
                self._symbols.setdefault(str(symbol), ours)

    def bounds(self, example: Any) -> dims.Bounds:
        """Those that export assumed for a symbol."""
        symbol = example.node.expr
        known = self._ranges.get(str(symbol)) or example.node.shape_env.var_to_range.get(symbol)
        ends = zip((known.lower, known.upper) if known else (None, None), (-math.inf, math.inf), strict=True)
        low, high = (int(end) if isinstance(end, sympy.Integer) else default for end, default in ends)
        return low, high

    def new_symbol(self, stem: str, bounds: dims.Bounds, from_data: bool = True) -> dims.Symbol:
        name = self._fresh("".join(c if c.isalnum() else "_" for c in stem))
        if from_data:
            self._from_data.add(name)
        return dims.Symbol(name, int(max(bounds[0], -LARGEST)), int(bounds[1]) if bounds[1] < LARGEST else None)

    def measure(self, count: Value, bounds: dims.Bounds = (0, math.inf), graph: Graph | None = None) -> Dim:
        """A new dimension, which gets the value of an integer scalar when that has been computed."""
        b = Builder(graph or self.graph, [], [])
        symbol = self.new_symbol(f"{count.name}_size", bounds)
        count = b.reshape(b.cast(count, INT64), ())
        b.graph.add(Control("measure", (count.type,), found=(symbol,)), count)
        return dims.symbol(*symbol)

    def derive(self, formula: Formula) -> Dim:
        """The dimension that has a formula's value. The runtime works it out at once, or else the graph does."""
        if not formulas.is_valid(formula) or any(map(self.is_from_data, formulas.leaves(formula))):
            if formula not in self._known:
                self._known[formula] = self.measure(self._computed(formula), (-math.inf, math.inf))
            return self._known[formula]
        if not (used := [s for leaf in formulas.leaves(formula) if isinstance(leaf, Expr) for s in dims.symbols(leaf)]):
            return int(formulas.bounds(formula)[0])
        found = next((known for known in self.derived if known.formula == formula), None)
        if found is None:
            found = Derived(self.new_symbol(f"{used[0].name}_scaled", formulas.bounds(formula), False), formula)
            self.derived.append(found)
        return dims.symbol(*found.size)

    def _computed(self, formula: Formula) -> Value:
        b = Builder(self.graph, [], [])
        if not isinstance(formula, tuple):
            return b.cast(formula, FLOAT64)
        return b.cast(b.add(ops.OPS[formula[0]](), *map(self._computed, formula[1:])), FLOAT64)

    def equate(self, example: Any, size: Dim) -> None:
        """For what was computed in the model's own order, where sympy has merged the floats."""
        if isinstance(example, SYMBOLIC) and not example.node.expr.is_Atom:
            self._known[example.node.expr] = size

    def dim(self, size: Any) -> Dim:
        if not isinstance(size, torch.SymInt | torch.SymBool):
            return int(size)
        expression = size.node.expr
        if expression not in self._known:
            try:
                self._known[expression] = self._translate(expression).whole
            except Inexpressible:
                raise Refusal(f"the size {expression} cannot be worked out; compute it with + - * / // %") from None
        return self._known[expression]

    def type(self, tensor: Any) -> TensorType:
        return type_of(tensor, self.dim)

    def completed(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return formulas.with_derived(sizes, self.derived)

    def _translate(self, expression: Any) -> Number:
        if expression in self._known:
            return Ratio(self._known[expression])
        if expression in (sympy.true, sympy.false):
            return Ratio(int(bool(expression)))
        if expression.is_Rational:
            return Ratio(int(expression.p), int(expression.q))
        if expression.is_Float:
            return size_arithmetic.number(float(expression))
        if expression.is_Symbol:
            return self._symbol(str(expression))
        result = size_arithmetic.apply(type(expression).__name__, [*map(self._translate, expression.args)], self.derive)
        if isinstance(result, Real) and any(part.is_Rational and not part.is_Integer for part in expression.args):
            raise Inexpressible  # sympy means the exact fraction
        return result

    def _symbol(self, name: str) -> Number:
        if (found := self._symbols.get(name)) is None:
            raise Refusal("a size depends on the data in a way that is not supported; give the result a fixed size")
        if not isinstance(found, _Held):
            return Ratio(found)
        if found.bounds is None:
            return Real(found.value)
        if found.size is None:
            found.size = self.measure(found.value, found.bounds, found.graph)
        return Ratio(found.size)


def _limits(bounds: Any) -> tuple[int, int | None]:
    low = max(int(bounds.lower), 0) if isinstance(bounds.lower, sympy.Integer) else 0
    return low, int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None
