"""Ops that make a tensor from sizes alone."""

from typing import Any

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import INT64, TensorType
from delegate_sdk.ops.registry import register


@register
class Arange(Op):
    """0, 1, ... size - 1, as int64."""

    name = "arange"
    size: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.size,))

    def evaluate(self) -> Any:
        return np.arange(self.size)  # type: ignore[arg-type]


@register
class Size(Op):
    """A size, as a 0-d int64 tensor."""

    name = "size"
    value: Dim

    def infer(self) -> TensorType:
        return TensorType(INT64, ())

    def evaluate(self) -> Any:
        return self.value
