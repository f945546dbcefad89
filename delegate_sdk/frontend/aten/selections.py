"""Overloads whose result's size depends on the data. Each counts first, and then computes a result of that size."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, axis_of, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, TensorType, Value, dims
from delegate_sdk.ir.types import BOOL, FLOAT32, FLOAT64, INT64, broadcast_shapes


def flat(b: Builder, x: Value) -> Value:
    return b.reshape(x, (x.type.size,))


def _total(b: Builder, x: Value) -> Value:
    return b.add(ops.OPS["sum"]((0,)), b.cast(flat(b, x), INT64))


def coordinates(b: Builder, mask: Value) -> Value:
    """int64[count, rank]: where the mask is not zero."""
    chosen = mask if mask.dtype == BOOL else b.apply("ne", mask, 0)
    count = b.around.measure(_total(b, chosen), (0, dims.bounds(mask.type.size)[1]))
    inner = Builder(b.graph, [TensorType(INT64, (count, mask.type.rank))], [])
    return inner.routine("nonzero_static", chosen, count, 0)[0]


def positions(b: Builder, mask: Value) -> Value:
    """int64[count]: the same, in the flattened mask."""
    return flat(b, coordinates(b, flat(b, mask)))


converts("nonzero", sized_by_data=True)(coordinates)


@converts("masked_select", sized_by_data=True)
def _masked_select(b: Builder, x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    return b.add(ops.Take(), flat(b, b.expand(x, shape)), positions(b, b.expand(mask, shape)))


@converts("repeat_interleave.Tensor", sized_by_data=True)
def _repeat_interleave(b: Builder, counts: Value, output_size: Dim | None) -> Value:
    total = b.around.measure(_total(b, counts)) if output_size is None else output_size
    return Builder(b.graph, [TensorType(INT64, (total,))], []).routine("repeat_indices", counts, total)[0]


def _sums(b: Builder, size: Dim, bins: Value, weights: Value) -> Value:
    return b.add(ops.Scatter(0, "sum"), b.full((size,), 0, weights.dtype), bins, b.expand(weights, bins.shape))


@converts("bincount", sized_by_data=True)
def _bincount(b: Builder, x: Value, weights: Value | None, least: Dim) -> Value:
    bins = b.cast(x, INT64)
    needed = b.add(ops.Concat(0), b.apply("add", bins, 1), b.full((1,), least, INT64))
    dtype = INT64 if weights is None else FLOAT32 if weights.dtype == FLOAT32 else FLOAT64
    return _sums(b, b.around.measure(b.add(ops.OPS["max"]((0,)), needed)), bins, b.cast(weights or 1, dtype))


def _sorted_order(b: Builder, rows: Value) -> Value:
    """Stable sorts from the last column to the first give the dictionary's order."""
    count, width = rows.shape
    if not isinstance(width, int):
        raise Refusal("the other axes of unique(dim=...) vary in size; export them with fixed sizes")
    order = b.add(ops.Arange(count))
    for column in reversed(range(width)):
        keys = b.add(ops.Take(), flat(b, b.add(ops.Slice(1, column, 1), rows)), order)
        order = b.add(ops.Take(), order, b.graph.add_node(ops.Sort(0), [keys]).outputs[1])
    return order


def _unique(b: Builder, x: Value, axis: int | None, sort: bool, inverse: bool, counts: bool) -> list[Value | None]:
    if axis == -1 and not sort:
        raise Refusal(f"export records a wrong shape for dim=-1; pass dim={axis_of(x, axis)}")
    axes = [0] if axis is None else [axis_of(x, axis), *(a for a in range(x.type.rank) if a != axis_of(x, axis))]
    items = flat(b, x) if axis is None else b.permute(x, axes)
    count = items.shape[0]
    rows, steps = b.reshape(items, (count, dims.product(items.shape[1:]))), b.add(ops.Arange(count))
    order = _sorted_order(b, rows) if sort else steps
    rows = b.add(ops.Take(), rows, order) if sort else rows
    previous = b.add(ops.Take(), rows, b.apply("maximum", b.apply("sub", steps, 1), 0))
    differs = flat(b, b.add(ops.OPS["any"]((1,)), b.apply("ne", rows, previous)))
    is_first = b.apply("or", differs, b.apply("eq", steps, 0))
    values = b.add(ops.Take(), items, b.add(ops.Take(), order, positions(b, is_first)))
    groups = b.apply("sub", b.add(ops.CumSum(0), b.cast(is_first, INT64)), 1)
    owners = b.add(ops.Put(), groups, order, groups) if sort else groups
    return [
        b.permute(values, sorted(range(len(axes)), key=axes.__getitem__)),
        b.reshape(owners, x.shape if axis is None else (count,)) if inverse else None,
        _sums(b, values.shape[0], groups, b.cast(1, INT64)) if counts else None,
    ]


# overload: (axis, sorted first, inverse wanted, counts wanted), from its arguments. On a CPU, unique always sorts.
_UNIQUES: dict[str, Any] = {
    "_unique": lambda _, inverse: (None, True, inverse, False),
    "_unique2": lambda _, inverse, counts: (None, True, inverse, counts),
    "unique_consecutive": lambda inverse, counts, axis: (axis, False, inverse, counts),
    "unique_dim": lambda axis, *_: (axis, True, True, True),
    "unique_dim_consecutive": lambda axis, *_: (axis, False, True, True),
}
for _name, _how in _UNIQUES.items():
    converts(_name, sized_by_data=True)(lambda b, x, *rest, how=_how: _unique(b, x, *how(*rest)))
