"""The fp16 option: float32 work becomes float16 work between casts, which then cancel."""

import numpy as np

from delegate_nnpi_like.wide import wide_nodes
from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Graph, Node
from delegate_sdk.passes import Replacement, rewrite, rule

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)


def use_half(graph: Graph) -> None:
    wide = wide_nodes(graph)

    @rule(effect="precision")
    def compute_in_half(graph: Graph, node: Node) -> Replacement:
        return Decline("it is inside an op, or at the region's edge") if node in wide else _in_half(graph, node)

    rewrite(graph, [compute_in_half])


def _in_half(graph: Graph, node: Node) -> Replacement:
    """op(x) -> convert(op(convert(x, float16)), float32). A product still sums in float32."""
    if node.op.name in ("convert", "dequantize") or any(value.dtype != _SINGLE for value in node.outputs):
        return None
    if any(value.quant for value in node.inputs):
        return Decline("it reads codes")
    for value in node.inputs:
        if value.is_constant and value.dtype == _SINGLE and not _fits(value.data):
            return Decline(f"{value.name} is outside the range of float16")
    operands = [graph.add(ops.Convert(_HALF), v) if v.dtype == _SINGLE else v for v in node.inputs]
    return [graph.add(ops.Convert(_SINGLE), result) for result in graph.add_node(node.op, operands).outputs]


def _fits(data: Array) -> bool:
    """Single small weights may vanish, but not a whole constant, such as an epsilon."""
    largest = np.abs(data[np.isfinite(data)]).max(initial=0)
    return bool(largest == 0 or np.finfo(_HALF).smallest_normal <= largest <= np.finfo(_HALF).max)
