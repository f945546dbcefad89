"""Gives a method's graph to the backends in turn, and puts the steps in order."""

import dataclasses
from collections.abc import Sequence

from delegate_sdk.format.parts import ControlStep, Declined, Step, Variant
from delegate_sdk.hooks import in_place_updates
from delegate_sdk.ir import Decline, Graph, Node
from delegate_sdk.ir.dims import Symbol
from delegate_sdk.ir.graph import boundary, subgraph
from delegate_sdk.ir.order import needs
from delegate_sdk.lowering.compiling import labels
from delegate_sdk.lowering.edits import Editor
from delegate_sdk.lowering.offers import Offers
from delegate_sdk.lowering.regions import levels
from delegate_sdk.lowering.salvage import compile_claimed
from delegate_sdk.lowering.target import Delegated, Target
from delegate_sdk.ops.control import Control
from delegate_sdk.ops.fused import collapse
from delegate_sdk.passes.engine import attempt
from delegate_sdk.passes.patterns import HOST_RULES


def delegate(graph: Graph, targets: Sequence[Target]) -> Variant:
    """Gives `graph`, which is used up, to each backend in turn and the rest to the host."""
    declined: list[Declined] = []
    for index, target in enumerate(targets):
        offers = Offers(graph, target, targets[index + 1 :])
        offers.make()
        for nodes, step in compile_claimed(graph, offers.claimed, target):
            if isinstance(step, Decline):
                offers.decline(nodes, step.reason)
            else:
                collapse(graph, nodes, Delegated(step, _sizes(nodes)), step.inputs, step.outputs)
        offers.withdraw()
        declined += [
            Declined(node.name, node.op.labels[0], target.name, offers.reasons[node], source_line(node))
            for node in graph.nodes
            if node in offers.reasons
        ]
    editor = Editor(graph)
    for rule in HOST_RULES:
        for node in [node for node in graph.nodes if node.op.name in rule.ops]:
            if node in graph and (outcome := attempt(graph, node, rule)):
                editor.substitute([node], *outcome)
    return Variant(tuple(graph.inputs), graph.outputs, tuple(_schedule(graph, targets)), tuple(declined))


def source_line(node: Node) -> str:
    return next((source.line for source in node.sources if source.line), "")


def _sizes(nodes: Sequence[Node]) -> frozenset[Symbol]:
    return frozenset().union(*map(needs, nodes))


def _names(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(sorted(size.name for size in _sizes(nodes)))


def _schedule(graph: Graph, targets: Sequence[Target]) -> list[Step | ControlStep]:
    """Delegate and control steps, with as few host steps between them as dependencies allow."""
    alone = {node for node in graph.nodes if isinstance(node.op, Delegated | Control)}
    rounds: dict[tuple[int, bool], list[Node]] = {}
    for node, level in levels(graph, alone).items():
        rounds.setdefault((level, node in alone), []).append(node)
    steps: list[Step | ControlStep] = []
    for (_, are_alone), nodes in sorted(rounds.items(), key=lambda item: item[0]):
        steps += [_own_step(node, targets) for node in nodes] if are_alone else [_host_step(graph, nodes)]
    return steps


def _own_step(node: Node, targets: Sequence[Target]) -> Step | ControlStep:
    op = node.op
    if isinstance(op, Delegated):
        return dataclasses.replace(op.step, inputs=node.inputs, dimensions=_names([node]))
    assert isinstance(op, Control)
    bodies = tuple(delegate(body.copy(), targets) for body in op.bodies)
    return ControlStep(op.kind, node.inputs, node.outputs, bodies, op.carried, op.scanned, op.found)


def _host_step(graph: Graph, nodes: Sequence[Node]) -> Step:
    inputs, outputs = boundary(graph, nodes)
    body = subgraph(nodes, inputs, outputs)
    step = Step(None, body, tuple(inputs), tuple(outputs), ops=labels(body.nodes), updates=in_place_updates(body))
    return dataclasses.replace(step, dimensions=_names(nodes))
