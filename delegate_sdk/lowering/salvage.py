"""Compiles claimed nodes. Where a region is refused, it keeps as much of it as it can."""

import bisect
from collections.abc import Collection, Iterator, Sequence

from delegate_sdk import ops
from delegate_sdk.errors import GraphError
from delegate_sdk.format.parts import Step
from delegate_sdk.ir import Decline, Graph, Node
from delegate_sdk.ir.graph import boundary, subgraph
from delegate_sdk.lowering.compiling import compile_region
from delegate_sdk.lowering.regions import regions, too_small
from delegate_sdk.lowering.target import Target

Outcome = tuple[Sequence[Node], Step | Decline]


def compile_claimed(graph: Graph, claimed: Collection[Node], target: Target) -> Iterator[Outcome]:
    """Each group of nodes, with its step or the reason why it has none. The caller may collapse a group at once."""
    pending = regions(graph, claimed, target.plugin.backend.limits)[::-1]
    while pending:
        nodes, problem = pending.pop()
        outcome = _attempt(graph, nodes, target) if problem is None else problem
        if isinstance(outcome, Step) or problem is not None or len(nodes) == 1:
            yield nodes, outcome
        elif named := _named(nodes, outcome):
            yield named, outcome
            pending += regions(graph, set(nodes) - set(named), target.plugin.backend.limits)[::-1]
        else:
            yield from _in_pieces(graph, nodes, target)


def _attempt(graph: Graph, nodes: Sequence[Node], target: Target) -> Step | Decline:
    if (limit := target.plugin.backend.limits.max_working_bytes) is not None:
        from delegate_sdk.toolkit import plan_memory

        try:
            needed = plan_memory(subgraph(nodes, *boundary(graph, nodes))).size
        except GraphError as error:
            return Decline(f"its working memory is limited, and {error}")
        if needed > limit:
            return Decline(f"it needs {needed} bytes of working memory, and a region may have {limit}")
    return compile_region(graph, nodes, target)


def _members(node: Node) -> list[Node]:
    inner = node.op.body.nodes if isinstance(node.op, ops.Fused) else []
    return [node, *(member for part in inner for member in _members(part))]


def _named(nodes: Sequence[Node], decline: Decline) -> list[Node]:
    """The backend names nodes of its own copy. Even rewritten, those keep their names or their sources."""
    found: set[Node] = set()
    for theirs in decline.nodes:
        names = {member.name for member in _members(theirs)}
        by_name = [node for node in nodes if any(member.name in names for member in _members(node))]
        found.update(by_name or (node for node in nodes if not set(node.sources).isdisjoint(theirs.sources)))
    return [node for node in nodes if node in found]


def _in_pieces(graph: Graph, nodes: Sequence[Node], target: Target) -> Iterator[Outcome]:
    """Runs of nodes, each as long as compiles. A node that fails even alone is left out."""
    start = 0
    while start < len(nodes):
        count, outcome = _longest_run(graph, nodes[start:], target, whole_fails=not start)
        piece, start = nodes[start : start + count], start + count
        problem = too_small(piece, target.plugin.backend.limits) if isinstance(outcome, Step) else None
        yield piece, outcome if problem is None else problem


def _longest_run(graph: Graph, nodes: Sequence[Node], target: Target, whole_fails: bool) -> tuple[int, Step | Decline]:
    """Short runs are tried first, so that a backend that refuses everything compiles each node only once more."""
    best = 1, _attempt(graph, nodes[:1], target)

    def fails(count: int) -> bool:
        nonlocal best
        if isinstance(outcome := _attempt(graph, nodes[:count], target), Step):
            best = count, outcome
        return best[0] != count

    if isinstance(best[1], Step) and len(nodes) > 1 and (whole_fails or fails(len(nodes))):
        while 2 * best[0] < len(nodes) and not fails(2 * best[0]):
            pass
        bisect.bisect(range(best[0] + 1, min(2 * best[0], len(nodes))), False, key=fails)
    return best
