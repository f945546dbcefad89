"""Rules that keep the two parts of complex tensors apart from one op to the next."""

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node
from delegate_sdk.passes.engine import Replacement, rule


def _takes_part(node: Node) -> bool:
    x, op = node.inputs[0], node.op
    is_part = isinstance(op, ops.Slice) and (op.axis, op.size) == (x.type.rank - 1, 1) and op.start in (0, 1)
    return is_part and x.shape[-1] == 2 and not x.quant and not node.output.quant


@rule("slice")
def take_part(graph: Graph, node: Node) -> Replacement:
    """slice(concat(real, imaginary)) -> real or imaginary; a constant that is only read so is stored as its parts."""
    if not _takes_part(node):
        return None
    assert isinstance(node.op, ops.Slice) and isinstance(node.op.start, int)
    pairs = node.inputs[0]
    if pairs.is_constant and all(map(_takes_part, pairs.users)):
        return graph.constant(pairs.data[node.op.index].copy())
    join = pairs.made_by("concat")
    return join.inputs[node.op.start] if join and [x.type for x in join.inputs] == [node.output.type] * 2 else None
