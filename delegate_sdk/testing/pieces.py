"""Cuts a graph into single nodes and pairs, each with the operands that it really gets.

They are the cases for a user's model, and they show which node of a failing case is wrong.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from delegate_sdk import ops
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.graph import boundary, subgraph
from delegate_sdk.ir.types import FLOAT32
from delegate_sdk.testing.cases import Case
from delegate_sdk.testing.sketch import Scheme


class Piece(NamedTuple):
    name: str  # its ops, joined by +
    graph: Graph
    inputs: Sequence[Array]


def pieces(graph: Graph, inputs: Sequence[Array]) -> Iterator[Piece]:
    """For a static graph: each node alone, and then each with one that reads its result."""
    flat = Graph()
    flat.outputs = _opened(flat, graph, [flat.input(value.name, value.type) for value in graph.inputs])
    flat.outputs = [value for node in flat.nodes for value in node.outputs]
    held = dict(zip((*flat.inputs, *flat.outputs), (*inputs, *ops.interpreter(flat)(*inputs)), strict=True))
    pairs = [[x.producer, node] for node in flat.nodes for x in dict.fromkeys(node.inputs) if x.producer]
    for nodes in (*([node] for node in flat.nodes), *pairs):
        if operands := boundary(flat, nodes)[0]:
            piece = subgraph(nodes, operands, nodes[-1].outputs)
            for index, value in enumerate(piece.inputs):
                value.name = f"x{index}"
            yield Piece("+".join(node.op.name for node in nodes), piece, [held[value] for value in operands])


def _opened(flat: Graph, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Adds the graph's nodes, with fused ones as their bodies."""
    twins = {value: Value(value.name, value.type, value.storage) for value in graph.constants}
    twins.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [twins[value] for value in node.inputs]
        if isinstance(node.op, ops.Fused):
            results = _opened(flat, node.op.body, operands)
        else:
            with flat.deriving(node.name, node.sources):
                results = list(flat.add_node(node.op, operands, [value.type for value in node.outputs]).outputs)
        twins.update(zip(node.outputs, results, strict=True))
    return [twins[value] for value in graph.outputs]


class ModelCases(NamedTuple):
    """The pieces of a user's model that have one name, in the place of a Family."""

    name: str
    found: Sequence[Piece]
    scheme: Scheme = Scheme("from the model", FLOAT32)

    def patience(self, count: int) -> int:
        return len(self.found)

    def cases(self, count: int, seed: int) -> Iterator[Case]:
        return (Case(piece.graph, [piece.inputs], 0, ()) for piece in self.found)

    def shrink(self, case: Case, fails: object) -> Case:
        return case


def model_cases(samples: Iterable[tuple[Graph, Sequence[Array]]]) -> list[ModelCases]:
    """Of pieces that differ only in their numbers, as a network's repeated blocks do, the first stands for all."""
    found: dict[str, dict[object, Piece]] = {}
    for graph, inputs in samples:
        for piece in pieces(graph, inputs):
            found.setdefault(piece.name, {}).setdefault(tuple(map(_form, piece.graph.nodes)), piece)
    return [ModelCases(name, list(kinds.values())) for name, kinds in found.items()]


def _form(node: Node) -> object:
    return node.op, tuple((x.dtype, x.shape, x.is_constant, bool(x.quant)) for x in (*node.inputs, *node.outputs))
