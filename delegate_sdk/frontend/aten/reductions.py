"""Overloads that work along axes."""

from collections.abc import Callable, Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, axis_of, converts
from delegate_sdk.ir import Op, Value

# core op: overloads that take (x, axes, ...), where no axes means all
_REDUCTIONS = {
    "sum": "sum sum.dim_IntList",
    "mean": "mean mean.dim",
    "prod": "prod prod.dim_int",
    "max": "amax max",
    "min": "amin min",
}
_ALONG_AXIS: dict[Callable[[int], Op], str] = {
    ops.Softmax: "softmax.int _softmax",
    ops.LogSoftmax: "log_softmax.int _log_softmax",
    ops.CumSum: "cumsum",
}


def axes_of(x: Value, axes: int | Sequence[int] | None) -> tuple[int, ...]:
    chosen = [axes] if isinstance(axes, int) else axes or range(x.type.rank)
    return tuple(sorted(axis_of(x, axis) for axis in chosen)) if x.type.rank else ()


def _reduction(name: str) -> Converter:
    def convert(b: Builder, x: Value, axes: int | Sequence[int] | None = None, *_: Any) -> Value:
        return b.reshape(ops.reduce(b.graph, name, b.cast(x, b.result.dtype), axes_of(x, axes)), b.result.shape)

    return convert


def _along_axis(make: Callable[[int], Op]) -> Converter:
    def convert(b: Builder, x: Value, axis: int, *_: Any) -> Value:
        return b.reshape(b.add(make(axis_of(x, axis)), b.reshape(b.cast(x, b.result.dtype), x.shape or (1,))), x.shape)

    return convert


for _name, _overloads in _REDUCTIONS.items():
    converts(*_overloads.split())(_reduction(_name))
for _make, _overloads in _ALONG_AXIS.items():
    converts(*_overloads.split())(_along_axis(_make))
