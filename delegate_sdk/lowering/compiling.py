"""Sends one region through a backend's optimize and serialize hooks, and checks what comes back."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from delegate_sdk import ops
from delegate_sdk.errors import GraphError
from delegate_sdk.format.parts import Step, interface
from delegate_sdk.hooks import Payload, in_place_updates
from delegate_sdk.ir import Decline, Dim, Graph, Node, Value
from delegate_sdk.ir.graph import boundary, subgraph
from delegate_sdk.lowering.target import Target
from delegate_sdk.passes import merge_duplicates


def labels(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(label for node in nodes for label in node.op.labels)


def compile_region(whole: Graph, nodes: Sequence[Node], target: Target) -> Step | Decline:
    plugin, about = target.plugin, f"the region that starts at {nodes[0].name}"
    inputs, outputs = boundary(whole, nodes)
    graph = subgraph(nodes, inputs, outputs)
    if merge_duplicates(graph) and len(set(graph.outputs)) < len(outputs):
        graph = subgraph(nodes, inputs, outputs)  # a backend may rely on one external id for each value

    def check(hook: str) -> None:
        try:
            _check_region(graph, inputs, outputs)
        except GraphError as error:
            raise plugin.fault(hook, about, str(error)) from None

    if plugin.implements("delegate_optimize"):
        answer = plugin.call("delegate_optimize", about, graph=graph, options=target.options)
        if isinstance(answer, Decline):
            return answer
        graph = answer or graph
        graph.prune()
        check("delegate_optimize")
    before = _structure(graph)
    answer = plugin.call("delegate_serialize", about, graph=graph, options=target.options)
    if isinstance(answer, Decline):
        return answer
    if _structure(graph) != before:
        check("delegate_serialize")
    payload = answer if isinstance(answer, Payload) else Payload(answer or b"")
    if payload.keep_graph and (foreign := next(_foreign_nodes(graph), None)):
        problem = f"{foreign.name} is a {foreign.op.name}, which is not a core op; give it a body with ops.fuse"
        raise plugin.fault("delegate_optimize", about, problem)
    # A slice of a weight is a view that is taken at load, not an op that runs.
    running = (node for node in graph.nodes if not (node.op.name == "slice" and node.inputs[0].is_constant))
    payload = dataclasses.replace(payload, data=bytes(payload.data))
    if plugin.implements("delegate_link"):
        target.graphs[id(payload)] = graph, payload
    native = plugin.backend.library is not None
    return Step(
        plugin.name,
        graph if payload.keep_graph else interface(inputs, outputs),
        tuple(inputs),
        tuple(outputs),
        payload,
        labels(running),
        plugin.backend.version,
        plugin.backend.package,
        native,
        in_place_updates(graph) if payload.keep_graph or native else {},  # a Python backend finds them in its graph
        None if payload.keep_graph else _arithmetic(nodes),
        rounding=plugin.backend.rounding,
    )


def _arithmetic(nodes: Sequence[Node]) -> Dim | None:
    try:
        return sum(node.op.arithmetic(node) for node in nodes)
    except GraphError:  # the expression is too long
        return None


def _structure(graph: Graph) -> object:
    nodes = [(id(node.op), node.inputs, [(v, id(v.type)) for v in node.outputs]) for node in graph.nodes]
    return [(v, id(v.type)) for v in graph.inputs], graph.outputs, nodes


def _check_region(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    graph.verify()
    for what, old, new in (("inputs", inputs, graph.inputs), ("outputs", outputs, graph.outputs)):
        if [v.type for v in old] != [v.type for v in new]:
            raise GraphError(f"the {what} were {list(old)} and are now {list(new)}; their types must stay")
        before, after = [v.name for v in old], [v.name for v in new]
        if what == "inputs" and before != after and sorted(before) == sorted(after):
            raise GraphError(f"the inputs were {before} and are now {after}; their order is their external ids")


def _foreign_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if ops.OPS.get(node.op.name) is not type(node.op):
            yield node
        elif isinstance(node.op, ops.Fused):
            yield from _foreign_nodes(node.op.body)
