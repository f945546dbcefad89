"""LSTMs, GRUs and plain RNNs."""

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, lowers, not_real, unless


@lowers("lstm", "gru", "rnn")
def lower_recurrent(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.Recurrent)
    directions = op.directions(node.inputs)
    data = [*node.inputs[: op.states], *(direction[0] for direction in directions)]
    for direction in directions:
        for weight in direction[1::2]:
            if (problem := weights.weight_problem(weight, direction[2])) is not None:
                return problem

    def lower(b: Builder, chain: Chain) -> dict[Value, Tensor]:
        results = b.add_several(
            "Recurrent",
            [floats(b, value) for value in data],
            [(FLOAT32, value.shape) for value in node.outputs],
            cell=op.attributes.get("activation", op.name),
            matrices=[weights.matrix(b, direction[1], direction[2]) for direction in directions],
            projections=[weights.matrix(b, weight) for direction in directions for weight in direction[3:]],
        )
        return {value: stored(b, result, value.type) for value, result in zip(node.outputs, results, strict=True)}

    return unless(not_real(*data, *node.outputs), lower)
