"""A layer with the clamp that follows it, which chips do as they store the layer's result."""

import math
from typing import Any

import numpy as np

from delegate_sdk.hooks import Claim
from delegate_sdk.ir import Graph, Node
from delegate_sdk.ir.types import require
from delegate_sdk.passes.qdq import CLAMPS
from delegate_sdk.toolkit.layout import core_nodes


def claim_with_clamp(node: Node, graph: Graph) -> Claim | bool:
    """An answer for `delegate_partition` that takes the node, with any relu or clamp that alone reads its result.

    They become a fused node of the kind "clamped". `core_nodes(fused)[0]` is the layer; `clamp_range` has the bounds.
    """
    nodes = [node]
    while len(node.outputs) == 1 and (user := graph.sole_user(nodes[-1].output)):
        if user.op.name not in CLAMPS or user.output.type != node.output.type:
            break
        if np.isnan(user.op.evaluate(np.zeros(1, np.float32))).any():  # a NaN bound, which no range stands for
            break
        nodes.append(user)
    return Claim(nodes, "clamped") if nodes[1:] else True


def clamp_range(node: Node) -> tuple[Any, Any]:
    """The least and the greatest result of a node: codes, or floats if it is not quantized.

    It takes in the range of the result's type, and the bounds of a relu or clamp that the node is or ends with.
    """
    ends, quant = np.array([-math.inf, math.inf], np.float32), node.output.quant
    require(not quant or quant.per_tensor, f"{node.name} is {node.output.type}; one range needs one scale")
    for member in core_nodes(node):
        ends = member.op.evaluate(ends) if member.op.name in CLAMPS else np.array([-math.inf, math.inf], np.float32)
    low, high = (quant.quantize(ends, node.output.dtype) if quant else ends).tolist()
    return low, high
