"""Splits nodes into chunks that different cores can run, as a backend's policy directs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from delegate_sdk import ops
from delegate_sdk.errors import DelegateError
from delegate_sdk.ir import Graph, Node, TensorType, Value
from delegate_sdk.passes.cleanup import moves_exactly
from delegate_sdk.passes.cost import CostModel
from delegate_sdk.passes.splitting import Kind, Way, block_size, chunk_sizes, elementwise_way, sliced_type, way_to_split

_KINDS: tuple[Kind, ...] = ("model", "data")  # on a tie the first wins: it also divides the weights


@dataclass(frozen=True, kw_only=True)
class SplitPolicy:
    """What `parallelize` does. Raises ValueError for settings that make no sense."""

    cores: int
    chunks: int | None = None  # split every node that is large enough into this many; None asks the cost model
    alignment: int = 1  # model-parallel chunks start at multiples of this
    # By node name: a count, or ("data" or "model", count). They win over everything else.
    overrides: Mapping[str, int | tuple[Kind, int]] = field(default_factory=dict)
    cost: CostModel = field(default_factory=CostModel)

    def __post_init__(self) -> None:
        counts = {"cores": self.cores, "chunks": 1 if self.chunks is None else self.chunks, "alignment": self.alignment}
        for name, given in self.overrides.items():
            is_pair = isinstance(given, tuple | list) and len(given) == 2 and given[0] in _KINDS
            if not is_pair and not isinstance(given, int):
                raise ValueError(
                    f"the override for {name} must be a count or ('data' or 'model', count), not {given!r}"
                )
            counts[f"the count for {name}"] = given if isinstance(given, int) else given[1]
        for name, count in counts.items():
            if type(count) is not int or count < 1:
                raise ValueError(f"{name} must be a positive integer, not {count!r}")


class _Split(NamedTuple):
    way: Way
    sizes: list[int]


def parallelize(graph: Graph, policy: SplitPolicy) -> None:
    """Replaces nodes by chunks, fed by slices and joined by a concat. Nodes with dynamic shapes stay whole.

    Integer results keep every bit. A float product may be summed in another order.
    """
    splitter = _Splitter(graph, policy)
    for position, node in enumerate(graph.nodes):
        node.position = position
    for node in graph.nodes:
        if split := splitter.choose(node):
            splitter.apply(node, split)
    graph.prune()


class _Splitter:
    def __init__(self, graph: Graph, policy: SplitPolicy) -> None:
        self.graph, self.policy = graph, policy
        self.joined: dict[Value, _Split] = {}
        self.pieces: dict[tuple[Value, int, int, int], Value] = {}  # by (whole, axis, start, size)

    def choose(self, node: Node) -> _Split | None:
        policy = self.policy
        if len(node.outputs) != 1 or not all(value.type.is_static for value in (*node.inputs, node.output)):
            return None
        if (given := policy.overrides.get(node.name)) is not None:
            kinds, count = (_KINDS, given) if isinstance(given, int) else ((given[0],), given[1])
            split = min(self._splits(node, kinds, count), key=lambda s: self._seconds(node, s), default=None)
            if split is None and count > 1:
                raise DelegateError(
                    f"{node.name} ({node.op.name}, giving {node.output.type}) cannot be split as {given!r} with "
                    f"alignment {policy.alignment}; ask for fewer chunks or the other kind, or drop its override"
                )
            return split
        if mirrored := self._mirror(node):
            return mirrored
        counts = [policy.chunks] if policy.chunks else range(2, policy.cores + 1)
        splits = [split for count in counts for split in self._splits(node, _KINDS, count)]
        best = min(splits, key=lambda split: self._seconds(node, split), default=None)
        whole = policy.cost.launch_seconds + policy.cost.seconds(node)
        return best if best and (policy.chunks or self._seconds(node, best) < whole) else None

    def _mirror(self, node: Node) -> _Split | None:
        """An elementwise op takes over an operand's split, so that each chunk stays on its core."""
        for value in node.inputs if node.op.elementwise else ():
            if value in self.joined and value.shape == node.output.shape:
                way, sizes = elementwise_way(node, self.joined[value].way.axis), self.joined[value].sizes
                if way and (unit := _unit(node, way)) and not any(size % unit for size in sizes):
                    return _Split(way, sizes)
        return None

    def _splits(self, node: Node, kinds: tuple[Kind, ...], count: int) -> Iterator[_Split]:
        for kind in kinds if count > 1 and node.output.type.size else ():
            if (way := way_to_split(node, kind)) and (unit := _unit(node, way)):
                unit = math.lcm(unit, self.policy.alignment if kind == "model" else 1)
                if sizes := chunk_sizes(node.output.type.static_shape[way.axis], count, unit):
                    yield _Split(way, sizes)

    def _seconds(self, node: Node, split: _Split) -> float:
        cost, count, size = self.policy.cost, len(split.sizes), max(split.sizes)

        def stand_in(value: Value, axis: int | None) -> Value:
            shape = list(value.type.static_shape)
            if axis is not None:
                shape[axis] = _window(node, split.way, value, axis, 0, size)[1]
            return Value(value.name, TensorType(value.dtype, tuple(shape)))

        operands = [*map(stand_in, node.inputs, split.way.operand_axes)]
        largest = Node(split.way.chunk_op(node, size), operands, [stand_in(node.output, split.way.axis)], (), 0)
        rounds = math.ceil(count / self.policy.cores)
        return count * cost.launch_seconds + rounds * cost.seconds(largest) + cost.sync_seconds

    def apply(self, node: Node, split: _Split) -> None:
        graph, (way, sizes), result = self.graph, split, node.output
        spans = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
        parts = []
        for index, (start, size) in enumerate(spans):
            with graph.deriving(f"{node.name}/{index}/slice", node.sources, node.position):
                operands = [
                    value if axis is None else self._piece(value, axis, *_window(node, way, value, axis, start, size))
                    for value, axis in zip(node.inputs, way.operand_axes, strict=True)
                ]
            with graph.deriving(f"{node.name}/{index}", node.sources, node.position):
                type_ = sliced_type(result.type, way.axis, start, size)
                parts.append(graph.add_node(way.chunk_op(node, size), operands, [type_]).output)
        with graph.derived_from(node):
            whole = graph.add_node(ops.Concat(way.axis), parts, [result.type]).output
        graph.replace(result, whole)
        graph.remove(node)
        self.joined[whole] = split
        self.pieces.update({(whole, way.axis, *span): part for span, part in zip(spans, parts, strict=True)})

    def _piece(self, value: Value, axis: int, start: int, size: int) -> Value:
        key = (value, axis, start, size)
        if key not in self.pieces:
            op, type_ = ops.Slice(axis, start, size), sliced_type(value.type, axis, start, size)
            if value.is_constant and not _worth_sharing(value):
                self.pieces[key] = self.graph.constant(op.evaluate(value.data), quant=type_.quant)
            else:
                self.pieces[key] = self.graph.add_node(op, [value], [type_]).output
        return self.pieces[key]


def _window(node: Node, way: Way, operand: Value, axis: int, start: int, size: int) -> tuple[int, int]:
    """The operand's indices for those of the result. They differ where a convolution's groups change width."""
    own, total = operand.type.static_shape[axis], node.output.type.static_shape[way.axis]
    return start * own // total, size * own // total


def _unit(node: Node, way: Way) -> int | None:
    """What chunk sizes must be multiples of; None if slices and a concat could change the codes."""
    cut = [
        (v, a) for v, a in zip((*node.inputs, node.output), (*way.operand_axes, way.axis), strict=True) if a is not None
    ]
    if not all(value.is_constant or moves_exactly(value.type) for value, _ in cut):
        return None
    # One chunk's scales could become a single one, and that would switch a product to integer arithmetic.
    if (
        isinstance(node.op, ops.Weighted)
        and not node.op.is_integer(node)
        and node.inputs[0].quant
        and node.inputs[1].quant
    ):
        return None
    if way.splits_groups(node) and block_size(node.inputs[0].type, 1) > 1:
        return None
    return math.lcm(way.unit, *(block_size(value.type, axis) for value, axis in cut))


def _worth_sharing(constant: Value) -> bool:
    """A weight stays whole behind slice nodes, so that a file stores it once however many ways it is split."""
    if constant.type.rank < 2 or not moves_exactly(constant.type):
        return False
    quant, data = constant.quant, constant.data
    return quant is None or bool(data.size and quant.qmin <= data.min() and data.max() <= quant.qmax)
