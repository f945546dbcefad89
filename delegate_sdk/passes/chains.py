"""Folds chains of ops on constants whose steps are too large to fold one at a time, as under weight_norm."""

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.passes.cleanup import FOLDING_ALLOWANCE_BYTES, stored_bytes

# How much larger than its constants a value on the way may be: from int8 to float64. Masks are far beyond it.
_MOST_GROWTH = 8


def fold_chains(graph: Graph) -> bool:
    """f(g(constants)) -> constant, if the file does not grow by it. Returns whether any chain went."""
    places: dict[Node, int] = {}  # of the nodes that depend on constants alone
    changed = False
    for place, node in enumerate(list(graph.nodes)):
        if not _is_foldable(node) or not all(v.is_constant or v.producer in places for v in node.inputs):
            continue
        places[node] = place
        chain = sorted(_upstream(node), key=places.__getitem__)
        if _pays(graph, chain) and (results := _evaluate(chain)) is not None:
            with graph.derived_from(node, *chain):
                for old, data in zip(node.outputs, results, strict=True):
                    graph.replace(old, graph.constant(data, quant=old.quant))
            graph.prune([node])
            changed = True
    return changed


def _is_foldable(node: Node) -> bool:
    """What reads codes stays, so that quantized weights stay small."""
    static = node.op.is_static and all(value.type.is_static for value in node.outputs)
    return static and not any(value.quant for value in node.inputs)


def _upstream(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        producers = {value.producer for value in pending.pop().inputs if value.producer} - found
        found |= producers
        pending += producers
    return found


def _pays(graph: Graph, chain: list[Node]) -> bool:
    last = chain[-1]
    constants = {value for node in chain for value in node.inputs if value.is_constant}
    largest = max(stored_bytes(value) for node in chain for value in node.outputs)
    if largest > _MOST_GROWTH * sum(map(stored_bytes, constants)):
        return False
    going = {last}

    def goes(value: Value) -> bool:
        return going.issuperset(value.users) and not graph.is_output(value)

    for node in reversed(chain[:-1]):
        if all(map(goes, node.outputs)):
            going.add(node)
    freed = sum(map(stored_bytes, filter(goes, constants)))
    return sum(map(stored_bytes, last.outputs)) - freed <= FOLDING_ALLOWANCE_BYTES


def _evaluate(chain: list[Node]) -> list[Array] | None:
    known: dict[Value, Array] = {}
    try:
        with np.errstate(all="ignore"):
            for node in chain:
                operands = (value.data if value.is_constant else known[value] for value in node.inputs)
                known.update(zip(node.outputs, node.op.kernel(node)(*operands), strict=True))
    except InputError:  # it will fail at run time too, where the caller hears of it
        return None
    return [known[value] for value in chain[-1].outputs]
