"""The passes that every model goes through before any backend sees it."""

from collections.abc import Sequence

from delegate_sdk.ir import Graph, Node
from delegate_sdk.passes.cleanup import CLEANUP_RULES, FOLDING_ALLOWANCE_BYTES, constant_folder, merge_duplicates
from delegate_sdk.passes.engine import Replacement, Rule, rewrite, rule
from delegate_sdk.passes.qdq import QDQ_RULES, settle_edges
from delegate_sdk.passes.weights import WEIGHT_RULES

_fold = constant_folder(FOLDING_ALLOWANCE_BYTES)


@rule()
def fold_constants(graph: Graph, node: Node) -> Replacement:
    """op(constants) -> constant. A dequantize stays, so that its user can take the codes."""
    return None if node.op.name == "dequantize" else _fold.apply(graph, node)


def optimize(graph: Graph, rules: Sequence[Rule]) -> None:
    """Applies `rules` and merges common subexpressions, until neither changes the graph."""
    rewrite(graph, rules)
    while merge_duplicates(graph) and rewrite(graph, rules):
        pass


def simplify(graph: Graph) -> None:
    """Cleans up an imported graph and folds its q/dq, in place."""
    # First, as PT2E's dq for each user hides that they share one value.
    merge_duplicates(graph)
    rules = (*CLEANUP_RULES, fold_constants, *WEIGHT_RULES, *QDQ_RULES)
    optimize(graph, rules)
    settle_edges(graph)
    optimize(graph, (*rules, _fold))
