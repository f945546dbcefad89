"""A node that carries its meaning as a graph of core ops, and the loop that runs a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.ir.dims import Dim, Symbol
from delegate_sdk.ir.graph import Graph, Node, Value, boundary, subgraph
from delegate_sdk.ir.op import Kernel, Op
from delegate_sdk.ir.order import free_symbols
from delegate_sdk.ir.types import Array, TensorType, shapes_may_match
from delegate_sdk.ops.registry import register


def _packed_table(node: Node, kernel: Kernel) -> list[Any]:
    """A 4-bit table as it lies in the file, if the kernel only picks rows of it: unpacking all would take long."""
    storage = node.inputs[0].storage if getattr(kernel, "picks_rows", False) else None
    return [storage] if hasattr(storage, "__getitem__") else []


def interpreter(graph: Graph, kernel_for: Callable[[Node], Kernel] | None = None) -> Kernel:
    """A function from a static graph's inputs to its outputs, which may be views of inputs or constants."""
    last_use = {value: node for node in graph.nodes for value in (*node.outputs, *node.inputs)}
    steps = [
        (
            node,
            kernel := kernel_for(node) if kernel_for else node.op.kernel(node),
            _packed_table(node, kernel),
            [v for v in dict.fromkeys((*node.inputs, *node.outputs)) if last_use[v] is node and not graph.is_output(v)],
        )
        for node in graph.nodes
    ]

    def run(*inputs: Array) -> list[Array]:
        live = dict(zip(graph.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for node, kernel, table, finished in steps:
                try:
                    results = kernel(*table, *[v.data if v.is_constant else live[v] for v in node.inputs[len(table) :]])
                except InputError as error:
                    raise InputError(f"{node.name}: {error}") from None
                live.update(zip(node.outputs, results, strict=True))
                for value in finished:
                    live.pop(value, None)
        return [v.data if v.is_constant else live[v] for v in graph.outputs]

    return run


@register
class Fused(Op):
    """A backend's own op, called `kind`. Its `body` is what it means, so the reference runtime can run it.

    `parameters` are numbers or strings for the backend's kernel; they must not change the meaning.
    """

    name = "fused"
    sees_quantization = True
    kind: str
    body: Graph
    parameters: tuple[bool | int | float | str, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [label for node in self.body.nodes for label in node.op.labels]

    @property
    def is_static(self) -> bool:
        return self.body.is_static

    @property
    def symbols(self) -> set[Symbol]:
        return free_symbols(self.body)

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        for given, value in zip(inputs, self.body.inputs, strict=True):
            fits = (given.dtype, given.quant) == (value.dtype, value.quant) and shapes_may_match(
                given.shape, value.shape
            )
            if not fits:
                raise GraphError(f"its body takes {value.type}")
        self.body.verify()
        return [value.type for value in self.body.outputs]

    def substitute(self, sizes: Mapping[str, Dim]) -> Self:
        return self.replace(body=self.body.copy(sizes))

    def kernel(self, node: Node) -> Kernel:
        return interpreter(self.body)

    def arithmetic(self, node: Node) -> Dim:
        total: Dim = 0
        for member in self.body.nodes:
            total = total + member.op.arithmetic(member)
        return total

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"fused<{self.kind}: {', '.join(self.labels)}>"


def fuse(graph: Graph, nodes: Sequence[Node], kind: str, parameters: tuple[bool | int | float | str, ...] = ()) -> Node:
    """Replaces `nodes`, given in running order, by one Fused node with the same result values.

    Its inputs leave out constants, which stay in the body. No path may leave the nodes and come back.
    """
    inputs, outputs = boundary(graph, nodes)
    return collapse(graph, nodes, Fused(kind, subgraph(nodes, inputs, outputs), parameters), inputs, outputs)


def collapse(graph: Graph, nodes: Sequence[Node], op: Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> Node:
    for node in nodes:
        graph.remove(node)
    sources = tuple(dict.fromkeys(source for node in nodes for source in node.sources))
    return graph.insert(Node(op, inputs, outputs, sources, max(node.position for node in nodes)))
