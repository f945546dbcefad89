"""Overloads that sort, or pick elements by rank."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.aten.indexing import at_least_1d
from delegate_sdk.frontend.builder import Builder, Converter, axis_of, converts
from delegate_sdk.ir import Dim, Value


def _ranked(b: Builder, x: Value, axis: int, descending: bool, start: Dim = 0, count: Dim | None = None) -> list[Value]:
    """Values and indices in order; with `count`, only that many from `start` on."""
    axis = axis_of(x, axis)
    pair = list(b.graph.add_node(ops.Sort(axis, bool(descending)), [at_least_1d(b, x)]).outputs)
    pair = pair if count is None else [b.add(ops.Slice(axis, start, count), part) for part in pair]
    return [b.reshape(part, b.result.shape) for part in pair]


converts("sort")(lambda b, x, axis, descending: _ranked(b, x, axis, descending))
converts("sort.stable")(lambda b, x, stable, dim, descending: _ranked(b, x, dim, descending))
converts("argsort")(lambda b, x, axis, descending: _ranked(b, x, axis, descending)[1])
converts("argsort.stable")(lambda b, x, stable, dim, descending: _ranked(b, x, dim, descending)[1])
converts("topk")(lambda b, x, k, axis, largest, _: _ranked(b, x, axis, largest, 0, k))
converts("kthvalue")(lambda b, x, k, axis, _: _ranked(b, x, axis, False, k - 1, 1))


def _position(name: str) -> Converter:
    def convert(b: Builder, x: Value, axis: int | None, _: bool) -> Value:
        x = b.reshape(x, (x.type.size,)) if axis is None else at_least_1d(b, x)
        return b.reshape(b.add(ops.OPS[f"arg{name}"](axis_of(x, axis or 0)), x), b.result.shape)

    return convert


def _extreme(name: str) -> Converter:
    def convert(b: Builder, x: Value, axis: int, keep: bool) -> Any:
        values = ops.reduce(b.graph, name, at_least_1d(b, x), (axis_of(x, axis),))
        return [b.reshape(values, b.result.shape), _position(name)(b, x, axis, keep)]

    return convert


for _name in ("max", "min"):
    converts(f"arg{_name}")(_position(_name))
    converts(f"{_name}.dim")(_extreme(_name))
