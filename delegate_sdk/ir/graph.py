"""The typed graph that passes and backends work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.errors import GraphError
from delegate_sdk.ir.dims import Dim, Shape
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.order import running_order
from delegate_sdk.ir.types import Array, DType, Quantization, TensorType, shapes_may_match


class Source(NamedTuple):
    """A node of the exported program, and the model's source line that made it."""

    name: str
    line: str = ""


class Value:  # private constructor
    """A tensor: a graph input, a constant, or a result of `producer`.

    `storage` holds a constant's elements, or a function that unpacks them. Copies of a graph share it,
    so its identity is the key under which to cache work on a weight.
    """

    __slots__ = ("name", "producer", "storage", "type", "users")

    def __init__(self, name: str, type_: TensorType, storage: Array | Callable[[], Array] | None = None) -> None:
        self.name, self.type, self.storage = name, type_, storage
        self.producer: Node | None = None
        self.users: dict[Node, None] = {}  # an ordered set

    @property
    def is_constant(self) -> bool:
        return self.storage is not None

    @property
    def data(self) -> Array:
        """A constant's elements, read-only."""
        if self.storage is None:
            raise GraphError(f"{self.name} is computed at run time; check is_constant before reading its data")
        return self.storage() if callable(self.storage) else self.storage

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quant(self) -> Quantization | None:
        return self.type.quant

    def made_by(self, *names: str) -> Node | None:
        """The producer, if its op has one of these names."""
        return self.producer if self.producer and self.producer.op.name in names else None

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


class Node:  # private constructor
    __slots__ = ("inputs", "op", "outputs", "position", "sources")

    def __init__(
        self, op: Op, inputs: Sequence[Value], outputs: Sequence[Value], sources: tuple[Source, ...], position: int
    ) -> None:
        self.op, self.inputs, self.outputs, self.sources = op, tuple(inputs), tuple(outputs), sources
        self.position = position  # private: a preference for the running order, which dependencies override

    @property
    def name(self) -> str:
        return self.outputs[0].name

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.outputs))} = {self.op}({', '.join(v.name for v in self.inputs)})"


class Graph:
    """Nodes over typed values. Change it through its methods, which keep `Value.users` true."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._output_slots: dict[Value, list[int]] = {}
        self._nodes: dict[Node, None] = {}
        self._order: list[Node] | None = None
        self._origin: tuple[str, tuple[Source, ...], int] | None = None
        self._added: list[Node] | None = None
        self._count = 0
        self._sizes: Mapping[str, Dim] = {}  # those that copying has filled in

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(self._outputs)

    @outputs.setter
    def outputs(self, values: Iterable[Value]) -> None:
        self._outputs, self._output_slots = list(values), {}
        for slot, value in enumerate(self._outputs):
            self._output_slots.setdefault(value, []).append(slot)

    @property
    def nodes(self) -> list[Node]:
        """The nodes in running order. The list does not change when the graph does."""
        if self._order is None:
            self._order = running_order(self._nodes)
        return self._order

    @property
    def constants(self) -> list[Value]:
        used = (*(value for node in self.nodes for value in node.inputs), *self._outputs)
        return [value for value in dict.fromkeys(used) if value.is_constant]

    @property
    def values(self) -> list[Value]:
        return [*self.inputs, *self.constants, *(value for node in self.nodes for value in node.outputs)]

    @property
    def is_static(self) -> bool:
        """Whether nothing in it mentions a named dimension."""
        return all(value.type.is_static for value in self.values) and all(node.op.is_static for node in self.nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def is_output(self, value: Value) -> bool:
        return value in self._output_slots

    def is_needed(self, node: Node) -> bool:  # private
        return bool(node.op.defines) or any(value.users or self.is_output(value) for value in node.outputs)

    def sole_user(self, value: Value) -> Node | None:
        """The only node that reads `value`, unless it is also an output."""
        return next(iter(value.users)) if len(value.users) == 1 and not self.is_output(value) else None

    def input(self, name: str, type_: TensorType) -> Value:
        self.inputs.append(Value(name, type_))
        return self.inputs[-1]

    def constant(self, data: Any, dtype: DType | None = None, quant: Quantization | None = None) -> Value:
        """A constant that shares `data`'s memory."""
        array = np.asarray(data, dtype).view()
        array.flags.writeable = False
        name = f"{self._origin[0]}_constant" if self._origin else "constant"
        return Value(name, TensorType(array.dtype, array.shape, quant), array)

    def add(self, op: Op, *inputs: Value, like: TensorType | None = None) -> Value:
        """Adds a node and returns its first result, quantized as `like` is, if that is quantized."""
        types = _infer(op, inputs)
        if like is not None and like.quant:
            types = (types[0].with_dtype(like.dtype, like.quant), *types[1:])
        return self.add_node(op, inputs, types).output

    def add_node(self, op: Op, inputs: Sequence[Value], types: Sequence[TensorType] | None = None) -> Node:
        """Adds a node whose results have `types`, or else the types that its op infers."""
        self._count += 1
        name, sources, position = self._origin or (op.name, (), self._count)
        types = _infer(op, inputs) if types is None else types
        outputs = [Value(f"{name}_{i}" if i else name, type_) for i, type_ in enumerate(types)]
        return self.insert(Node(op, inputs, outputs, sources, position))

    def insert(self, node: Node) -> Node:  # private
        """Puts `node` into the graph, as the producer of its outputs."""
        self._nodes[node], self._order = None, None
        for value in node.inputs:
            value.users[node] = None
        for value in node.outputs:
            value.producer = node
        if self._added is not None:
            self._added.append(node)
        return node

    def remove(self, node: Node) -> None:  # private
        """Takes `node` out. Its results must be unused, or be given another producer."""
        del self._nodes[node]
        self._order = None
        for value in node.inputs:
            value.users.pop(node, None)

    @contextmanager
    def deriving(  # private
        self, name: str, sources: Iterable[Source], position: int | None = None
    ) -> Iterator[list[Node]]:
        """Nodes added in this block get this name, sources and position, and are listed in what it yields."""
        outer = self._origin, self._added
        added: list[Node] = []
        self._origin = (name, tuple(sources), self._count + 1 if position is None else position)
        self._added = added
        try:
            yield added
        finally:
            self._origin, self._added = outer
            if self._added is not None:
                self._added += added

    def derived_from(self, *nodes: Node) -> Any:
        """Nodes added in this `with` block stand in for `nodes`: they get their sources, and the name of the first."""
        sources = dict.fromkeys(source for node in nodes for source in node.sources)
        return self.deriving(nodes[0].name, sources, max(node.position for node in nodes))

    def replace(self, old: Value, new: Value) -> None:
        """Makes every reader of `old`, and every output that is `old`, use `new`."""
        for node in [user for user in old.users if user is not new.producer]:
            node.inputs = tuple(new if value is old else value for value in node.inputs)
            new.users[node] = old.users.pop(node)
        for slot in self._output_slots.pop(old, ()):
            self._outputs[slot] = new
            self._output_slots.setdefault(new, []).append(slot)
        self._order = None

    def prune(self, candidates: Iterable[Node] | None = None) -> list[Value]:
        """Removes unused nodes, looking from `candidates` upward. Returns the values that lost a user."""
        stack = list(self._nodes if candidates is None else candidates)
        released: list[Value] = []
        while stack:
            node = stack.pop()
            if node in self._nodes and not self.is_needed(node):
                self.remove(node)
                released += node.inputs
                stack += [value.producer for value in node.inputs if value.producer]
        return released

    def copy(self, sizes: Mapping[str, Dim] | None = None) -> Graph:
        """A graph of its own with the same weights, and with the named dimensions in `sizes` filled in."""
        graph = subgraph(self.nodes, self.inputs, self.outputs, sizes)
        graph._sizes = {**self._sizes, **(sizes or {})}
        return graph

    def inline(self, body: Graph, inputs: Sequence[Value], sizes: Mapping[str, Dim] | None = None) -> list[Value]:
        """Adds a copy of `body` that reads `inputs`, and returns its outputs."""
        return self._clone(body.nodes, dict(zip(body.inputs, inputs, strict=True)), body.outputs, sizes)

    def _clone(
        self,
        nodes: Iterable[Node],
        twins: dict[Value, Value],
        outputs: Iterable[Value],
        sizes: Mapping[str, Dim] | None,
    ) -> list[Value]:
        def twin(value: Value) -> Value:
            if value not in twins:
                twins[value] = Value(value.name, value.type.substitute(sizes) if sizes else value.type, value.storage)
            return twins[value]

        for node in nodes:
            self._count += 1
            op = node.op.substitute(sizes) if sizes else node.op
            position = self._origin[2] if self._origin else self._count
            self.insert(Node(op, [*map(twin, node.inputs)], [*map(twin, node.outputs)], node.sources, position))
        return [*map(twin, outputs)]

    def verify(self) -> None:
        """Raises GraphError unless every value is defined once, before its use, and every node is well typed."""
        defined = set(self.inputs)
        for value in (*self.inputs, *self.constants):
            value.type.check()
        for node in self.nodes:
            for value in node.inputs:
                if value not in defined and not value.is_constant:
                    raise GraphError(f"{node.name} reads {value.name}, which nothing before it defines")
            try:
                _verify_node(node)
            except GraphError as error:
                raise GraphError(f"{node.name}: {error}") from None
            if not defined.isdisjoint(node.outputs):
                raise GraphError(f"{node.name} is defined twice")
            defined.update(node.outputs)
        for value in self._outputs:
            if value not in defined and not value.is_constant:
                raise GraphError(f"nothing defines the output {value.name}")

    def __str__(self) -> str:
        lines = [*(f"constant {value}" for value in self.constants), *map(repr, self.nodes)]
        lines.append(f"return {', '.join(value.name for value in self._outputs)}")
        return "\n  ".join([f"graph({', '.join(map(repr, self.inputs))})", *lines])


def subgraph(
    nodes: Iterable[Node], inputs: Sequence[Value], outputs: Sequence[Value], sizes: Mapping[str, Dim] | None = None
) -> Graph:
    """A graph of copies of `nodes`, which must be in running order."""
    graph = Graph()
    twins = {value: graph.input(value.name, value.type.substitute(sizes or {})) for value in inputs}
    graph.outputs = graph._clone(nodes, twins, outputs, sizes)
    return graph


def boundary(graph: Graph, nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values, constants aside, that enter `nodes` and those that leave them."""
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    made = (value for node in nodes for value in node.outputs)
    return (
        [value for value in read if not value.is_constant and value.producer not in inside],
        [value for value in made if graph.is_output(value) or not inside.issuperset(value.users)],
    )


def _infer(op: Op, inputs: Sequence[Value]) -> tuple[TensorType, ...]:
    try:
        return op.result_types([value.type for value in inputs])
    except (GraphError, TypeError, ValueError, IndexError) as error:  # the last three: a wrong count or rank
        raise GraphError(f"{op} does not take ({', '.join(str(v.type) for v in inputs)}): {error}") from None


def _verify_node(node: Node) -> None:
    inferred = _infer(node.op, node.inputs)
    if len(inferred) != len(node.outputs):
        raise GraphError(f"{node.op} has {len(inferred)} results, not {len(node.outputs)}")
    for expected, value in zip(inferred, node.outputs, strict=True):
        value.type.check()
        found = value.type if node.op.sees_quantization else value.type.real
        if (found.dtype, found.quant) != (expected.dtype, expected.quant) or not shapes_may_match(
            found.shape, expected.shape
        ):
            raise GraphError(f"{node.op} gives {expected}, not {value.type}")
