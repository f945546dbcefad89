"""Removes the control that turns out not to depend on the data, such as a count of a constant mask."""

from collections.abc import Mapping

import numpy as np

from delegate_sdk import ops
from delegate_sdk.errors import InputError
from delegate_sdk.ir import Array, Dim, Graph, Node, Value, dims
from delegate_sdk.ir.graph import subgraph
from delegate_sdk.ir.order import needs, running_order
from delegate_sdk.ops.control import Control, bounds_problem
from delegate_sdk.passes.engine import Replacement, rule


def constant_graph(value: Value) -> Graph | None:
    """A graph with no inputs that gives the value, if it follows from constants alone."""
    nodes: dict[Node, None] = {}
    stack = [value]
    while stack:
        if (current := stack.pop()).is_constant or (node := current.producer) in nodes:
            continue
        if node is None or not node.op.is_static or not current.type.is_static:
            return None
        nodes[node] = None
        stack += node.inputs
    return subgraph(running_order(nodes), [], [value])


def known(value: Value) -> Array | None:
    """The value's elements, if they follow from constants alone."""
    graph = constant_graph(value)
    try:
        return ops.interpreter(graph)()[0] if graph else None
    except InputError:  # it fails, as it will at run time
        return None


@rule("routine")
def drop_passed_check(graph: Graph, node: Node) -> Replacement:
    """check(x, true) -> x"""
    is_check = node.op.labels == ["check"] and node.inputs[1].is_constant
    return node.inputs[0] if is_check and np.all(node.inputs[1].data) else None


def settle_control(graph: Graph) -> bool:
    """Returns whether the graph changed."""
    changed = False
    measured: dict[Value, Node] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Control) or node.op.kind not in ("measure", "cond"):
            continue
        outcome = _fixed_size(node, measured) if node.op.kind == "measure" else _fixed_branch(graph, node, node.op)
        if outcome:
            values, sizes = outcome
            for old, new in zip(node.outputs, values, strict=True):
                graph.replace(old, new)
            graph.remove(node)
            _fill_in(graph, sizes)
            changed = True
    return _drop_unused(graph) or changed


def _fixed_size(node: Node, measured: dict[Value, Node]) -> tuple[list[Value], dict[str, Dim]] | None:
    (count,), (symbol,) = node.inputs, node.op.defines
    if (data := known(count)) is not None:
        return None if bounds_problem(symbol, int(data)) else ([count], {symbol.name: int(data)})
    first = dims.symbol(*measured.setdefault(count, node).op.defines[0])
    (low, high), (least, most) = dims.bounds(first), dims.bounds(dims.symbol(*symbol))
    return ([count], {symbol.name: first}) if measured[count] is not node and least <= low <= high <= most else None


def _fixed_branch(graph: Graph, node: Node, op: Control) -> tuple[list[Value], dict[str, Dim]] | None:
    if (choice := known(node.inputs[0])) is None:
        return None
    with graph.derived_from(node):
        values = graph.inline(op.bodies[0 if choice else 1], node.inputs[1:])
    pairs = [
        pair for old, new in zip(node.outputs, values, strict=True) for pair in zip(old.shape, new.shape, strict=True)
    ]
    return values, {symbol.name: size for old, size in pairs if (symbol := dims.as_symbol(old)) and symbol in op.found}


def _fill_in(graph: Graph, sizes: Mapping[str, Dim]) -> None:
    for node in graph.nodes if sizes else ():
        node.op = node.op.substitute(sizes)
        for value in node.outputs:
            value.type = value.type.substitute(sizes)


def _drop_unused(graph: Graph) -> bool:
    """Pruning leaves the nodes that give a size, since it cannot see who needs that."""
    if not any(node.op.defines for node in graph.nodes):
        return False
    needed: set[dims.Symbol] = set()
    changed = False
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.op.defines) and not any(v.users or graph.is_output(v) for v in node.outputs):
            graph.remove(node)
            changed = True
        else:
            needed |= needs(node)
    return changed
