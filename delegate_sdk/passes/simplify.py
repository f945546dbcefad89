"""The passes that every model goes through before any backend sees it."""

from collections.abc import Callable, Sequence

from delegate_sdk.ir import Graph, Node
from delegate_sdk.ops.control import bodies_in
from delegate_sdk.passes.chains import fold_chains
from delegate_sdk.passes.cleanup import CLEANUP_RULES, FOLDING_ALLOWANCE_BYTES, constant_folder, merge_duplicates
from delegate_sdk.passes.control import drop_passed_check, settle_control
from delegate_sdk.passes.conversions import CONVERSION_RULES
from delegate_sdk.passes.engine import Replacement, Rule, rewrite, rule
from delegate_sdk.passes.gelu import recognize_gelu
from delegate_sdk.passes.integer_products import find_integer_products
from delegate_sdk.passes.pairs import take_part
from delegate_sdk.passes.qdq import QDQ_RULES, settle_edges
from delegate_sdk.passes.sinking import SINKING_RULES
from delegate_sdk.passes.weights import WEIGHT_RULES

_fold = constant_folder(FOLDING_ALLOWANCE_BYTES)


@rule()
def fold_constants(graph: Graph, node: Node) -> Replacement:
    """op(constants) -> constant. A dequantize stays, so that its user can take the codes."""
    return None if node.op.name == "dequantize" else _fold.apply(graph, node)


# For a backend's regions, beside rules of its own.
EXACT_RULES = (*CLEANUP_RULES, *SINKING_RULES, *CONVERSION_RULES, fold_constants)


def optimize(graph: Graph, rules: Sequence[Rule]) -> None:
    """Applies `rules` and merges common subexpressions, until neither changes the graph."""
    rewrite(graph, rules)
    while merge_duplicates(graph) and rewrite(graph, rules):
        pass


def simplify(graph: Graph, after: Callable[[str], None] = lambda name: None) -> None:
    """Cleans up an imported graph and folds its q/dq, in place. Calls `after` with each pass's name."""
    # First, as PT2E's dq for each user hides that they share one value.
    merge_duplicates(graph)
    while settle_control(graph):
        merge_duplicates(graph)
    after("merge_duplicates")
    for body in bodies_in(graph):
        simplify(body)
    find_integer_products(graph)
    rules = (*CLEANUP_RULES, take_part, drop_passed_check, fold_constants, *WEIGHT_RULES, *QDQ_RULES, recognize_gelu)
    optimize(graph, rules)
    if fold_chains(graph):
        optimize(graph, rules)
    after("fold_qdq")
    settle_edges(graph)
    after("settle_edges")
    # Only now, so that q/dq folding sees the graph as the quantizer left it.
    optimize(graph, (*rules, *SINKING_RULES, *CONVERSION_RULES, _fold))
    after("sink_and_fold")
