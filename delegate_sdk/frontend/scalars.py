"""Python arithmetic on numbers that are known only at run time, such as `.item()` or math.sqrt(x.shape[-1]).

Each such number is a 0-d tensor of the dtype that holds its Python type.
"""

from typing import Any

import torch

from delegate_sdk.frontend.builder import Builder, Operand
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Graph, TensorType, Value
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


def compute(graph: Graph, function: Any, operands: list[Operand], result: Any) -> Value:
    dtype, name = NUMBER_DTYPES[type(result)], function.__name__.strip("_").removeprefix("sym_")
    b = Builder(graph, [TensorType(dtype, ())], [])
    real = dtype == FLOAT64 or any(is_float(x.dtype) if isinstance(x, Value) else type(x) is float for x in operands)
    if name in _CASTS or (name in _ROUNDINGS and not real and len(operands) == 1):
        return b.cast(operands[0], dtype)
    if name not in _FUNCTIONS or (name == "round" and len(operands) > 1):
        raise Refusal("this Python function is not supported on run-time numbers; apply it to a tensor")
    working = FLOAT64 if real else dtype if name in ("and", "or", "xor", "not") else INT64
    return b.cast(b.apply(_FUNCTIONS[name], *operands, dtype=working), dtype)
