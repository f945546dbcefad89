"""Matrix products in groups whose sizes are data."""

import math

from delegate_sdk.ir import Decline, Node
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.bags import integers
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, lowers, not_real, unless


@lowers("expert_linear", "segment_matmul")
def lower_experts(node: Node) -> Lowering | Decline:
    (x, weight, ends), result = node.inputs, node.output
    segments = node.op.name == "segment_matmul"
    packs = not segments and weights.weight_problem(weight, weight) is None

    def lower(b: Builder, chain: Chain) -> Tensor:
        operands = [floats(b, x), integers(b, ends), *([] if packs else [floats(b, weight)])]
        matrix = weights.matrix(b, weight, run=math.prod(weight.type.static_shape[1:])) if packs else None
        return stored(
            b, b.add("Experts", operands, FLOAT32, result.shape, matrix=matrix, segments=segments), result.type
        )

    return unless(not_real(x, result, *([] if packs else [weight])), lower)
