"""Which nodes the fp16 option leaves in float32.

PyTorch in half precision rounds each op's result, and nothing inside an op. Here one of its ops may be many nodes,
whose squares and sums would overflow float16 long before the result does.
"""

from collections.abc import Callable, Iterator

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node, Value

_ROOTS, _SUMS = ("sqrt", "rsqrt"), ("sum", "mean")
_ADJUSTMENTS = ("add", "sub", "mul", "div", "clamp", "maximum")  # what comes between them, such as adding an epsilon


def wide_nodes(graph: Graph) -> set[Node]:
    return {*_inside_ops(graph), *_at_edges(graph), *_under_roots(graph)}


def _inside_ops(graph: Graph) -> Iterator[Node]:
    """Both ends of each value that is made and used by parts of one exported node."""
    for node in graph.nodes:
        for operand in () if node.op.moves else node.inputs:
            origins, between = _trace(operand)
            if parts := [v.producer for v in origins if v.producer and {*v.producer.sources} & {*node.sources}]:
                yield from (*parts, *between, node)


def _at_edges(graph: Graph) -> Iterator[Node]:
    """The rest of their op may be outside the region. An edge is float32 anyway, so only a weight is worth rounding."""
    for node in graph.nodes:
        for operand in () if node.op.moves or _has_weight(node) else node.inputs:
            origins, between = _trace(operand)
            if any(not value.producer and not value.is_constant for value in origins):
                yield from (*between, node)
    for result in graph.outputs:
        origins, between = _trace(result)
        yield from between
        yield from (value.producer for value in origins if value.producer and not _has_weight(value.producer))


def _under_roots(graph: Graph) -> Iterator[Node]:
    """A norm written by hand, from its squares to its root. A model in half precision would cast these to float32."""
    for node in graph.nodes:
        if node.op.name in _ROOTS:
            origins, between = _trace(node.inputs[0], lambda step: step.op.moves or step.op.name in _ADJUSTMENTS)
            for total in (value.producer for value in origins):
                if total and total.op.name in _SUMS:
                    terms, moves = _trace(total.inputs[0])
                    yield from (node, *between, total, *moves)
                    yield from (square for term in terms if (square := term.made_by("mul")))


def _trace(value: Value, passes: Callable[[Node], bool] = lambda node: node.op.moves) -> tuple[set[Value], set[Node]]:
    """The values that `value` comes from through nodes that `passes` accepts, and those nodes."""
    origins, between, pending = set(), set(), [value]
    while pending:
        value = pending.pop()
        if not value.producer or not passes(value.producer):
            origins.add(value)
        elif value.producer not in between:
            between.add(value.producer)
            pending += value.producer.inputs
    return origins, between


def _has_weight(node: Node) -> bool:
    return isinstance(node.op, ops.Weighted | ops.MatMul) and node.inputs[1].is_constant
