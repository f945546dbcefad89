"""Tensors with arithmetic, for the rules that compose an op from several operators.

Each step uses a vector kernel if there is one for its function and dtype, and else a plain one.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import Any, TypeAlias, TypeVar

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Dim, DType, Expr, Node, Shape, Value
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_half
from delegate_xnnpack_like.lowerings.elementwise import COMPARISONS, FLOAT_OPS, INTEGER_OPS, emit_map, joint_shape
from delegate_xnnpack_like.lowerings.rules import INT64, MAX_RANK, Lowering, falls_back, is_tuned, resized

BOOL, FLOAT64 = np.dtype(np.bool_), np.dtype(np.float64)
Operand: TypeAlias = "Term | Dim | float"
_Composition = TypeVar("_Composition", bound=Callable[..., Any])


def _is_real(dtype: DType) -> bool:
    return dtype.kind == "f" or is_half(dtype)


def _binary(name: str, reflected: bool = False) -> Callable[["Term", Operand], "Term"]:
    return (lambda x, y: x.like(y).apply(name, x)) if reflected else lambda x, y: x.apply(name, y)


class Term:
    """Its methods add operators to the payload. A number or a size that meets a term takes that term's dtype."""

    def __init__(self, b: Builder, tensor: Tensor) -> None:
        self.b, self.tensor = b, tensor
        self.dtype, self.shape, self.rank = tensor.dtype, tensor.shape, len(tensor.shape)
        self.size: Dim = math.prod(self.shape)
        self.is_real = _is_real(self.dtype)

    def operator(
        self, kind: str, *others: "Term", shape: Sequence[Dim] | None = None, dtype: DType | None = None, **options: Any
    ) -> "Term":
        """Unless they are given, the result has this term's shape and dtype."""
        type_ = self.dtype if dtype is None else dtype, self.shape if shape is None else shape
        return Term(self.b, self.b.add(kind, [x.tensor for x in (self, *others)], *type_, **options))

    def like(self, x: Operand) -> "Term":
        return x if isinstance(x, Term) else constant(self.b, x, self.dtype)

    def astype(self, dtype: DType) -> "Term":
        if dtype == self.dtype:
            return self
        if not (is_tuned(self.dtype) and is_tuned(dtype)):
            return self.operator("Apply", dtype=dtype, function="copy")
        if self.is_real and dtype.itemsize == 1 and dtype != BOOL:  # so that bytes wrap
            return self.astype(INT64).astype(dtype)
        return Term(
            self.b, emit_map(self.b, "copy", [self.tensor], dtype, integers=not (self.is_real or _is_real(dtype)))
        )

    def widened(self) -> "Term":
        return self.astype(FLOAT32) if is_half(self.dtype) else self

    def bitcast(self, dtype: DType) -> "Term":
        last = [size * self.dtype.itemsize // dtype.itemsize for size in self.shape[-1:]]
        return self.operator("Bitcast", shape=(*self.shape[:-1], *last), dtype=dtype)

    def apply(self, name: str, *others: Operand, parameters: Sequence[float] = ()) -> "Term":
        return _elementwise(name, [self, *map(self.like, others)], parameters)

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __floordiv__, __mod__, __and__, __or__ = map(_binary, ("floor_divide", "remainder", "and", "or"))
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("lt", "le", "gt", "ge"))
    __rsub__, __rtruediv__ = _binary("sub", reflected=True), _binary("div", reflected=True)

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def clip(self, low: Operand, high: Operand) -> "Term":
        return self.apply("maximum", low).apply("minimum", high)

    def __matmul__(self, other: "Term") -> "Term":
        stack = joint_shape([self.shape[:-2], other.shape[:-2]])
        shape = (*stack, self.shape[-2], other.shape[-1])
        if len(shape) == MAX_RANK:  # the vector kernel needs one more axis
            left, right = (
                x.expand(*stack, *x.shape[-2:]).reshape(math.prod(stack), *x.shape[-2:]) for x in (self, other)
            )
            return (left @ right).reshape(*shape)
        if self.dtype == FLOAT32:
            return self.operator("MatMul", other, shape=shape)
        wide = FLOAT64 if self.is_real else INT64
        return self.astype(wide).operator("Multiply", other.astype(wide), shape=shape).astype(self.dtype)

    def reshape(self, *shape: Dim) -> "Term":
        return self if shape == self.shape else self.operator("Reshape", shape=shape)

    def flat(self) -> "Term":
        return self.reshape(self.size)

    def expand(self, *shape: Dim) -> "Term":
        return self if shape == self.shape else self.operator("Expand", shape=shape)

    def permute(self, *axes: int) -> "Term":
        return self.operator("Permute", shape=[self.shape[axis] for axis in axes], axes=axes)

    def moveaxis(self, source: int, target: int) -> "Term":
        axes = list(range(self.rank))
        axes.insert(target % self.rank, axes.pop(source))
        return self.permute(*axes)

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> "Term":
        shape = resized(self.shape, axis, size)
        return self.operator("Slice", shape=shape, axis=axis, start=self.b.size(start), step=step)

    def pad(self, axis: int, before: Dim, after: Dim, fill: float = 0) -> "Term":
        if before == 0 and after == 0:
            return self
        befores = [self.b.size(before if each == axis else 0) for each in range(self.rank)]
        shape = resized(self.shape, axis, before + self.shape[axis] + after)
        return self.operator("Pad", self.like(fill), shape=shape, before=befores)

    def unfold(self, axis: int, count: Dim, window: Dim, stride: int, dilation: int) -> "Term":
        """`count` windows along `axis`, whose elements are a new last axis."""
        shape = (*resized(self.shape, axis, count), window)
        return self.operator("Unfold", shape=shape, axis=axis, stride=stride, dilation=dilation)

    def take(self, axis: int, indices: "Term") -> "Term":
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.operator("Take", indices, shape=shape, axis=axis)

    def gather(self, axis: int, indices: "Term") -> "Term":
        return self.operator("Gather", indices, shape=indices.shape, axis=axis)

    def scatter(self, function: str, axis: int, indices: "Term", values: "Term", axes: int = 1) -> "Term":
        """The indices and the values broadcast."""
        shape = joint_shape([indices.shape, values.shape])
        operands = indices.expand(*shape), values.expand(*shape)
        return self.operator("Scatter", *operands, function=function, axis=axis, axes=axes)

    def fold(self, function: str, axis: int, count: Dim = 1, locates: bool = False, **options: Any) -> "Term":
        shape, dtype = resized(self.shape, axis, count), INT64 if locates else self.dtype
        return self.operator("Fold", shape=shape, dtype=dtype, function=function, axis=axis, locates=locates, **options)

    def scan(self, function: str, axis: int, locates: bool = False) -> "Term":
        return self.fold(function, axis, self.shape[axis], locates, span="running")

    def reduce(self, function: str, axes: Collection[int], may_be_empty: bool = True) -> "Term":
        """The axes stay, with size 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        if self.dtype == FLOAT32 and function in ("add", "maximum", "minimum"):
            return self.operator("Reduce", shape=shape, op=function, axes=[*axes], may_be_empty=may_be_empty)
        runs = [(reduced, [*run]) for reduced, run in groupby(range(self.rank), axes.__contains__)]
        x = self.reshape(*(math.prod(self.shape[axis] for axis in run) for _, run in runs))
        for axis in [axis for axis, (reduced, _) in enumerate(runs) if reduced]:
            x = x.fold(function, axis, may_be_empty=may_be_empty)
        return x.reshape(*shape)

    def total(self, function: str = "add") -> "Term":
        return self.reduce(function, range(self.rank)).reshape()

    def sort(self, axis: int, descending: bool = False, count: Dim | None = None) -> tuple["Term", "Term"]:
        shape = self.shape if count is None else resized(self.shape, axis, count)
        types = (self.dtype, shape), (INT64, shape)
        values, order = self.b.add_several("Sort", [self.tensor], types, axis=axis, descending=descending)
        return Term(self.b, values), Term(self.b, order)

    def checked(self, condition: "Term", message: str, *numbers: "Term") -> "Term":
        """The same, but the call fails unless the condition holds everywhere. The numbers replace "{}"."""
        return self.operator("Check", condition, *numbers, message=message)


def _elementwise(name: str, operands: Sequence[Term], parameters: Sequence[float] = ()) -> Term:
    x = operands[-1]
    dtype = BOOL if name in COMPARISONS.split() else x.dtype
    if is_tuned(x.dtype) and name in (FLOAT_OPS if x.is_real else INTEGER_OPS) and not any(map(math.isnan, parameters)):
        tensors = [each.tensor for each in operands]
        return Term(x.b, emit_map(x.b, name, tensors, dtype, integers=not x.is_real, parameters=parameters or None))
    shape: Shape = tuple(joint_shape([each.shape for each in operands]))
    options = {"function": name, "parameters": parameters or None}
    return operands[0].operator("Apply", *operands[1:], shape=shape, dtype=dtype, **options)


def term(b: Builder, value: Value) -> Term:
    """Its stored elements, whatever they stand for."""
    return Term(b, b.tensor(value))


def constant(b: Builder, data: Any, dtype: DType) -> Term:
    """Of numbers, or of a size."""
    if isinstance(data, Expr):
        return Term(b, b.add("Count", [], INT64, (), first=b.size(data))).astype(dtype)
    return Term(b, b.constant(np.asarray(data).astype(dtype, copy=False)))


def arange(b: Builder, size: Dim, dtype: DType = INT64) -> Term:
    return Term(b, b.add("Count", [], INT64, (size,), first=b.size(0))).astype(dtype)


def where(condition: Term, x: Operand, y: Operand) -> Term:
    """If both are numbers, the result is int64."""
    model = x if isinstance(x, Term) else y if isinstance(y, Term) else constant(condition.b, x, INT64)
    return _elementwise("where", [condition, model.like(x), model.like(y)])


def concat(axis: int, *parts: Term) -> Term:
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0].operator("Concat", *parts[1:], shape=shape, axis=axis)


def composes(*names: str, widens: bool = True) -> Callable[[_Composition], _Composition]:
    """Makes a fallback of a function on terms, which takes the op and its operands, or a routine's arguments.

    If it `widens`, 16-bit floats arrive as float32. The results get the node's dtypes and shapes.
    """

    def register(function: _Composition) -> _Composition:
        def lower(b: Builder, chain: Chain) -> dict[Value, Tensor]:
            node, op = chain.head, chain.head.op
            operands = [term(b, value).widened() if widens else term(b, value) for value in node.inputs]
            results = function(*op.filled(operands)) if isinstance(op, ops.Routine) else function(op, *operands)
            pairs = zip(node.outputs, results if isinstance(results, tuple) else (results,), strict=False)
            return {value: x.astype(value.dtype).reshape(*value.shape).tensor for value, x in pairs}

        @falls_back(*names)
        def rule(node: Node) -> Lowering | Decline:
            return lower

        return function

    return register
