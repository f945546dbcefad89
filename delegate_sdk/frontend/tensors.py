"""torch's dtypes, sizes and tensors, in our terms."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from delegate_sdk.ir import Array, Dim, DType, TensorType, dims
from delegate_sdk.ir.types import BFLOAT16, DTYPES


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


def _folded(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Dim]:
    return lambda *args: functools.reduce(function, args)


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or exponent < 0:
        raise Refusal("a size is raised to a negative or variable power")
    return dims.product([base] * exponent)


# By the class name of a sympy expression.
_SIZE_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "And": _folded(dims.minimum),
    "Or": _folded(dims.maximum),
    "Not": lambda a: 1 - a,
    "Min": _folded(dims.minimum),
    "Max": _folded(dims.maximum),
    "Identity": lambda a: a,
    "Abs": lambda a: dims.maximum(a, -a),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Equality": lambda a, b: dims.apply("eq", a, b),
    "Unequality": lambda a, b: 1 - dims.apply("eq", a, b),
    "LessThan": lambda a, b: dims.apply("le", a, b),
    "GreaterThan": lambda a, b: dims.apply("le", b, a),
    "StrictLessThan": lambda a, b: dims.apply("le", a + 1, b),
    "StrictGreaterThan": lambda a, b: dims.apply("le", b + 1, a),
}


class Sizes:
    """Translates one exported program's symbolic sizes. Only those that its inputs' shapes fix are known."""

    def __init__(self, exported: Any) -> None:
        self._ranges = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
        self._symbols: dict[str, Dim] = {}
        self._names: set[str] = set()

    def declare(self, size: Any, fallback_name: str) -> None:
        """Names the symbols in an input's size: as the user's Dim did, if torch remembers."""
        if not isinstance(size, torch.SymInt):
            return
        environment = size.node.shape_env
        for symbol in size.node.expr.free_symbols:
            if str(symbol) in self._symbols:
                continue
            sources = environment.var_to_sources.get(symbol, []) if size.node.expr.is_Symbol else []
            given = (environment.source_name_to_debug_name.get(source.name) for source in sources)
            name = next((n for n in given if n and n.isidentifier() and n not in self._names), fallback_name)
            bounds = self._ranges.get(str(symbol)) or environment.var_to_range[symbol]
            low = int(bounds.lower) if isinstance(bounds.lower, sympy.Integer) else 0
            high = int(bounds.upper) if isinstance(bounds.upper, sympy.Integer) else None
            # Dim.AUTO is recorded as "2 or more", yet PyTorch runs the program on a size of 1, as users expect.
            self._symbols[str(symbol)] = dims.symbol(name, 1 if (low, high) == (2, None) else low, high)
            self._names.add(name)

    def dim(self, size: Any) -> Dim:
        return self._translate(size.node.expr) if isinstance(size, torch.SymInt | torch.SymBool) else int(size)

    def type(self, tensor: Any) -> TensorType:
        if tensor.layout != torch.strided:
            raise Refusal("sparse tensors are not supported")
        return TensorType(to_dtype(tensor.dtype), tuple(map(self.dim, tensor.shape)))

    def _translate(self, expression: Any) -> Dim:
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Symbol:
            if str(expression) not in self._symbols:
                raise Refusal("a size depends on the data; use a fixed-size form, such as a mask with torch.where")
            return self._symbols[str(expression)]
        function = _SIZE_FUNCTIONS.get(type(expression).__name__)
        if function is None:
            raise Refusal(f"the size {expression} is not integer arithmetic; compute it with + - * // %")
        return function(*map(self._translate, expression.args))
