"""Rules that work constants into the weights of linear layers and convolutions."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_sdk.ir.types import FLOAT32, FLOAT64, is_half
from delegate_sdk.passes.engine import Replacement, rule
from delegate_sdk.passes.qdq import codes_of


def _weighted_producer(graph: Graph, value: Value) -> Node | Decline:
    node = value.producer
    if node is None or not isinstance(node.op, ops.Weighted):
        return Decline("it does not follow a linear layer or a convolution")
    if graph.sole_user(value) is None:
        return Decline(f"{value.name} has other users")
    if value.quant or value.dtype not in (FLOAT32, FLOAT64) or not node.inputs[2].is_constant:
        return Decline(f"{node.name} rounds its result, or computes its bias at run time")
    return node


@rule("batch_norm", effect="reorders")
def fold_batch_norm(graph: Graph, node: Node) -> Replacement:
    """batch_norm(conv(x, w, b), scale, shift) -> conv(x, w * scale, b * scale + shift); likewise for linear."""
    layer = _weighted_producer(graph, node.inputs[0])
    if isinstance(layer, Decline):
        return layer
    x, weight, bias = layer.inputs
    if not all(v.is_constant and not v.quant for v in (weight, bias, *node.inputs[1:])) or node.output.quant:
        return Decline("the weights are quantized, or computed at run time")
    if isinstance(layer.op, ops.Linear) and x.type.rank != 2:
        return Decline("the norm's channels are not the layer's outputs")
    scale, shift, data = node.inputs[1].data, node.inputs[2].data, weight.data
    if not np.isfinite(scale).all():
        return Decline("a scale is not finite")
    spatial = [1] * (data.ndim - 2)
    if isinstance(layer.op, ops.ConvTranspose):
        groups = layer.op.groups
        factors = np.repeat(scale.reshape(groups, -1), len(data) // groups, 0).reshape(*data.shape[:2], *spatial)
    else:
        factors = scale.reshape(-1, 1, *spatial)
    with graph.derived_from(layer, node):
        return graph.add(layer.op, x, graph.constant(data * factors), graph.constant(bias.data * scale + shift))


@rule("matmul", effect="reorders")
def matmul_to_linear(graph: Graph, node: Node) -> Replacement:
    """matmul(x, w) -> linear(x, w^T, 0) for a weight w, which backends can then pack."""
    x, matrix = node.inputs
    stored = matrix
    for name in ("permute", "dequantize", "permute"):
        stored = source.inputs[0] if (source := stored.made_by(name)) else stored
    if matrix.type.rank != 2 or not stored.is_constant:
        return Decline("the right operand is not a constant matrix")
    bias = graph.constant(np.zeros(matrix.type.static_shape[1], node.output.type.real.dtype))
    transposed = graph.add(ops.Permute((1, 0)), matrix)
    return graph.add(ops.Linear(), x, transposed, bias, like=node.output.type)


@rule("add", effect="reorders")
def fold_bias(graph: Graph, node: Node) -> Replacement:
    """add(linear(x, w, 0), c) -> linear(x, w, c)"""
    for product, addend in (node.inputs, node.inputs[::-1]):
        layer = _weighted_producer(graph, product)
        if isinstance(layer, Decline) or not isinstance(layer.op, ops.Linear) or node.output.quant:
            continue
        bias = layer.inputs[2]
        if addend.is_constant and addend.type == bias.type and not bias.quant and not bias.data.any():
            with graph.derived_from(layer, node):
                return graph.add(layer.op, *layer.inputs[:2], addend)
    return None


@rule("mul", effect="reorders")
def fold_multiplier(graph: Graph, node: Node) -> Replacement:
    """mul(linear(x, w, b), c) -> linear(x, w * c, b * c), for a constant c with one number for each feature."""
    for product, factor in (node.inputs, node.inputs[::-1]):
        layer = _weighted_producer(graph, product)
        if isinstance(layer, Decline) or not isinstance(layer.op, ops.Linear) or node.output.type != product.type:
            continue
        x, weight, bias = layer.inputs
        if not all(v.is_constant and not v.quant for v in (weight, bias, factor)):
            return Decline("the weights or the multiplier are quantized, or computed at run time")
        if factor.shape[-1:] != bias.shape or factor.type.size != bias.type.size:
            return Decline("the multiplier is not one number for each feature")
        if not graph.sole_user(weight):
            return Decline("the weight is shared, and would be stored twice")
        scale = factor.data.reshape(-1)
        with np.errstate(all="ignore"):
            scaled = weight.data * scale[:, None], bias.data * scale
        if not all(np.isfinite(data).all() for data in scaled):
            return Decline("a scaled weight is not finite")
        with graph.derived_from(layer, node):
            return graph.add(layer.op, x, *map(graph.constant, scaled))
    return None


def _as_stored(graph: Graph, weight: Value) -> Value:
    """The constant codes or 16-bit floats that a float32 weight is made from; else the weight."""
    if (codes := codes_of(graph, weight)) and codes.is_constant:
        return codes
    turned = weight.made_by("permute")
    cast = (turned.inputs[0] if turned else weight).made_by("convert")
    if weight.dtype != FLOAT32 or not cast or not (cast.inputs[0].is_constant and is_half(cast.inputs[0].dtype)):
        return weight
    return graph.add(turned.op, cast.inputs[0]) if turned else cast.inputs[0]


@rule("lstm", "gru", "rnn", "expert_linear")
def keep_weights_narrow(graph: Graph, node: Node) -> Replacement:
    """op(x, dq(w)) and op(x, convert(w)) -> op(x, w), so that no call widens a whole weight."""
    op, inputs = node.op, node.inputs
    places = [1]
    if isinstance(op, ops.Recurrent):
        places = [place for direction in op.directions(range(len(inputs))) for place in direction[1::2]]
    operands = tuple(_as_stored(graph, x) if place in places else x for place, x in enumerate(inputs))
    return None if operands == inputs else graph.add_node(op, operands, [x.type for x in node.outputs]).outputs


WEIGHT_RULES = (fold_batch_norm, matmul_to_linear, fold_bias, fold_multiplier, keep_weights_narrow)
