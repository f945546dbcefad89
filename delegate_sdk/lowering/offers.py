"""Offers each node to one backend, in the forms that it asks for: as it is, prepared, unfolded, or expanded.

A form takes the place of its nodes and gives the very same values, so taking it back leaves no trace.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from delegate_sdk import ops
from delegate_sdk.errors import GraphError
from delegate_sdk.hooks import Claim
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.ir.graph import running_order
from delegate_sdk.lowering.target import Delegated, Target, arithmetic, is_folded
from delegate_sdk.passes import Rule, constant_folder
from delegate_sdk.passes.cleanup import FOLDING_ALLOWANCE_BYTES
from delegate_sdk.passes.engine import attempt
from delegate_sdk.passes.qdq import CLAMPS

_fold_small, _fold_any = constant_folder(FOLDING_ALLOWANCE_BYTES), constant_folder(math.inf)
_MAX_DEPTH = 6  # forms of forms


class _Form(NamedTuple):
    replaced: Sequence[Node]
    added: Sequence[Node]


class Offers:
    def __init__(self, graph: Graph, target: Target, later: Sequence[Target]) -> None:
        self.graph, self.target, self.later = graph, target, later
        self.claimed: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        self._forms: list[_Form] = []

    def make(self) -> None:
        nodes = self.graph.nodes
        for position, node in enumerate(nodes):
            node.position = position
        for node in nodes:
            if node in self.graph and not isinstance(node.op, Delegated):
                self._offer(node, 0)
        for node in [node for node in self.graph.nodes if node in self.claimed and self._is_at_edge(node)]:
            if self.target.qdq(node).edge == "outside":
                self.decline([node], f"it keeps {node.op.name} outside its edge")

    def decline(self, nodes: Sequence[Node], reason: str) -> None:
        self.claimed.difference_update(nodes)
        self.reasons.update(dict.fromkeys(nodes, reason))

    def withdraw(self, keep: int = 0) -> None:
        """Takes back each form, after the first `keep`, of which nothing has been compiled."""
        while len(self._forms) > keep:
            form = self._forms.pop()
            if all(node in self.graph for node in form.added):
                reasons = [self.reasons[node] for node in form.added if node in self.reasons]
                for node in form.added:
                    self.graph.remove(node)
                    self.claimed.discard(node)
                for node in form.replaced:
                    self.graph.insert(node)
                    if reasons:
                        self.reasons.setdefault(node, reasons[0])

    def _is_at_edge(self, node: Node) -> bool:
        if node.op.name == "quantize":
            return node.inputs[0].producer not in self.claimed
        leaves = self.graph.is_output(node.output) or not self.claimed.issuperset(node.output.users)
        return node.op.name == "dequantize" and leaves

    def _offer(self, node: Node, depth: int) -> bool:
        answer = self.target.ask(self.graph, node)
        if not isinstance(answer, Decline):
            self.claimed.add(self._fuse(node, answer) if isinstance(answer, Claim) else node)
            return True
        if depth < _MAX_DEPTH and self._offer_other_forms(node, depth + 1):
            return True
        self.reasons[node] = answer.reason
        return False

    def _offer_other_forms(self, node: Node, depth: int) -> bool:
        for rule in self.target.plugin.backend.prepare:
            if (not rule.ops or node.op.name in rule.ops) and self._offer_prepared(node, rule, depth):
                return True
        if is_folded(node) and not node.op.sees_quantization:
            return self.target.qdq(node).explicit and self._offer_explicit(node, depth)
        with self.graph.derived_from(node) as added:
            result = node.op.expand(self.graph, *node.inputs)
        if result is None or any(later.ask(self.graph, node) for later in self.later):
            self.graph.prune(added)
            return False
        return self._try(
            [node], [result], added, depth, lambda taken, left: not left or arithmetic(taken) > arithmetic(left)
        )

    def _offer_prepared(self, node: Node, rule: Rule, depth: int) -> bool:
        try:
            outcome = attempt(self.graph, node, rule)
        except Exception as error:
            raise self.target.plugin.fault(f"its rule {rule.name}", node.name, str(error)) from error
        return outcome is not None and self._try([node], *outcome, depth, lambda taken, left: not left)

    def _offer_explicit(self, node: Node, depth: int) -> bool:
        graph, chain = self.graph, [node]
        # linear -> relu was one float pair before folding; a q and dq between them would be pure waste.
        follower = graph.sole_user(node.output) if len(node.outputs) == 1 and node.output.quant else None
        if follower and follower.op.name in CLAMPS and follower.output.type == node.output.type:
            chain.append(follower)
        for members in (chain, [node])[: len(chain)]:
            with graph.derived_from(*members) as added:
                values = [graph.add(ops.Dequantize(), v) if v.quant else v for v in node.inputs]
                for member in members:
                    if member.op.name != "rescale":
                        with graph.derived_from(member):
                            values = [*graph.add_node(member.op, values, [v.type.real for v in member.outputs]).outputs]
                results = [
                    graph.add(ops.Quantize(), value, like=old.type) if old.quant else value
                    for value, old in zip(values, members[-1].outputs, strict=True)
                ]
            if self._try(members, results, added, depth, _only_qdq_left):
                return True
        return False

    def _try(
        self,
        nodes: Sequence[Node],
        results: Sequence[Value],
        added: Sequence[Node],
        depth: int,
        acceptable: Callable[[list[Node], list[Node]], bool],
    ) -> bool:
        """Puts a form in the place of `nodes`, offers its parts, and keeps it if the outcome is `acceptable`."""
        graph, before = self.graph, len(self._forms)
        if len(set(results)) < len(results) or not all(value.producer in added for value in results):
            graph.prune(added)
            return False
        for node in nodes:
            graph.remove(node)
        for old, new in zip(nodes[-1].outputs, results, strict=True):
            assert new.producer is not None
            graph.replace(new, old)
            new.producer.outputs = tuple(old if value is new else value for value in new.producer.outputs)
            old.producer = new.producer
        for node in added:
            folder = _fold_any if node.op.name in ("dequantize", "permute") else _fold_small
            if set(node.outputs).isdisjoint(nodes[-1].outputs) and (folded := attempt(graph, node, folder)):
                for old, new in zip(node.outputs, folded[0], strict=True):
                    graph.replace(old, new)
        graph.prune(added)
        parts = [node for node in added if node in graph]
        self._forms.append(_Form(nodes, parts))
        outcomes = {part: part not in graph or self._offer(part, depth) for part in parts}
        taken, left = ([part for part in parts if outcomes[part] is outcome] for outcome in (True, False))
        if taken and acceptable(taken, left):
            return True
        self.withdraw(before)
        return False

    def _fuse(self, node: Node, claim: Claim) -> Node:
        members = set(claim.nodes)
        if node not in members or not all(isinstance(m, Node) and m in self.graph for m in members):
            raise self.target.plugin.fault(
                "delegate_partition", node.name, "a Claim holds the offered node and others of the graph"
            )
        if any(isinstance(member.op, Delegated) for member in members):
            raise self.target.plugin.fault("delegate_partition", node.name, "its Claim holds another backend's region")
        try:
            ordered = _convex_order(members)
        except GraphError as error:
            raise self.target.plugin.fault("delegate_partition", node.name, str(error)) from None
        self.claimed -= members
        fused = ops.fuse(self.graph, ordered, claim.kind)
        self._forms.append(_Form(ordered, [fused]))
        return fused


def _only_qdq_left(taken: list[Node], left: list[Node]) -> bool:
    recodes = ("quantize", "dequantize")
    return all(n.op.name in recodes for n in left) and (not left or any(n.op.name not in recodes for n in taken))


def _convex_order(members: set[Node]) -> list[Node]:
    """The nodes in running order. No path may leave them and come back."""
    last = max(member.position for member in members)
    seen: set[Node] = set()
    stack = [user for member in members for value in member.outputs for user in value.users if user not in members]
    while stack:
        node = stack.pop()
        if node in members:
            raise GraphError(
                f"a path leaves the claimed nodes and comes back at {node.name}, so they cannot run as one"
            )
        if node not in seen and node.position <= last:
            seen.add(node)
            stack += [user for value in node.outputs for user in value.users]
    return running_order(members)
