"""Compiles regions into steps, and puts a method's steps in order."""

import dataclasses
from collections.abc import Sequence

from delegate_sdk.errors import GraphError
from delegate_sdk.format.program import Declined, Step, Variant, interface
from delegate_sdk.hooks import Payload
from delegate_sdk.ir import Decline, Graph, Node
from delegate_sdk.ir.graph import boundary, subgraph
from delegate_sdk.lowering.offers import Offers
from delegate_sdk.lowering.regions import levels, regions
from delegate_sdk.lowering.target import Delegated, Target
from delegate_sdk.ops.fused import collapse
from delegate_sdk.passes import merge_duplicates


def delegate(graph: Graph, targets: Sequence[Target]) -> Variant:
    """Gives `graph`, which is used up, to each backend in turn and the rest to the host."""
    declined: list[Declined] = []
    for index, target in enumerate(targets):
        offers = Offers(graph, target, targets[index + 1 :])
        offers.make()
        for nodes, problem in regions(graph, offers.claimed, target.plugin.backend.limits):
            step = _compile(graph, nodes, target) if problem is None else problem
            if isinstance(step, Decline):
                offers.decline(nodes, step.reason)
            else:
                collapse(graph, nodes, Delegated(step), step.inputs, step.outputs)
        offers.withdraw()
        declined += [
            Declined(node.name, node.op.labels[0], target.name, offers.reasons[node], source_line(node))
            for node in graph.nodes
            if node in offers.reasons
        ]
    return Variant(tuple(graph.inputs), graph.outputs, tuple(_schedule(graph)), tuple(declined))


def source_line(node: Node) -> str:
    return next((source.line for source in node.sources if source.line), "")


def _labels(graph: Graph) -> tuple[str, ...]:
    return tuple(label for node in graph.nodes for label in node.op.labels)


def _compile(whole: Graph, nodes: Sequence[Node], target: Target) -> Step | Decline:
    plugin, about = target.plugin, f"the region that starts at {nodes[0].name}"
    inputs, outputs = boundary(whole, nodes)
    graph = subgraph(nodes, inputs, outputs)
    merge_duplicates(graph)
    if plugin.implements("delegate_optimize"):
        answer = plugin.call("delegate_optimize", about, graph=graph, options=target.options)
        if isinstance(answer, Decline):
            return answer
        graph = answer or graph
        try:
            graph.prune()
            graph.verify()
        except GraphError as error:
            raise plugin.fault("delegate_optimize", about, str(error)) from None
        for what, old, new in (("inputs", inputs, graph.inputs), ("outputs", outputs, graph.outputs)):
            before, after = [v.type for v in old], [v.type for v in new]
            if before != after:
                raise plugin.fault("delegate_optimize", about, f"the {what} were {before} and are now {after}")
    answer = plugin.call("delegate_serialize", about, graph=graph, options=target.options)
    if isinstance(answer, Decline):
        return answer
    payload = answer if isinstance(answer, Payload) else Payload(bytes(answer or b""))
    kept = graph if payload.keep_graph else interface(inputs, outputs)
    backend = plugin.backend
    return Step(
        backend.name, kept, tuple(inputs), tuple(outputs), payload, _labels(graph), backend.version, backend.package
    )


def _schedule(graph: Graph) -> list[Step]:
    """Delegate steps, with as few host steps between them as dependencies allow."""
    delegated = {node for node in graph.nodes if isinstance(node.op, Delegated)}
    rounds: dict[tuple[int, bool], list[Node]] = {}
    for node, level in levels(graph, delegated).items():
        rounds.setdefault((level, node in delegated), []).append(node)
    steps = []
    for (_, is_delegated), nodes in sorted(rounds.items(), key=lambda item: item[0]):
        if is_delegated:
            steps += [dataclasses.replace(n.op.step, inputs=n.inputs) for n in nodes if isinstance(n.op, Delegated)]
        else:
            inputs, outputs = boundary(graph, nodes)
            body = subgraph(nodes, inputs, outputs)
            steps.append(Step(None, body, tuple(inputs), tuple(outputs), ops=_labels(body)))
    return steps
