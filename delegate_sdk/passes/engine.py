"""The worklist that applies rewrite rules."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from delegate_sdk.errors import GraphError
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.ir.types import shapes_may_match

Replacement: TypeAlias = Value | Sequence[Value] | Decline | None
# "exact": the same bits on the reference runtime. "reorders": the same real arithmetic, rounded differently.
# "precision": adds or drops a rounding, so only a backend that opts in may apply it, to its own regions.
Effect: TypeAlias = Literal["exact", "reorders", "precision"]


@dataclass(frozen=True)
class Rule:  # private constructor
    """`apply(graph, node)` adds nodes and returns the values that replace `node`'s results, or declines.

    It changes nothing that exists, so other users of what it reads are safe. What it leaves unused is removed.
    """

    name: str
    ops: frozenset[str]  # empty: every op
    effect: Effect
    apply: Callable[[Graph, Node], Replacement]


def rule(*ops: str, effect: Effect = "exact") -> Callable[[Callable[[Graph, Node], Replacement]], Rule]:
    """Makes a function a Rule for nodes whose op has one of these names, or for all if none is given."""
    return lambda apply: Rule(apply.__name__, frozenset(ops), effect, apply)


def attempt(graph: Graph, node: Node, candidate: Rule) -> tuple[list[Value], list[Node]] | None:
    """Runs one rule. If it fires: the checked replacements, not yet in use, and the nodes that it added."""
    with graph.derived_from(node) as added:
        answer = candidate.apply(graph, node)
    if answer is None or isinstance(answer, Decline):
        graph.prune(added)
        return None
    values = [answer] if isinstance(answer, Value) else list(answer)
    if len(values) != len(node.outputs) or not all(map(_can_replace, node.outputs, values)):
        found, needed = ([v.type for v in group] for group in (values, node.outputs))
        raise GraphError(f"the rule {candidate.name} replaced {node.name}, which gives {needed}, by {found}")
    return values, added


def _can_replace(old: Value, new: Value) -> bool:
    return (old.dtype, old.quant) == (new.dtype, new.quant) and shapes_may_match(old.shape, new.shape)


def rewrite(graph: Graph, rules: Sequence[Rule]) -> bool:
    """Applies `rules` in place, earlier ones first, until none fires. Returns whether any did."""
    graph.prune()
    by_op: dict[str, list[Rule]] = {}
    pending = deque(graph.nodes)
    queued = set(pending)
    budget, fired = 1000 + 200 * len(pending), 0

    def revisit(nodes: Iterable[Node]) -> None:
        # In front, so that a node that sinks goes all the way in one sweep.
        fresh = [node for node in dict.fromkeys(nodes) if node not in queued]
        queued.update(fresh)
        pending.extendleft(reversed(fresh))

    while pending:
        node = pending.popleft()
        queued.remove(node)
        if node not in graph:
            continue
        name = node.op.name
        if name not in by_op:
            by_op[name] = [candidate for candidate in rules if not candidate.ops or name in candidate.ops]
        for candidate in by_op[name]:
            if (outcome := attempt(graph, node, candidate)) is None:
                continue
            if (fired := fired + 1) > budget:
                raise GraphError(f"rewriting does not end; {candidate.name} still fires, on {node.name}")
            values, added = outcome
            users = [user for old in node.outputs for user in old.users]
            for old, new in zip(node.outputs, values, strict=True):
                graph.replace(old, new)
            # A value that is down to one user can enable that user's rules.
            lonely = [user for value in graph.prune([*added, node]) if (user := graph.sole_user(value))]
            revisit([*added, *users, *lonely])
            break
    return fired > 0
