"""Other ways to write a node. Each function adds nodes to the graph, and returns the values that equal its results."""

from collections.abc import Sequence

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node, Op, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import FLOAT16, FLOAT32
from delegate_sdk.passes.qdq import CLAMPS


def clamp_after(graph: Graph, node: Node) -> Node | None:
    """The relu or clamp that folding split from `node`; in float, a q and dq between them would be pure waste."""
    follower = graph.sole_user(node.output) if len(node.outputs) == 1 and node.output.quant else None
    return follower if follower and follower.op.name in CLAMPS and follower.output.type == node.output.type else None


def explicit(graph: Graph, chain: Sequence[Node]) -> list[Value]:
    """op(codes) -> quantize(op(dequantize(codes)))"""
    values = [graph.add(ops.Dequantize(), value) if value.quant else value for value in chain[0].inputs]
    for member in chain:
        if member.op.name != "rescale":
            with graph.derived_from(member):
                values = [*graph.add_node(member.op, values, [v.type.real for v in member.outputs]).outputs]
    return [
        graph.add(ops.Quantize(), value, like=old.type) if old.quant else value
        for value, old in zip(values, chain[-1].outputs, strict=True)
    ]


def is_expandable(node: Node) -> bool:
    return isinstance(node.op, ops.Fused) or type(node.op).expand is not Op.expand


def rounds_to_half(node: Node) -> bool:
    """Whether expanding it as it is would round each part's result to 16 bits, where the op rounds once."""
    return not node.op.sees_quantization and any(map(_is_half, node.outputs))


def widened(graph: Graph, node: Node) -> list[Value]:
    """op(halves) -> convert(op(convert(halves))), with the op in float32, which is what it means."""
    operands = [graph.add(ops.Convert(FLOAT32), value) if _is_half(value) else value for value in node.inputs]
    types = [value.type.with_dtype(FLOAT32) if _is_half(value) else value.type for value in node.outputs]
    results = zip(graph.add_node(node.op, operands, types).outputs, node.outputs, strict=True)
    return [graph.add(ops.Convert(old.dtype), value) if _is_half(old) else value for value, old in results]


def expanded(graph: Graph, node: Node) -> list[Value]:
    """The node in smaller ops; nothing if it has no expansion."""
    if isinstance(node.op, ops.Fused):
        return graph.inline(node.op.body, node.inputs)
    result = node.op.expand(graph, *node.inputs)
    return [result] if isinstance(result, Value) else list(result or ())


def _is_half(value: Value) -> bool:
    return value.dtype in (FLOAT16, BFLOAT16)
