"""Ops that rank elements, or put them into bins."""

import math
from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Dim, Graph, Node, Value
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import Chain
from delegate_xnnpack_like.lowerings.folds import with_axis
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, falls_back
from delegate_xnnpack_like.lowerings.terms import FLOAT64, Term, arange, composes, constant, term, where


def _needed(graph: Graph, node: Node, axis: int) -> Dim | None:
    """How many of the sorted elements are read, if only the first few are: that is top-k."""
    ends = set()
    for op in (user.op for value in node.outputs for user in value.users):
        if not isinstance(op, ops.Slice) or (op.axis, op.step) != (axis, 1):
            return None
        if op.start != 0 and not (isinstance(op.size, int) and op.size):  # an empty slice may start past the end
            return None
        ends.add(op.start + op.size)
    if any(map(graph.is_output, node.outputs)):
        return None
    fixed = [end for end in ends if isinstance(end, int)]
    return max(fixed, default=None) if len(fixed) == len(ends) else ends.pop() if len(ends) == 1 else None


@falls_back("sort")
def lower_sort(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.Sort)

    def lower(b: Builder, chain: Chain) -> dict[Value, Tensor]:
        results = term(b, node.inputs[0]).sort(op.axis, op.descending, _needed(b.graph, node, op.axis))
        return {value: x.tensor for value, x in zip(node.outputs, results, strict=True)}

    return lower


composes("argmax")(lambda op, x: x.fold("maximum", op.axis, locates=True))
composes("argmin")(lambda op, x: x.fold("minimum", op.axis, locates=True))


@composes("median")
def median(x: Term, axis: int | None, skip_nan: bool) -> tuple[Term, Term]:
    x, axis = (x.flat(), 0) if axis is None else with_axis(x, axis)
    values, order = x.sort(axis)
    count = values.apply("eq", values).astype(INT64).reduce("add", [axis])
    rank = (count - 1).apply("maximum", 0) // 2
    rank = rank if skip_nan else where(count < x.shape[axis], count, rank)
    # The padding is the median of nothing.
    return values.pad(axis, 0, 1, math.nan).gather(axis, rank), order.pad(axis, 0, 1).gather(axis, rank)


@composes("mode")
def mode(x: Term, axis: int) -> tuple[Term, Term]:
    x, axis = with_axis(x, axis)
    (values, order), size = x.sort(axis), x.shape[axis]
    steps = arange(x.b, size).reshape(size, *[1] * (x.rank - 1 - axis))
    starts = where(values.apply("ne", values.pad(axis, 1, 0).slice(axis, 0, size)), steps, 0).scan("maximum", axis)
    rank = (steps - starts).fold("maximum", axis, locates=True, may_be_empty=True)
    return values.gather(axis, rank), order.gather(axis, rank)


@composes("searchsorted")
def searchsorted(edges: Term, x: Term, right: bool, order: Term | None) -> Term:
    edges = edges if order is None else edges.gather(edges.rank - 1, order.astype(INT64))
    rows = math.prod(edges.shape[:-1])
    x = x.reshape(rows, x.shape[-1] if edges.rank > 1 else x.size)
    return edges.reshape(rows, edges.shape[-1]).operator("Search", x, shape=x.shape, dtype=INT64, right=right)


@composes("histc")
def histc(x: Term, bins: Dim, low: Any, high: Any) -> Term:
    x = x.flat()
    low, high = (x.total("minimum"), x.total("maximum")) if low == high else (x.like(low), x.like(high))
    is_sound = (low <= high) & (abs(low) < math.inf) & (abs(high) < math.inf) if x.is_real else low <= high
    x = x.checked(is_sound | (constant(x.b, x.size, INT64) < 1), "the histogram's range is not finite")
    margin = low.apply("eq", high).astype(x.dtype)
    low, high, real = low - margin, high + margin, x.dtype if x.is_real else FLOAT64
    found = (((x - low) * bins).astype(real) / (high - low).astype(real)).astype(INT64).clip(0, bins - 1)
    slots = where((x >= low) & (x <= high), found, bins)  # one more bin takes what is outside
    return slots.like(0).expand(bins + 1).scatter("add", 0, slots, slots.like(1)).slice(0, 0, bins)
