"""Overloads that work along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, axis_of, converts
from delegate_sdk.ir import Op, TensorType, Value, dims
from delegate_sdk.ir.types import BOOL, INT64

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
        x = b.cast(x, b.result.dtype)
        function = {"sum": "any", "prod": "all"}.get(name, name) if x.dtype == BOOL else name
        return b.reshape(ops.reduce(b.graph, function, x, axes_of(x, axes)), b.result.shape)

    return convert


def _along_axis(make: Callable[[int], Op]) -> Converter:
    def convert(b: Builder, x: Value, axis: int, *_: Any) -> Value:
        return b.reshape(b.add(make(axis_of(x, axis)), b.reshape(b.cast(x, b.result.dtype), x.shape or (1,))), x.shape)

    return convert


for _name, _overloads in _REDUCTIONS.items():
    converts(*_overloads.split())(_reduction(_name))
for _make, _overloads in _ALONG_AXIS.items():
    converts(*_overloads.split())(_along_axis(_make))


def _truth(name: str) -> Converter:
    def convert(b: Builder, x: Value, axes: int | Sequence[int] | None = None, *_: Any) -> Value:
        chosen = () if axes in ([], ()) else axes_of(x, axes)  # unlike elsewhere, no axes means none
        return b.reshape(ops.reduce(b.graph, name, b.cast(x, BOOL), chosen), b.result.shape)

    return convert


for _name in ("any", "all"):
    converts(_name, f"{_name}.dim", f"{_name}.dims")(_truth(_name))


def _variance(root: bool) -> Converter:
    def convert(b: Builder, x: Value, axes: Sequence[int] | None, correction: float | None, **_: Any) -> list[Value]:
        chosen, x = axes_of(x, axes), b.cast(x, b.wide)
        mean = ops.reduce(b.graph, "mean", x, chosen)
        centered = b.apply("sub", x, mean)
        count = dims.product(x.shape[axis] for axis in chosen)
        freedom = b.apply("maximum", b.apply("sub", count, 1 if correction is None else correction, dtype=b.wide), 0)
        spread = b.apply("div", ops.reduce(b.graph, "sum", b.apply("mul", centered, centered), chosen), freedom)
        return [b.reshape(part, b.result.shape) for part in (b.apply("sqrt", spread) if root else spread, mean)]

    return convert


for _name in ("var", "std"):
    converts(f"{_name}.correction", f"{_name}_mean.correction")(_variance(root=_name == "std"))


@converts("linalg_vector_norm")
def _vector_norm(b: Builder, x: Value, order: float, axes: Sequence[int] | None, *_: Any) -> Value:
    chosen, x = axes_of(x, axes), b.cast(x, b.wide)
    if math.isinf(order) and any(x.shape[axis] == 0 for axis in chosen):
        return b.full(b.result.shape, 0 if order > 0 else math.inf, x.dtype)
    if math.isinf(order):
        result = ops.reduce(b.graph, "max" if order > 0 else "min", b.apply("abs", x), chosen)
    elif order in (0, 1):
        result = ops.reduce(b.graph, "sum", b.apply("abs", x) if order else b.cast(b.apply("ne", x, 0), INT64), chosen)
    elif order == 2:
        result = b.apply("sqrt", ops.reduce(b.graph, "sum", b.apply("mul", x, x), chosen))
    else:
        result = b.apply("pow", ops.reduce(b.graph, "sum", b.apply("pow", b.apply("abs", x), order), chosen), 1 / order)
    return b.reshape(result, b.result.shape)


@converts("cdist", "_cdist_forward")
def _cdist(b: Builder, x: Value, y: Value, order: float, _: Any) -> Value:
    x, y = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1])), b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return _vector_norm(b, b.apply("sub", x, y, dtype=b.wide), order, [-1])


@converts("pdist", "_pdist_forward")
def _pdist(b: Builder, x: Value, order: float) -> Value:
    rows = b.add(ops.Arange(x.shape[0]))
    later = b.apply("lt", b.reshape(rows, (x.shape[0], 1)), rows)
    (pairs,) = Builder(b.graph, [TensorType(INT64, (*b.result.shape, 2))], []).routine(
        "nonzero_static", later, *b.result.shape, 0
    )
    ends = b.add(ops.Take(), b.cast(x, b.wide), pairs)
    return _vector_norm(b, b.apply("sub", *(b.add(ops.Slice(1, i, 1), ends) for i in (0, 1))), order, [-1])
