"""Splits a graph into a sender's and a receiver's. Nothing here needs torch.

The sender returns a dict: the cut's identity under CUT, then the tensors that cross. The receiver takes that
dict as its keyword argument SENT.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.errors import DelegateError, GraphError, UnsupportedError
from delegate_sdk.ir import Dim, Graph, Node, Value, dims, formulas
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.graph import subgraph
from delegate_sdk.ir.order import definers, needs, symbols_in
from delegate_sdk.ir.signature import GENERATOR, Signature, Tree
from delegate_sdk.ir.types import is_float
from delegate_sdk.ops.control import bodies_in
from delegate_sdk.ops.rowwise import DequantizeRowwise, Layout, QuantizeRowwise

CUT, SENT = "cut", "sent"
Half = tuple[Graph, Signature]


def split(
    graph: Graph,
    signature: Signature,
    places: Mapping[str, Collection[str]],
    bits: int,
    trailer: str | None = None,
    hand_over: str | None = None,
    complex_sources: Collection[str] = (),
) -> tuple[Half, Half]:
    """Cuts after the nodes that came from each place's sources. Uses `graph` up."""
    layout = Layout.of(bits, trailer)
    if hand_over not in (None, "bfloat16", "float16", "float32"):
        raise DelegateError(f"hand_over must be 'bfloat16', 'float16', 'float32' or None, not {hand_over!r}")
    if GENERATOR in signature.reads:
        raise UnsupportedError(
            "a model that draws random numbers cannot be cut; call eval() before export, or pass the noise as an input"
        )
    if signature.reads or signature.mutates:
        raise UnsupportedError(
            "a model that changes its buffers or inputs cannot be cut; return the new values instead"
        )
    if SENT in signature.arguments.keys:
        raise UnsupportedError(f"the receiver needs the argument name {SENT!r}; rename the model's")
    graph.prune()
    named, sending, crossing = _crossing(graph, places)
    wire, results = [], []
    for value in crossing:
        if value.producer and value.producer in named and is_float(value.dtype):
            if any(source.name in complex_sources for source in value.producer.sources):
                raise UnsupportedError(f"{value.name} is complex, and only real rows can be packed; cut elsewhere")
            packed, restored = _round_trip(graph, value, sending, layout, hand_over)
            wire.append(packed)
            results.append(restored)
        elif not hand_over or value.producer in named:
            wire.append(value)
            results.append(value)
    leaves = (Tree("tensor"),) * len(results)
    if hand_over:
        signature = signature._replace(result=leaves[0] if len(results) == 1 else Tree("tuple", leaves))
        graph.outputs = results

    sender = _Side(graph, signature, wire, (), set())
    sender.take_arguments_for(sender.needs)
    # What the sender has worked out, from the data or by a formula, is to the receiver a size of its inputs.
    receiver = _Side(graph, signature, graph.outputs, wire, symbols_in(wire) | definers(sending).keys())
    # A guard on sizes from both sides can only be checked by the receiver.
    receiver.add_needs(_symbols(guard.condition for guard in signature.guards))
    receiver.take_arguments_for({symbol for symbol in receiver.needs if symbol not in sender.knows})
    wire = [*_size_carriers(graph, receiver.needs - receiver.knows, wire), *wire]

    identity = Tree("constant", value=_fingerprint(graph, wire))
    message = Tree("dict", (identity, *[Tree("tensor")] * len(wire)), (CUT, *(f"t{i}" for i in range(len(wire)))))
    return sender.half(wire, (), message, None), receiver.half(graph.outputs, wire, signature.result, message)


def _crossing(graph: Graph, places: Mapping[str, Collection[str]]) -> tuple[set[Node], set[Node], list[Value]]:
    """The named nodes, the sender's, and the values that leave it. What no input affects never has to cross."""
    varying = set(graph.inputs)
    for node in graph.nodes:
        if node.op.defines or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    named: set[Node] = set()
    for place, sources in places.items():
        found = [n for n in graph.nodes if n.output in varying and any(s.name in sources for s in n.sources)]
        if not found:
            raise UnsupportedError(f"{place!r} computes nothing from the model's inputs; cut somewhere else")
        named.update(found)
    sending = set(_ancestors(graph, [value for node in named for value in node.outputs], (), ()))
    made = (value for node in graph.nodes if node in sending for value in node.outputs if value in varying)
    return named, sending, [value for value in made if graph.is_output(value) or not sending.issuperset(value.users)]


def _round_trip(
    graph: Graph, value: Value, sending: set[Node], layout: Layout, hand_over: str | None
) -> tuple[Value, Value]:
    """Adds quantize and dequantize, and makes the receiver read the result. The sender keeps the exact value."""
    assert value.producer is not None
    readers = [user for user in value.users if user not in sending]
    try:
        with graph.derived_from(value.producer):
            packed = graph.add(QuantizeRowwise(*layout), value)
            restored = graph.add(DequantizeRowwise(*layout, DTYPES[hand_over] if hand_over else value.dtype), packed)
            if restored.shape != value.shape:  # a named column count, spelled another way
                restored = graph.add(ops.Reshape(value.shape), restored)
    except GraphError as error:
        raise UnsupportedError(f"{value.name} cannot cross the cut: {error}") from None
    for node in readers:
        graph.remove(node)
        node.inputs = tuple(restored if operand is value else operand for operand in node.inputs)
        graph.insert(node)
    graph.outputs = [restored if output is value else output for output in graph.outputs]
    return packed, restored


def _ancestors(
    graph: Graph, values: Sequence[Value], given: Collection[Value], told: Collection[dims.Symbol]
) -> list[Node]:
    """In running order, the nodes that it takes to compute `values` from `given`, the sizes `told`, and the inputs."""
    defined_by = {symbol: node for symbol, node in definers(graph.nodes).items() if symbol not in told}

    def sources(read: Iterable[Value], sizes: set[dims.Symbol]) -> list[Node]:
        made = [value.producer for value in read if value.producer and value not in given]
        return made + [defined_by[symbol] for symbol in sizes & defined_by.keys()]

    found: set[Node] = set()
    stack = sources(values, symbols_in(values))
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += sources(node.inputs, needs(node))
    return [node for node in graph.nodes if node in found]


def _symbols(sizes: Iterable[Dim]) -> set[dims.Symbol]:
    return {symbol for size in sizes for symbol in dims.symbols(size)}


def _operands(derived: formulas.Derived) -> set[dims.Symbol]:
    return _symbols(leaf for leaf in formulas.leaves(derived.formula) if isinstance(leaf, dims.Expr))


def _size_carriers(graph: Graph, unknown: set[dims.Symbol], wire: Sequence[Value]) -> list[Value]:
    """Empty tensors whose shapes tell the receiver the sizes that it cannot read off anything else."""
    carriers = []
    for symbol in sorted(unknown):
        if symbol.low < 0:
            raise UnsupportedError(
                f"the size {symbol.name} would have to cross the cut, and may be negative; "
                "say that it is not with torch._check, or cut somewhere else"
            )
        size = dims.symbol(*symbol)
        if {dim for value in wire for dim in value.shape if symbol in dims.symbols(dim)} != {size}:
            carriers.append(graph.add(ops.Expand((size, 0)), graph.constant(np.empty((1, 0), np.uint8))))
    return carriers


class _Side:
    """Which of the model's arguments one half takes: those that it reads, or learns a size from."""

    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        outputs: Sequence[Value],
        given: Sequence[Value],
        told: set[dims.Symbol],
    ) -> None:
        self._graph, self._signature, self._told = graph, signature, told
        inputs = iter(graph.inputs)
        self._leaves = [[next(inputs) for _ in range(tree.leaves)] for tree in signature.arguments.children]
        nodes = _ancestors(graph, outputs, given, told)
        read = {*outputs, *(value for node in nodes for value in node.inputs)}
        self._taken = {index for index, leaves in enumerate(self._leaves) if not read.isdisjoint(leaves)}
        self.needs: set[dims.Symbol] = set()
        self.add_needs(symbols_in((*outputs, *given)).union(*map(needs, nodes)).difference(definers(nodes)))

    def add_needs(self, symbols: set[dims.Symbol]) -> None:
        """For a derived dimension that it is not told, it needs those of the formula."""
        self.needs |= symbols
        for derived in reversed(self._signature.derived):
            if derived.size in self.needs and derived.size not in self._told:
                self.needs = self.needs - {derived.size} | _operands(derived)

    @property
    def knows(self) -> set[dims.Symbol]:
        return symbols_in(value for index in self._taken for value in self._leaves[index])

    def take_arguments_for(self, symbols: set[dims.Symbol]) -> None:
        for index, leaves in enumerate(self._leaves):
            if symbols_in(leaves) & (symbols - self.knows):
                self._taken.add(index)

    def half(self, outputs: Sequence[Value], given: Sequence[Value], result: Tree, message: Tree | None) -> Half:
        whole, taken = self._signature, sorted(self._taken)
        # Arguments that export fixed stay, by keyword, so that another value is still refused.
        fixed = [index for index, tree in enumerate(whole.arguments.children) if tree.kind == "constant"]
        arguments = {whole.arguments.keys[index]: whole.arguments.children[index] for index in (*taken, *fixed)}
        if message:
            arguments[SENT] = message
        inputs = [*(value for index in taken for value in self._leaves[index]), *given]
        known, own = symbols_in(inputs), []
        for derived in whole.derived:
            if derived.size not in known and _operands(derived) <= known:
                known.add(derived.size)
                own.append(derived)
        return subgraph(_ancestors(self._graph, outputs, given, self._told), inputs, outputs), Signature(
            Tree("dict", tuple(arguments.values()), tuple(arguments)),
            sum(index < whole.positional for index in taken),
            result,
            guards=tuple(guard for guard in whole.guards if _symbols([guard.condition]) <= known),
            cautions=tuple(guard for guard in whole.cautions if _symbols([guard.condition]) <= known),
            derived=tuple(own),
        )


def _weights(graph: Graph) -> Iterator[Any]:
    yield from (value.data for value in graph.constants)
    yield from (part for value in graph.values if value.quant for part in (value.quant.scale, value.quant.zero_point))
    for body in bodies_in(graph):
        yield from _weights(body)


def _fingerprint(graph: Graph, wire: Sequence[Value]) -> str:
    """Equal for the same model, weights and cut."""
    digest = hashlib.sha256(f"{graph}{wire}".encode())
    for array in _weights(graph):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
