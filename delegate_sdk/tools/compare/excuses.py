"""How far rounding alone can move a layer's results, beyond the tolerance for its ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk.hooks import Tolerance
from delegate_sdk.hooks.drift import drift, magnitudes
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.types import FLOAT32, is_float
from delegate_sdk.ops import Fused, Linear
from delegate_sdk.tools.compare.measures import real

# On the magnitudes of its operands, each of these gives the sum of its terms' magnitudes.
_PRODUCTS = ("linear", "mixed_linear", "conv", "conv_transpose", "matmul")
_SUMS = (*_PRODUCTS, "sum", "mean", "cumsum", "avg_pool", "adaptive_avg_pool")


def members(nodes: Sequence[Node]) -> list[Node]:
    return [m for node in nodes for m in (members(node.op.body.nodes) if isinstance(node.op, Fused) else [node])]


def _terms(node: Node, operands: Sequence[Array]) -> Any:
    sizes = [magnitudes(real(array, value.type)) for array, value in zip(operands, node.inputs, strict=True)]
    if node.op.name == "dynamic_linear":  # integer kernels sum the codes first, and take the zero point out afterwards
        codes, weight, bias, scale, zero_point = sizes
        return Linear().evaluate((codes + zero_point) * scale, weight, bias)
    if node.op.name == "grouped_linear":
        codes, weight, bias, scale = sizes
        return Linear().evaluate((codes * scale).reshape(*codes.shape[:-2], weight.shape[1]), weight, bias)
    return node.op.evaluate(*sizes)


def _cancellation(node: Node, operands: Sequence[Array], tolerance: Tolerance) -> Any:
    """A float sum keeps the rounding of its terms, however little is left of them."""
    if node.op.name not in (*_SUMS, "dynamic_linear", "grouped_linear") or not is_float(node.output.dtype):
        return 0
    spacing = float(np.finfo(np.promote_types(node.output.dtype, FLOAT32)).eps)
    return min(spacing, tolerance.rtol) * _terms(node, operands)


def excused(layer: Node | Graph, values: Mapping[Value, Array], tolerance: Tolerance) -> dict[Value, Any]:
    """For each result of a node or a whole step, how much each element may be off, as stored."""
    operands = [value.data if value.is_constant else values[value] for value in layer.inputs]
    if isinstance(layer, Graph):
        graph = layer
    elif isinstance(layer.op, Fused):
        graph = layer.op.body
    else:
        return dict.fromkeys(layer.outputs, _cancellation(layer, operands, tolerance))
    moved = drift(graph, operands, tolerance, lambda node, arrays: _cancellation(node, arrays, tolerance))
    # Where nudged elements mix, a few trials cannot find each one's worst case; the tensor's worst stands in.
    mixes = not all(node.op.elementwise or node.op.moves for node in members(graph.nodes)[1:])
    return {value: each.max(initial=0) if mixes else each for value, each in zip(layer.outputs, moved, strict=True)}
