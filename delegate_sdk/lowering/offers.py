"""Offers each node to one backend: as part of a larger op, as it is, prepared, unfolded, or expanded."""

from collections.abc import Callable, Sequence

from delegate_sdk.errors import GraphError
from delegate_sdk.hooks import Claim
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.lowering import forms
from delegate_sdk.lowering.edits import Edit, Editor
from delegate_sdk.lowering.target import Delegated, Target, arithmetic, is_folded
from delegate_sdk.ops.control import Control
from delegate_sdk.passes import Rule
from delegate_sdk.passes.engine import attempt
from delegate_sdk.passes.patterns import PATTERN_RULES

_MAX_DEPTH = 6  # forms of forms
_EDGE_OPS = ("quantize", "dequantize")


class Offers:
    """`claimed` and `reasons` may also hold nodes that an edit has taken out of the graph for now."""

    def __init__(self, graph: Graph, target: Target, later: Sequence[Target]) -> None:
        self.graph, self.target, self.later = graph, target, later
        self.claimed: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        self._editor = Editor(graph)
        self._edits: list[Edit] = []

    def make(self) -> None:
        for rule in PATTERN_RULES:  # first, as they make the nodes before theirs needless
            for node in [node for node in self.graph.nodes if node.op.name in rule.ops]:
                self._offer_pattern(node, rule)
        for node in self.graph.nodes:
            if node in self.graph and node not in self.claimed and not isinstance(node.op, Delegated | Control):
                self._offer(node, 0)
        for node in [node for node in self.graph.nodes if node in self.claimed and self._is_at_edge(node)]:
            if self.target.qdq(node).edge == "outside":
                self.decline([node], f"it keeps {node.op.name} outside its edge")

    def decline(self, nodes: Sequence[Node], reason: str) -> None:
        self.claimed.difference_update(nodes)
        self.reasons.update(dict.fromkeys(nodes, reason))

    def withdraw(self) -> None:
        """Takes back each form of which nothing was compiled. Its nodes inherit the reason why."""
        for edit in reversed(self._edits):
            if self._editor.undo(edit) and (reason := self._reason(edit.added)):
                self.reasons.update(dict.fromkeys(edit.removed, reason))

    def _reason(self, parts: Sequence[Node]) -> str:
        ranked = sorted(parts, key=lambda part: part.op.name in _EDGE_OPS)
        return next((self.reasons[part] for part in ranked if part in self.reasons), "")

    def _is_at_edge(self, node: Node) -> bool:
        if node.op.name == "quantize":
            return node.inputs[0].producer not in self.claimed
        return node.op.name == "dequantize" and (
            self.graph.is_output(node.output) or not self.claimed.issuperset(node.output.users)
        )

    def _offer(self, node: Node, depth: int) -> None:
        answer = self.target.ask(self.graph, node)
        outcome = self._editor.fuse(dict.fromkeys(answer.nodes), answer.kind) if isinstance(answer, Claim) else answer
        if isinstance(outcome, Edit):
            self._edits.append(outcome)
            self.claimed.update(outcome.added)
        elif isinstance(outcome, Decline):
            self.reasons[node] = outcome.reason
            if depth < _MAX_DEPTH:
                self._offer_other_forms(node, depth + 1)
        else:
            self.claimed.add(node)

    def _offer_pattern(self, node: Node, rule: Rule) -> None:
        if node in self.graph and (outcome := attempt(self.graph, node, rule)):
            self._try([node], *outcome, _MAX_DEPTH, _all_but_indices)

    def _offer_other_forms(self, node: Node, depth: int) -> None:
        for rule in self.target.plugin.backend.prepare:
            if (not rule.ops or node.op.name in rule.ops) and self._offer_prepared(node, rule, depth):
                return
        if is_folded(node) and not node.op.sees_quantization:
            self._offer_explicit(node, depth)
        elif forms.is_expandable(node) and not any(later.ask(self.graph, node) for later in self.later):
            form, acceptable = (forms.widened, _whole) if forms.rounds_to_half(node) else (forms.expanded, _most)
            with self.graph.derived_from(node) as added:
                results = form(self.graph, node)
            if results:
                self._try([node], results, added, depth, acceptable)
            else:
                self.graph.prune(added)

    def _offer_prepared(self, node: Node, rule: Rule, depth: int) -> bool:
        try:
            outcome = attempt(self.graph, node, rule)
        except MemoryError:
            raise
        except GraphError as error:
            raise self.target.plugin.fault(f"its rule {rule.name}", node.name, str(error)) from error
        except Exception as error:
            self.target.plugin.blame(f"its rule {rule.name}", node.name, error)
        return outcome is not None and self._try([node], *outcome, depth, _whole)

    def _offer_explicit(self, node: Node, depth: int) -> None:
        wanted = self.target.qdq(node)
        if not wanted.explicit:
            return
        follower = forms.clamp_after(self.graph, node)
        for chain in ([node, follower], [node]) if follower else ([node],):
            with self.graph.derived_from(*chain) as added:
                results = forms.explicit(self.graph, chain)
            if self._try(chain, results, added, depth, _all_but_qdq):
                return
        if not wanted.folded:  # the backend was never asked about the node itself
            self.reasons[node] = self._reason(added) or self.reasons[node]

    def _try(
        self,
        nodes: Sequence[Node],
        results: Sequence[Value],
        added: Sequence[Node],
        depth: int,
        acceptable: Callable[[list[Node], list[Node]], bool],
    ) -> bool:
        """Puts a form in the place of `nodes`, offers its parts, and keeps it if the outcome is `acceptable`."""
        graph, before = self.graph, len(self._edits)
        if (edit := self._editor.substitute(nodes, results, added)) is None:
            return False
        self._edits.append(edit)
        for part in edit.added:
            if part in graph:
                self._offer(part, depth)
        parts = [part for inner in self._edits[before:] for part in inner.added if part in graph]
        taken, left = ([part for part in parts if (part in self.claimed) is side] for side in (True, False))
        if taken and acceptable(taken, left):
            return True
        while len(self._edits) > before:
            undone = self._editor.undo(self._edits.pop())
            assert undone
        return False


def _whole(taken: list[Node], left: list[Node]) -> bool:
    return not left


def _all_but_indices(taken: list[Node], left: list[Node]) -> bool:
    return all(node.output.dtype.kind in "ib" for node in left)


def _most(taken: list[Node], left: list[Node]) -> bool:
    return not left or arithmetic(taken) > arithmetic(left)


def _all_but_qdq(taken: list[Node], left: list[Node]) -> bool:
    """Or most of the work, where the float op was in turn expanded."""
    taken_ops, left_ops = ([node for node in group if node.op.name not in _EDGE_OPS] for group in (taken, left))
    return not left or (bool(taken_ops) and _most(taken_ops, left_ops))
