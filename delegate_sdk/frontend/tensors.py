"""torch's dtypes, sizes and tensors, in our terms."""

from typing import Any

import sympy
import torch

from delegate_sdk.frontend import size_arithmetic
from delegate_sdk.frontend.size_arithmetic import Inexpressible, Ratio
from delegate_sdk.ir import Array, Dim, DType, TensorType, dims
from delegate_sdk.ir.dtypes import BFLOAT16, DTYPES
from delegate_sdk.ir.signature import Guard


class Refusal(Exception):
    """Why one node cannot be imported. The importer collects these into one UnsupportedError."""


def to_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Refusal(f"the dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def to_array(tensor: Any) -> Array:
    """Shares the tensor's memory if it is on the CPU."""
    dtype = to_dtype(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Refusal("the tensor is sparse, or has no data; export the model with dense, loaded weights")
    plain = tensor.detach().cpu().resolve_neg()
    array: Array = plain.view(torch.int16).numpy().view(BFLOAT16) if dtype == BFLOAT16 else plain.numpy()
    return array


class Sizes:
    """Translates one exported program's symbolic sizes. Only those that its inputs' shapes fix are known."""

    def __init__(self, exported: Any) -> None:
        self._ranges = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
        self._symbols: dict[str, Dim] = {}
        self._names: set[str] = set()
        self._known: dict[Any, Dim] = {}
        self.examples: dict[str, int] = {}  # a typical value of each named dimension
        self.cautions: list[Guard] = []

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
            name = named or fallback_name
            while name in self._names:
                name += "_"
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
            self._names.add(name)
            example = max(int(environment.backed_var_to_val.get(symbol, 8)), low)
            self.examples[name] = example if high is None else min(example, high)

    def dim(self, size: Any) -> Dim:
        if not isinstance(size, torch.SymInt | torch.SymBool):
            return int(size)
        expression = size.node.expr
        if expression not in self._known:
            try:
                self._known[expression] = self._translate(expression).whole
            except Inexpressible:
                raise Refusal(f"the size {expression} is not integer arithmetic; compute it with + - * // %") from None
        return self._known[expression]

    def type(self, tensor: Any) -> TensorType:
        if tensor.layout != torch.strided:
            raise Refusal("sparse tensors are not supported")
        return TensorType(to_dtype(tensor.dtype), tuple(map(self.dim, tensor.shape)))

    def _translate(self, expression: Any) -> Ratio:
        if expression in (sympy.true, sympy.false):
            return Ratio(int(bool(expression)))
        if expression.is_Rational:
            return Ratio(int(expression.p), int(expression.q))
        if expression.is_Float:
            return size_arithmetic.number(float(expression))
        if expression.is_Symbol:
            if str(expression) not in self._symbols:
                raise Refusal("a size depends on the data; use a fixed-size form, such as a mask with torch.where")
            return Ratio(self._symbols[str(expression)])
        return size_arithmetic.apply(type(expression).__name__, *map(self._translate, expression.args))


def _limits(bounds: Any) -> tuple[int, int | None]:
    low = max(int(bounds.lower), 0) if isinstance(bounds.lower, sympy.Integer) else 0
    return low, int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None
