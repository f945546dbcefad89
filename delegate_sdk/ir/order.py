"""What a node must wait for: the nodes whose results it reads, and those that give its named dimensions a value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from delegate_sdk.errors import GraphError
from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Expr, Symbol

if TYPE_CHECKING:
    from delegate_sdk.ir.graph import Graph, Node, Value


def symbols_in(values: Iterable[Value]) -> set[Symbol]:
    sizes = {size for value in values for size in value.shape if isinstance(size, Expr)}
    return {symbol for size in sizes for symbol in dims.symbols(size)}


def needs(node: Node) -> set[Symbol]:
    """The named dimensions that must have a value before it runs."""
    return (node.op.symbols | symbols_in((*node.inputs, *node.outputs))).difference(node.op.defines)


def free_symbols(graph: Graph) -> set[Symbol]:
    """The named dimensions that it takes from outside."""
    needed = symbols_in(graph.inputs).union(*map(needs, graph.nodes))
    return needed.difference(definers(graph.nodes))


def definers(nodes: Iterable[Node]) -> dict[Symbol, Node]:
    return {symbol: node for node in nodes for symbol in node.op.defines}


def awaited(node: Node, defined_by: Mapping[Symbol, Node]) -> Iterator[Node]:
    yield from (value.producer for value in node.inputs if value.producer)
    if defined_by:
        yield from (defined_by[symbol] for symbol in sorted(needs(node) & defined_by.keys()))


def running_order(nodes: Collection[Node]) -> list[Node]:
    """`nodes` by position, except that each comes after those of them that it waits for."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    defined_by = definers(nodes)
    for root in sorted(nodes, key=lambda node: node.position):
        stack = [] if root in finished else [(root, awaited(root, defined_by))]
        finished.setdefault(root, False)
        while stack:
            node, earlier = stack[-1]
            for other in earlier:
                if other not in nodes or finished.get(other):
                    continue
                if other in finished:
                    raise GraphError(f"{other.name} depends on itself")
                finished[other] = False
                stack.append((other, awaited(other, defined_by)))
                break
            else:
                finished[node] = True
                order.append(stack.pop()[0])
    return order
