"""What a converter builds one ATen node's meaning with, and the table of converters."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from delegate_sdk import ops
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, DType, Expr, Graph, Op, TensorType, Value
from delegate_sdk.ir.dims import Bounds
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.op import holds
from delegate_sdk.ir.types import FLOAT16, FLOAT32
from delegate_sdk.ops.routine import OPERAND

# A tensor, or a number. A number that is known only at run time is an Expr, or a 0-d Value.
Operand: TypeAlias = Value | Expr | bool | int | float
# convert(builder, *positional arguments with defaults filled in, **keyword-only arguments) -> a value or several.
# It may leave out last results that only training reads; a program that reads one is refused.
# NotImplemented asks for PyTorch's decomposition instead.
Converter: TypeAlias = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
SIZED_BY_DATA: set[str] = set()  # the converters that work out such sizes
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*names: str, sized_by_data: bool = False) -> Callable[[_Converter], _Converter]:
    """Registers a converter for overloads, such as "add.Tensor", "relu" (.default) or "torchao::quantize_affine"."""

    def register(converter: _Converter) -> _Converter:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            assert qualified not in CONVERTERS, name
            CONVERTERS[qualified] = converter
            if sized_by_data:
                SIZED_BY_DATA.add(qualified)
        return converter

    return register


class Surroundings(Protocol):
    """What a converter may ask of the method or the body that it adds to."""

    def dim(self, size: Any) -> Dim:
        """Translates a size of one of the examples."""

    def is_from_data(self, size: object) -> bool: ...

    def measure(self, count: Value, bounds: Bounds = ...) -> Dim:
        """A new dimension, which gets the value of an integer scalar when that has been computed."""

    def assume(self, condition: Value | Dim, text: str) -> None:
        """Has each call check a condition."""

    def generator(self) -> Value:
        """The operand for one `ops.Random`."""


class Builder:
    """`results` are the types that PyTorch gives the node, which settle promotion and most shapes.

    A converter's results are cast to those dtypes afterwards, so it may compute in wider ones.
    If it is a result's size that the node reads from the data, `results` is empty.
    """

    around: Surroundings

    def __init__(self, graph: Graph, results: Sequence[TensorType], examples: Sequence[Any]) -> None:
        self.graph, self.results = graph, results
        self.examples = examples  # the positional arguments as PyTorch saw them: fake tensors and numbers

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def dim(self, size: Any) -> Dim:
        return self.around.dim(size)

    @property
    def wide(self) -> DType:
        """The dtype in which PyTorch computes the result."""
        return widened(self.result.dtype)

    def add(self, op: Op, *inputs: Value) -> Value:
        if holds(tuple(op.attributes.values()), Value):
            raise Refusal("an argument that must be a constant or a size is computed from data; make it a constant")
        return self.graph.add(op, *inputs)

    def routine(self, function: str, *arguments: Any, count: int | None = None) -> list[Value]:
        """A function of `ops.routines`, which gives all the results, or the first `count`."""
        operands = []

        def template(argument: Any) -> Any:
            if isinstance(argument, Value):
                operands.append(argument)
                return OPERAND
            return tuple(map(template, argument)) if isinstance(argument, list | tuple) else argument

        results = self.results[:count]
        op = ops.Routine(function, template(arguments), (*(t.dtype for t in results),), (*(t.shape for t in results),))
        return list(self.graph.add_node(op, operands).outputs)

    def cast(self, x: Operand, dtype: DType) -> Value:
        if isinstance(x, Expr):
            x = self.add(ops.Size(x))
        if not isinstance(x, Value):
            with np.errstate(all="ignore"):  # numbers wrap and overflow, as in PyTorch
                return self.graph.constant(np.asarray(x).astype(dtype))
        return x if x.dtype == dtype else self.add(ops.Convert(dtype), x)

    def apply(self, name: str, *operands: Operand, dtype: DType | None = None) -> Value:
        """The elementwise op `name` on operands cast to `dtype`: by default, the first tensor's."""
        dtype = dtype or next(x.dtype for x in operands if isinstance(x, Value))
        return self.add(ops.OPS[name](), *(self.cast(x, dtype) for x in operands))

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.add(ops.Reshape(tuple(shape)), x)

    def expand(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.add(ops.Expand(tuple(shape)), x)

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == sorted(axes) else self.add(ops.Permute(tuple(axes)), x)

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
        return self.expand(self.cast(fill, dtype), shape)

    def vector(self, given: Value | None, shape: Sequence[Dim], default: float, dtype: DType) -> Value:
        """An optional weight or bias, made explicit."""
        if given is not None:
            return self.cast(given, dtype)
        static = TensorType(dtype, tuple(shape))
        return (
            self.graph.constant(np.full(static.static_shape, default, dtype))
            if static.is_static
            else self.full(shape, default, dtype)
        )


def widened(dtype: DType) -> DType:
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def axis_of(x: Value, axis: int) -> int:
    """A non-negative axis. PyTorch lets a 0-d tensor have axis 0 or -1."""
    return axis % max(x.type.rank, 1)


def per_axis(given: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A stride, padding or the like, which may be given once for all spatial axes."""
    values = (given,) if isinstance(given, int) else tuple(given)
    if not all(isinstance(value, int) for value in values):
        raise Refusal("a window size, stride or padding varies at run time; make it a constant")
    return values * count if len(values) == 1 else values
