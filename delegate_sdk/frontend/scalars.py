"""Python arithmetic on numbers that are known only at run time, such as `.item()` or math.sqrt(x.shape[-1]).

Such a number is a size if it is an integer that follows from sizes. Otherwise it is a 0-d tensor of the dtype that
holds its Python type.
"""

import contextlib
import functools
from typing import Any

import torch

from delegate_sdk import ops
from delegate_sdk.frontend import size_arithmetic
from delegate_sdk.frontend.builder import Builder, Operand
from delegate_sdk.frontend.size_arithmetic import Inexpressible, Number, Ratio
from delegate_sdk.frontend.sizes import Sizes
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Expr, Graph, TensorType, Value
from delegate_sdk.ir.types import BOOL, FLOAT64, INT64, is_float

NUMBER_DTYPES = {torch.SymBool: BOOL, torch.SymInt: INT64, torch.SymFloat: FLOAT64}
_SAME_NAME = """add sub mul pow neg abs eq ne lt le gt ge and or xor not floor ceil trunc round
    sqrt sin cos tan sinh cosh tanh asin acos atan log2"""
# The Python function's name, less any "sym_" and underscores: core op
_FUNCTIONS = {
    **{name: name for name in _SAME_NAME.split()},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "max": "maximum",
    "min": "minimum",
    "lshift": "shift_left",
    "rshift": "shift_right",
}
_CASTS = ("float", "int", "pos")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_PYTHON_DTYPES = {bool: BOOL, int: INT64, float: FLOAT64}
_LOGIC = {"and_": "And", "or_": "Or"}
# A stride or an offset that depends on the data. Export only asserts on those, and no result of ours depends on them.
LAYOUT = object()


class Numbers:
    """Converts the nodes of one graph that give a Python number."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self._graph, self._sizes = graph, sizes
        self._of_sizes: dict[Value, Number] = {}  # the floats that follow from sizes alone

    def convert(self, node: Any, operands: list[Any]) -> Any:
        example, sizes = node.meta.get("val"), self._sizes
        name = getattr(node.target, "_opname", None) or node.target.__name__
        if type(example) not in (*NUMBER_DTYPES, *_PYTHON_DTYPES):
            raise Refusal("this Python-level operation is not supported")
        if name in ("sym_stride", "sym_storage_offset"):
            return LAYOUT if sizes.is_open(example) else sizes.dim(example)
        if name in ("sym_size", "sym_numel"):
            size = operands[0].shape[operands[1]] if name == "sym_size" else operands[0].type.size
            return size if sizes.is_from_data(size) else sizes.dim(example)
        operands = [x for x in (operands[0] if name == "sym_sum" else operands) if x is not None]  # round(x, None)
        if any(operand is LAYOUT for operand in operands):
            return LAYOUT
        # PyTorch simplifies by what it has asserted about the data, so those assertions need the real operands.
        plain = not any(isinstance(x, Value | float) or sizes.is_from_data(x) for x in operands)
        if type(example) in _PYTHON_DTYPES and not any(isinstance(x, Value) or sizes.is_from_data(x) for x in operands):
            return example
        if plain and not isinstance(example, torch.SymFloat):
            with contextlib.suppress(Refusal):
                return sizes.dim(example)
        number = self._from_sizes(name, operands, example)
        if number is not None and not isinstance(example, torch.SymFloat | float):
            with contextlib.suppress(Inexpressible):
                sizes.equate(example, number.whole)
                return number.whole
        result = compute(self._graph, name, operands, example)
        if number is not None:
            self._of_sizes[result] = number
        return result

    def _from_sizes(self, name: str, operands: list[Any], example: Any) -> Number | None:
        if not all(x in self._of_sizes for x in operands if isinstance(x, Value)):
            return None
        name = _LOGIC.get(name, name) if isinstance(example, torch.SymBool | bool) else name
        with contextlib.suppress(Inexpressible):
            numbers = [self._number(operand) for operand in operands]
            return size_arithmetic.apply("add" if name == "sym_sum" else name, numbers, self._sizes.derive)
        return None

    def _number(self, operand: Any) -> Number:
        if isinstance(operand, Value):
            return self._of_sizes[operand]
        return Ratio(operand) if isinstance(operand, Expr) else size_arithmetic.number(operand)


def compute(graph: Graph, function: str, operands: list[Operand], result: Any) -> Value:
    dtype, name = (NUMBER_DTYPES | _PYTHON_DTYPES)[type(result)], function.strip("_").removeprefix("sym_")
    b = Builder(graph, [TensorType(dtype, ())], [])
    real = dtype == FLOAT64 or any(is_float(x.dtype) if isinstance(x, Value) else type(x) is float for x in operands)
    if name in _CASTS or (name in _ROUNDINGS and not real and len(operands) == 1):
        return b.cast(operands[0], dtype)
    if name == "sum":
        return functools.reduce(lambda x, y: b.apply("add", x, y), operands[1:], b.cast(operands[0], dtype))
    if name == "ite":
        return b.add(ops.Where(), b.cast(operands[0], BOOL), *(b.cast(x, dtype) for x in operands[1:]))
    if name not in _FUNCTIONS or (name == "round" and len(operands) > 1):
        raise Refusal("this Python function is not supported on run-time numbers; apply it to a tensor")
    working = FLOAT64 if real else dtype if name in ("and", "or", "xor", "not") else INT64
    return b.cast(b.apply(_FUNCTIONS[name], *operands, dtype=working), dtype)
