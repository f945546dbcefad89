"""A frame's steps as one graph of core ops, with steps and fused nodes opened up."""

from collections.abc import Mapping, Sequence

import numpy as np

from delegate_sdk.hooks.answers import Rounding
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ops import Fused
from delegate_sdk.runtime.reference import kernel_of
from delegate_sdk.tools.compare.frames import Observed


class Flat:
    """The graph's inputs are the frame's, and what its opaque steps, branches and loops returned."""

    def __init__(self, steps: Sequence[Observed]) -> None:
        self.graph = Graph()
        self.twins: dict[Value, Value] = {}  # for the values of the steps' graphs
        self._seen: dict[Value, Array] = {}
        self.arguments: dict[str, Value] = {}  # those inputs but for opaque steps' results, by name
        self._count = 0
        crossing: dict[Value, Value] = {}
        for step, graph, values, *_ in steps:
            for outer, inner in zip(step.inputs, graph.inputs, strict=True):
                if outer not in crossing:
                    crossing[outer] = self.arguments[outer.name] = self.graph.input(outer.name, inner.type)
            if step.payload.keep_graph:
                self.twins |= self._inline(graph, [crossing[value] for value in step.inputs])
            else:
                self.twins.update(zip(graph.inputs, map(crossing.__getitem__, step.inputs), strict=True))
                self.twins |= {value: self.graph.input(value.name, value.type) for value in graph.outputs}
            crossing.update(zip(step.outputs, (self.twins[value] for value in graph.outputs), strict=True))
            self._seen |= {self.twins[value]: array for value, array in values.items()}

    def _inline(self, graph: Graph, inputs: Sequence[Value]) -> dict[Value, Value]:
        twins = {value: Value(value.name, value.type, value.storage) for value in graph.constants}
        twins.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [twins[value] for value in node.inputs]
            if isinstance(node.op, Fused):
                inner = self._inline(node.op.body, operands)
                results = [inner[value] for value in node.op.body.outputs]
            else:
                results = [Value(value.name, value.type) for value in node.outputs]
                self._count += 1
                self.graph.insert(Node(node.op, operands, results, node.sources, self._count))
            twins.update(zip(node.outputs, results, strict=True))
        return twins

    def evaluate(self) -> dict[Value, Array]:
        """Every value: as it was seen, or else as the reference runtime computes it from those that were."""
        values = dict(self._seen)
        for node in self.graph.nodes:
            if not all(value in values for value in node.outputs):
                values.update(zip(node.outputs, run_node(node, values), strict=True))
        return values


def run_node(node: Node, values: Mapping[Value, Array], rounding: Rounding | None = None) -> Sequence[Array]:
    with np.errstate(all="ignore"):
        return kernel_of(node, rounding)(*(v.data if v.is_constant else values[v] for v in node.inputs))
