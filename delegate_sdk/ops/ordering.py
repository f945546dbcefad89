"""Ops that rank elements. NaN counts as the largest, and of equal elements the first comes first."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import INT64, Array, TensorType, require
from delegate_sdk.ops.movement import resized
from delegate_sdk.ops.registry import check_axes, register


@register
class Sort(Op):
    """The sorted elements, and the indices that they had."""

    name = "sort"
    axis: int
    descending: bool = False

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        check_axes(x, self.axis)
        return x, x.with_dtype(INT64)

    def evaluate(self, x: Array) -> Any:
        order = np.argsort(np.flip(x, self.axis) if self.descending else x, self.axis, stable=True)
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(order, self.axis)
        return np.take_along_axis(x, order, self.axis), order


class _Position(Op):
    """The index of the extreme element, or of the first NaN. `axis` stays, with size 1."""

    function: ClassVar[Callable[..., Any]]
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        require(x.shape[self.axis] != 0, "the axis is empty")
        return TensorType(INT64, resized(x.shape, self.axis, 1))

    def evaluate(self, x: Array) -> Any:
        return type(self).function(x, self.axis, keepdims=True)


for _name, _function in {"argmax": np.argmax, "argmin": np.argmin}.items():
    register(type(_name, (_Position,), {"name": _name, "function": _function}))
