"""Ops on corresponding elements. Operands broadcast, and share one dtype."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.ir.graph import Graph, Node, Value
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import BOOL, INT64, Array, DType, TensorType, broadcast_shapes, is_float, require
from delegate_sdk.ops import special
from delegate_sdk.ops.registry import ROWS, common_dtype, find_op, register


class Elementwise(Op):
    elementwise = True
    arity: ClassVar[int] = 1
    kinds: ClassVar[str] = "f"  # numpy's letters for the dtypes it takes
    predicate: ClassVar[bool] = False

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) == self.arity, f"it has {self.arity} operands")
        dtype = common_dtype(*operands, kinds=self.kinds)
        return TensorType(BOOL if self.predicate else dtype, broadcast_shapes(*(t.shape for t in operands)))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x: Array) -> Any:
    return np.clip(x + 3, 0, 6) / 6


def _divisor(b: Array) -> Array:
    if b.dtype.kind != "f" and not b.all():
        raise InputError("an integer is divided by zero")
    return b


def _trunc_divide(a: Array, b: Array) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, _divisor(b))) // b


def _pow(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


# (operands, dtype kinds, gives bool): {name: meaning}
_TABLE: dict[tuple[int, str, bool], dict[str, Callable[..., Any]]] = {
    (1, "f", False): {
        "sigmoid": _sigmoid,
        "silu": lambda x: x * _sigmoid(x),
        "hardsigmoid": _hardsigmoid,
        "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
        "gelu": lambda x: x * 0.5 * (1 + special.erf(x * math.sqrt(0.5))),
        "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
        "tanh": np.tanh,
        "erf": special.erf,
        "erfc": special.erfc,
        "exp": np.exp,
        "log": np.log,
        "sqrt": np.sqrt,
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "reciprocal": np.reciprocal,
        "sin": np.sin,
        "cos": np.cos,
        "floor": np.floor,
        "ceil": np.ceil,
        "round": np.rint,
        "trunc": np.trunc,
        **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "exp2", "expm1", "log2", "log10", "log1p")},
        **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    },
    (1, "iuf", False): {"relu": lambda x: np.maximum(x, 0), "abs": np.abs, "neg": np.negative},
    (1, "biu", False): {"not": np.invert},
    (2, "f", False): {"div": np.divide, "atan2": np.arctan2, "hypot": np.hypot, "copysign": np.copysign},
    (2, "iu", False): {"shift_left": np.left_shift, "shift_right": np.right_shift, "gcd": np.gcd},
    (2, "biuf", False): {"add": np.add, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum},
    (2, "iuf", False): {
        "sub": np.subtract,
        "pow": _pow,
        "floor_divide": lambda a, b: np.floor_divide(a, _divisor(b)),
        "trunc_divide": _trunc_divide,
        "remainder": lambda a, b: np.remainder(a, _divisor(b)),
        "fmod": lambda a, b: np.fmod(a, _divisor(b)),
    },
    (2, "biu", False): {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    (2, "biuf", True): {
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    },
}


def _define(name: str, meaning: Callable[..., Any], arity: int, kinds: str, predicate: bool) -> type[Op]:
    members = {"name": name, "arity": arity, "kinds": kinds, "predicate": predicate}
    return type(name, (Elementwise,), {**members, "evaluate": staticmethod(meaning)})


ROWS.update({name: partial(_define, name, row, *key) for key, rows in _TABLE.items() for name, row in rows.items()})


def elementwise(graph: Graph, name: str, *operands: Value | float) -> Value:
    """Adds the op called `name`, which has no attributes. Numbers become constants of the tensors' dtype."""
    dtype = next(x.type.real.dtype for x in operands if isinstance(x, Value))
    if (definition := find_op(name)) is None:
        raise GraphError(f"there is no op {name!r}; the ops are the keys of delegate_sdk.ops.OPS")
    return graph.add(definition(), *(x if isinstance(x, Value) else graph.constant(x, dtype) for x in operands))


@register
class Clamp(Elementwise):
    """min(max(x, low), high); NaN passes through."""

    name = "clamp"
    low: float = -math.inf
    high: float = math.inf

    def evaluate(self, x: Array) -> Any:
        return np.minimum(np.maximum(x, self.low), self.high)


@register
class LeakyRelu(Elementwise):
    name = "leaky_relu"
    slope: float = 0.01

    def evaluate(self, x: Array) -> Any:
        return np.where(x > 0, x, x * self.slope)


@register
class Elu(Elementwise):
    name = "elu"
    alpha: float = 1.0
    scale: float = 1.0
    input_scale: float = 1.0

    def evaluate(self, x: Array) -> Any:
        return np.where(x > 0, x * self.scale, np.expm1(x * self.input_scale) * (self.alpha * self.scale))


@register
class Where(Op):
    name = "where"
    elementwise = True

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        common_dtype(condition, kinds="b")
        return TensorType(common_dtype(a, b), broadcast_shapes(condition.shape, a.shape, b.shape))

    def evaluate(self, condition: Array, a: Array, b: Array) -> Any:
        return np.where(condition, a, b)


@register
class Convert(Op):
    """A cast. Floats round to nearest even, and truncate toward zero on the way to integers."""

    name = "convert"
    elementwise = True
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def kernel(self, node: Node) -> Kernel:
        source, target = node.inputs[0].type, node.output.type
        # C leaves a negative float's cast to an unsigned type undefined; PyTorch goes through int64.
        wraps = is_float(source.real.dtype) and self.dtype.kind in "iu" and self.dtype.itemsize < 4
        return lambda x: [to_stored(to_real(x, source).astype(INT64) if wraps else to_real(x, source), target)]
