"""Ops along axes."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from delegate_sdk.ir.graph import Graph, Value
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT64, Array, TensorType, require
from delegate_sdk.ops.elementwise import elementwise
from delegate_sdk.ops.registry import OPS, check_axes, common_dtype, register


class Reduction(Op):
    """Reduces `axes`, which stay in the result with size 1."""

    kinds: ClassVar[str]
    function: ClassVar[Callable[..., Any]]
    needs_elements: ClassVar[bool] = False
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, *self.axes)
        require(not self.needs_elements or all(x.shape[axis] != 0 for axis in self.axes), "an axis is empty")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(common_dtype(x, kinds=self.kinds), shape)

    def evaluate(self, x: Array) -> Any:
        return type(self).function(x, axis=self.axes, keepdims=True)


def _sum(x: Array, **how: Any) -> Any:
    # numpy sums pairwise only along the last axis; elsewhere float32 would lose digits that PyTorch keeps.
    return np.sum(x, dtype=FLOAT64 if x.dtype.kind == "f" else x.dtype, **how)


def _mean(x: Array, **how: Any) -> Any:
    return _sum(x, **how) / np.prod([x.shape[axis] for axis in how["axis"]], dtype=FLOAT64)


# name: (meaning, dtype kinds, undefined on an empty axis)
_TABLE: dict[str, tuple[Callable[..., Any], str, bool]] = {
    "sum": (_sum, "iuf", False),
    "mean": (_mean, "f", False),
    "prod": (np.prod, "iuf", False),
    "max": (np.max, "biuf", True),
    "min": (np.min, "biuf", True),
    "any": (np.any, "b", False),
    "all": (np.all, "b", False),
}

for _name, (_function, _kinds, _needs) in _TABLE.items():
    register(
        type(_name, (Reduction,), {"name": _name, "function": _function, "kinds": _kinds, "needs_elements": _needs})
    )


def reduce(graph: Graph, name: str, x: Value, axes: tuple[int, ...]) -> Value:
    return graph.add(OPS[name](axes), x)


class _AlongAxis(Op):
    kinds: ClassVar[str] = "f"
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        return x.with_dtype(common_dtype(x, kinds=self.kinds))


@register
class CumSum(_AlongAxis):
    name = "cumsum"
    kinds = "iuf"

    def evaluate(self, x: Array) -> Any:
        return np.cumsum(x, self.axis, FLOAT64 if x.dtype.kind == "f" else x.dtype)


@register
class Softmax(_AlongAxis):
    name = "softmax"

    def evaluate(self, x: Array) -> Any:
        powers = np.exp(x - x.max(self.axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(self.axis, keepdims=True)

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.shape[self.axis] == 0:
            return None
        powers = elementwise(graph, "exp", elementwise(graph, "sub", x, reduce(graph, "max", x, (self.axis,))))
        return elementwise(graph, "div", powers, reduce(graph, "sum", powers, (self.axis,)))


@register
class LogSoftmax(_AlongAxis):
    name = "log_softmax"

    def evaluate(self, x: Array) -> Any:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        (x,) = inputs
        if x.shape[self.axis] == 0:
            return None
        shifted = elementwise(graph, "sub", x, reduce(graph, "max", x, (self.axis,)))
        total = reduce(graph, "sum", elementwise(graph, "exp", shifted), (self.axis,))
        return elementwise(graph, "sub", shifted, elementwise(graph, "log", total))
