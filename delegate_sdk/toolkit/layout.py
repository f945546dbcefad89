"""Channels-last layout, with the fewest permutes.

A permute in the graph costs nothing by itself: it only changes in which order a tensor's axes are asked for. So each
node that can work in either layout gets the one for which the fewest orders are needed, which is a minimum cut.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node, Op, TensorType, Value, dims
from delegate_sdk.passes.cleanup import permuted_quantization
from delegate_sdk.toolkit.cuts import SINK, SOURCE, source_side

Order = tuple[int, ...]
_KIND = "channels_last"
_SPATIAL = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool", "resize")
# Besides elementwise ops, these work in any layout once the attributes that name axes are moved.
_MOVABLE = (
    *("concat", "slice", "pad", "expand", "softmax", "log_softmax", "cumsum"),
    *("sum", "mean", "prod", "max", "min", "any", "all"),
)
_PERMUTE_COST = 2**36  # beside its elements, so that sizes only settle ties


def core_nodes(node: Node) -> list[Node]:
    """The node itself, or those inside it if it is fused, without the permutes that `channels_last` put around them."""
    if not isinstance(node.op, ops.Fused):
        return [node]
    inside = (inner for inner in node.op.body.nodes if node.op.kind != _KIND or inner.op.name != "permute")
    return [core for inner in inside for core in core_nodes(inner)]


def _is_spatial(node: Node) -> bool:
    return any(core.op.name in _SPATIAL for core in core_nodes(node))


def channels_last(graph: Graph, wants: Callable[[Node], bool] = _is_spatial) -> Graph:
    """A new graph with the same inputs, outputs and results, for `delegate_optimize` to return.

    Each node that it `wants`, by default a convolution, a pool or a resize, becomes a fused node of the kind
    "channels_last". Its operands and results of three axes or more have axis 1 last; its constants stay as they are.
    `core_nodes` gives the original. The ops between such nodes take whichever layout leaves the fewest permutes.
    """
    wanted = {node for node in graph.nodes if node.op.name != "permute" and wants(node)}
    free = {node for node in graph.nodes if node not in wanted and _is_movable(node)}
    last = wanted | (free & source_side(_costs(graph, wanted, free)))
    return _Rewriter(graph, wanted, last).result


def _is_movable(node: Node) -> bool:
    one_scale = all(x.is_constant or not x.quant or x.quant.per_tensor for x in (*node.inputs, *node.outputs))
    return node.output.type.rank >= 3 and (node.op.elementwise or node.op.name in _MOVABLE) and one_scale


def _order(rank: int, is_last: bool) -> Order:
    return (0, *range(2, rank), 1) if is_last and rank >= 3 else tuple(range(rank))


def _operand_order(node: Node, x: Value, is_last: bool, is_wanted: bool) -> Order:
    """An operand that is broadcast lacks the first axes, which are negative here."""
    lacking = 0 if is_wanted or not is_last else node.output.type.rank - x.type.rank
    return tuple(axis - lacking for axis in _order(x.type.rank + lacking, is_last))


def _is_plain_permute(node: Node | None) -> bool:
    if node is None or node.op.name != "permute" or node.inputs[0].is_constant:
        return False
    return node.inputs[0].type.with_shape(()) == node.output.type.with_shape(()) and _one_scale(node.output)


def _one_scale(value: Value) -> bool:
    return not value.quant or value.quant.per_tensor


def _traced(value: Value, order: Order) -> tuple[Value, Order]:
    """The same request, made of the value before any permutes."""
    while _is_plain_permute(node := value.producer):
        assert node is not None
        value, order = node.inputs[0], tuple(a if a < 0 else node.op.attributes["axes"][a] for a in order)
    return value, order


def _in_memory(value: Value, order: Order) -> Order:
    """Orders that differ only in axes of size 1 are the same bytes."""
    return tuple(axis for axis in order if axis >= 0 and value.shape[axis] != 1)


def _is_free_flatten(graph: Graph, node: Node) -> bool:
    """Whether it gives rows that only linear layers read, whose columns can then be in any order."""
    if node.op.name != "reshape" or graph.is_output(node.output) or not _one_scale(x := node.inputs[0]):
        return False
    if x.type.rank < 3 or node.output.shape != (x.shape[0], dims.product(x.shape[1:])) or not _one_scale(node.output):
        return False
    return x.type.with_shape(x.shape[1:]).is_static and all(
        _reads_rows(user, node.output) for user in node.output.users
    )


def _reads_rows(node: Node, rows: Value) -> bool:
    if isinstance(node.op, ops.Fused):
        return node.inputs == (rows,) and all(
            _reads_rows(x, node.op.body.inputs[0]) for x in node.op.body.inputs[0].users
        )
    if node.op.name != "linear" or not (weight := node.inputs[1]).is_constant or node.inputs[0] is not rows:
        return False
    return not weight.quant or weight.quant.per_channel(weight.shape, 0)


def _costs(graph: Graph, wanted: set[Node], free: set[Node]) -> Iterator[tuple[Hashable, Hashable, float]]:
    """The edges of a network whose source's side is channels-last. Each order of a value that is needed costs once."""
    askers: dict[tuple[Value, Order], dict[bool, list[Node]]] = collections.defaultdict(lambda: {False: [], True: []})
    settled = [(value, _order(value.type.rank, False)) for value in (*graph.inputs, *graph.outputs)]
    for node in graph.nodes:
        if _is_plain_permute(node):
            continue
        values = [x for x in (*node.inputs * (not _is_free_flatten(graph, node)), *node.outputs) if not x.is_constant]
        for x in values:
            if node not in free:
                settled.append((x, _order(x.type.rank, node in wanted)))
            for is_last in (False, True) if node in free else ():
                root, order = _traced(x, _operand_order(node, x, is_last, False))
                askers[root, _in_memory(root, order)][is_last].append(node)
    needed = {(root, _in_memory(root, order)) for root, order in (_traced(*request) for request in settled)}
    for key, sides in askers.items():
        if key not in needed and set(sides[False]).isdisjoint(sides[True]):
            cost = _PERMUTE_COST + min(dims.bounds(key[0].type.size)[1], 2**24)
            yield from ((SOURCE, (key, False), cost), ((key, True), SINK, cost))
            yield from (((key, False), node, math.inf) for node in sides[False])
            yield from ((node, (key, True), math.inf) for node in sides[True])


def _moved(type_: TensorType, order: Order) -> TensorType:
    shape = tuple(1 if axis < 0 else type_.shape[axis] for axis in order)
    if not type_.quant or type_.quant.per_tensor:
        return type_.with_shape(shape)
    quant, lacking = type_.quant, len(order) - type_.rank
    quant = quant.with_parameters(*(p.reshape((1,) * lacking + p.shape) for p in (quant.scale, quant.zero_point)))
    return TensorType(type_.dtype, shape, permuted_quantization(quant, tuple(axis + lacking for axis in order)))


def _moved_op(op: Op, order: Order) -> Op:
    changes: dict[str, Any] = {}
    for name, value in op.attributes.items():
        if name == "axis":
            changes[name] = order.index(value)
        elif name == "axes":
            changes[name] = tuple(sorted(map(order.index, value)))
        elif name in ("before", "after", "shape"):
            changes[name] = tuple(value[axis] for axis in order)
    return op.replace(**changes)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _permuted(graph: Graph, x: Value, order: Order) -> Value:
    return graph.add_node(ops.Permute(order), [x], [_moved(x.type, order)]).output


class _Rewriter:
    def __init__(self, graph: Graph, wanted: set[Node], last: set[Node]) -> None:
        self._old, self.result = graph, Graph()
        # For each old value, by its axes' order in memory: a new value, and all those axes as they are in it.
        self._forms: dict[Value, dict[Order, tuple[Value, Order]]] = {}
        self._columns: dict[Value, Any] = {}  # for flattened rows, the old column that each new one holds
        for value in graph.inputs:
            self._define(value, self.result.input(value.name, value.type), _order(value.type.rank, False))
        for node in graph.nodes:
            if not _is_plain_permute(node):
                with self.result.deriving(node.name, node.sources):
                    self._add(node, node in wanted, node in last)
        outputs = dict(zip(graph.inputs, self.result.inputs, strict=True))
        for value in graph.outputs:
            if value not in outputs:
                outputs[value] = self._output(value, set(outputs.values()))
        self.result.outputs = [outputs[value] for value in graph.outputs]

    def _define(self, old: Value, new: Value, order: Order) -> None:
        self._forms.setdefault(old, {})[_in_memory(old, order)] = new, order

    def _output(self, value: Value, taken: set[Value]) -> Value:
        """Where permutes cancel, it still gets a value of its own: a backend may rely on one external id for each."""
        with self.result.deriving(value.name, value.producer.sources if value.producer else ()):
            new = self._form(value, _order(value.type.rank, False), value.name)
            return self.result.add_node(ops.Reshape(new.shape), [new], [new.type]).output if new in taken else new

    def _form(self, value: Value, order: Order, name: str = "") -> Value:
        """A new value that is the old one with its axes in this order."""
        type_ = _moved(value.type, order)
        if value.is_constant and order == _order(value.type.rank, False):
            return Value(value.name, type_, value.storage)
        if value.is_constant:
            data = value.data.transpose([axis for axis in order if axis >= 0]).reshape(type_.static_shape)
            return self.result.constant(np.ascontiguousarray(data), quant=type_.quant)
        value, order = _traced(value, order)
        forms, key = self._forms[value], _in_memory(value, order)
        if key not in forms:
            (new, held), whole = next(iter(forms.values())), tuple(axis for axis in order if axis >= 0)
            forms[key] = _permuted(self.result, new, tuple(map(held.index, whole))), whole
            forms[key][0].name = name or f"{value.name}.permute"
        if (new := forms[key][0]).type == type_:
            return new
        same = (user.output for user in new.users if user.op.name == "reshape" and user.output.type == type_)
        if (reshaped := next(same, None)) is None:
            reshaped = self.result.add_node(ops.Reshape(type_.shape), [new], [type_]).output
            reshaped.name = name or f"{value.name}.reshape"
        return reshaped

    def _add(self, node: Node, is_wanted: bool, is_last: bool) -> None:
        op = _moved_op(node.op, _order(node.output.type.rank, True)) if is_last and not is_wanted else node.op
        if is_wanted:
            op = _wrapped(node)
            operands = [self._form(x, _order(x.type.rank, True)) for x in node.inputs if not x.is_constant]
        elif _is_free_flatten(self._old, node) and not node.inputs[0].is_constant:
            operands = [self._as_it_lies(node.inputs[0], node.output)]
        else:
            operands = [self._form(x, _operand_order(node, x, is_last, False)) for x in node.inputs]
        orders = [_order(value.type.rank, is_last) for value in node.outputs]
        new = self.result.add_node(op, operands, list(map(_moved, (x.type for x in node.outputs), orders)))
        if node.inputs and node.inputs[0] in self._columns:
            _reorder_columns(self.result, new, self._columns[node.inputs[0]])
        for old, value, order in zip(node.outputs, new.outputs, orders, strict=True):
            value.name = old.name
            self._define(old, value, order)

    def _as_it_lies(self, x: Value, rows: Value) -> Value:
        """The tensor that is flattened to `rows`, channels-last if it is held so."""
        order = _order(x.type.rank, True)
        root, asked = _traced(x, order)
        if _in_memory(root, asked) not in self._forms[root]:
            return self._form(x, _order(x.type.rank, False))
        sizes = x.type.with_shape(x.shape[1:]).static_shape
        self._columns[rows] = np.arange(math.prod(sizes)).reshape(1, *sizes).transpose(order).ravel()
        return self._form(x, order)


def _reorder_columns(graph: Graph, node: Node, columns: Any) -> None:
    if isinstance(node.op, ops.Fused):
        node.op = node.op.replace(body=(body := node.op.body.copy()))
        for user in list(body.inputs[0].users):
            _reorder_columns(body, user, columns)
        return
    x, weight, bias = node.inputs
    graph.remove(node)
    node.inputs = x, Value(weight.name, weight.type, graph.constant(weight.data[:, columns]).storage), bias
    graph.insert(node)


def _wrapped(node: Node) -> Op:
    body, operands = Graph(), []
    with body.deriving(node.name, node.sources):
        for x in node.inputs:
            if x.is_constant:
                operands.append(Value(x.name, x.type, x.storage))
                continue
            given = body.input(x.name, _moved(x.type, order := _order(x.type.rank, True)))
            operands.append(_permuted(body, given, _inverse(order)) if x.type.rank >= 3 else given)
        results = body.add_node(node.op, operands, [value.type for value in node.outputs]).outputs
        body.outputs = [_permuted(body, y, _order(y.type.rank, True)) if y.type.rank >= 3 else y for y in results]
    return ops.Fused(_KIND, body)
