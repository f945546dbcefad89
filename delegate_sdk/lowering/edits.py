"""Trial changes to a graph, which can be taken back without a trace."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.ir.order import needs, running_order
from delegate_sdk.passes import constant_folder
from delegate_sdk.passes.cleanup import FOLDING_ALLOWANCE_BYTES
from delegate_sdk.passes.engine import attempt

_fold_small, _fold_any = constant_folder(FOLDING_ALLOWANCE_BYTES), constant_folder(math.inf)
_WEIGHT_OPS = ("dequantize", "permute", "convert")  # of a constant, they give a weight that backends want to pack


class Edit(NamedTuple):
    """`added` gives the very same values as `removed` did."""

    removed: Sequence[Node]
    added: Sequence[Node]
    positions: dict[Node, int]  # as they were, for nodes that it moved


class Editor:
    """Keeps positions from falling along any edge, which is what bounds the search for cycles."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._names = {value.name for value in graph.values}
        for position, node in enumerate(graph.nodes):
            node.position = position

    def substitute(self, nodes: Sequence[Node], results: Sequence[Value], added: Sequence[Node]) -> Edit | None:
        """Has the new nodes `added`, whose `results` are those of the last of `nodes`, take their place."""
        graph, outputs = self.graph, nodes[-1].outputs
        if len(set(results)) < len(results) or not {value.producer for value in results} <= set(added):
            graph.prune(added)
            return None
        for old, new in zip(outputs, results, strict=True):
            assert new.producer is not None
            graph.replace(new, old)
            new.producer.outputs = tuple(old if value is new else value for value in new.producer.outputs)
            old.producer = new.producer
        for node in added:
            node.position = nodes[-1].position
            folder = _fold_any if node.op.name in _WEIGHT_OPS else _fold_small
            if set(node.outputs).isdisjoint(outputs) and (folded := attempt(graph, node, folder)):
                for old, new in zip(node.outputs, folded[0], strict=True):
                    graph.replace(old, new)
        graph.prune(added)  # before `nodes` go, so that only new nodes can be unused
        for node in nodes:
            graph.remove(node)
        parts = [node for node in added if node in graph]
        for part in parts:
            for value in part.outputs:
                if value not in outputs:
                    value.name = self._fresh(f"{nodes[0].name}.{part.op.name}")
        return Edit([*nodes, *self._remove_unused(nodes)], parts, {})

    def fuse(self, members: Collection[Node], kind: str) -> Edit | Decline:
        last = max(member.position for member in members)
        moved: dict[Node, int] = {}
        stack = [user for user in _users(members) if user not in members]
        while stack:
            node = stack.pop()
            if node in members:
                return Decline(f"its pattern {kind} cannot run as one: a path leaves it and comes back at {node.name}")
            if node not in moved and node.position <= last:
                moved[node] = node.position
                stack += [*_users([node]), *self._sized_by(node)]
        for node in moved:
            node.position = last
        ordered = running_order(dict.fromkeys(members))
        return Edit(ordered, [ops.fuse(self.graph, ordered, kind)], moved)

    def undo(self, edit: Edit) -> bool:
        """Takes `edit` back, unless a compiled region or an edit that stays has come to depend on it."""
        graph, added, removed = self.graph, set(edit.added), set(edit.removed)
        restored = {value for node in removed for value in node.outputs}
        inner = (value for node in added for value in node.outputs if value not in restored)
        needed = (value for node in removed for value in node.inputs if value not in restored)
        if not (
            all(node in graph for node in added)
            and all(added.issuperset(value.users) for value in inner)
            and all(value.producer is None or value.producer in graph for value in needed)
        ):
            return False
        for node in edit.added:
            graph.remove(node)
        for node in edit.removed:
            graph.insert(node)
        for node, position in edit.positions.items():
            node.position = position
        return True

    def _sized_by(self, node: Node) -> list[Node]:
        given = set(node.op.defines)
        return [other for other in self.graph.nodes if not given.isdisjoint(needs(other))] if given else []

    def _remove_unused(self, readers: Sequence[Node]) -> list[Node]:
        """Removes and lists the nodes that only `readers`, which are gone, had need of."""
        graph, gone = self.graph, []
        stack = [value.producer for node in readers for value in node.inputs]
        while stack:
            node = stack.pop()
            if node and node in graph and not graph.is_needed(node):
                graph.remove(node)
                gone.append(node)
                stack += [value.producer for value in node.inputs]
        return gone

    def _fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._names:
            name = f"{stem}.{(count := count + 1)}"
        self._names.add(name)
        return name


def _users(nodes: Iterable[Node]) -> list[Node]:
    return [user for node in nodes for value in node.outputs for user in value.users]
