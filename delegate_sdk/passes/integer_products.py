"""Finds the quantized linear layers that torchao spells as a product of integers, with scales applied afterwards."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Node, Quantization, Value
from delegate_sdk.ir.types import FLOAT32, INT8, INT32, UINT8
from delegate_sdk.passes.cleanup import CLEANUP_RULES, constant_folder
from delegate_sdk.passes.control import known
from delegate_sdk.passes.engine import Replacement, rewrite, rule
from delegate_sdk.passes.qdq import fold_column_scales

_fold = constant_folder(0)


def _codes(value: Value) -> Value | None:
    cast = value.made_by("convert")
    return cast.inputs[0] if cast and cast.inputs[0].dtype == INT8 and not cast.inputs[0].quant else None


@rule("permute", "reshape")
def fold_views(graph: Graph, node: Node) -> Replacement:
    """The casts of weights must not fold yet, as that would hide their codes."""
    return _fold.apply(graph, node)


@rule("sub")
def remove_unsigned_shift(graph: Graph, node: Node) -> Replacement:
    """matmul(uint8(codes + 128), w) - 128 * (the sums of w's columns) -> matmul(codes, w)

    torchao exports the first form on a CPU with VNNI.
    """
    product = node.inputs[0].made_by("matmul")
    widened = product.inputs[0].made_by("convert") if product else None
    narrowed = widened.inputs[0].made_by("convert") if widened else None
    shift = narrowed.inputs[0].made_by("add") if narrowed and narrowed.output.dtype == UINT8 else None
    if not (product and shift) or node.output.type != product.output.type or node.output.dtype != INT32:
        return None
    (x, offset), weight = shift.inputs, _codes(product.inputs[1])
    if not _codes(x) or x.type != product.inputs[0].type or not weight or weight.type.rank != 2:
        return None
    added, data, correction = known(offset), known(weight), known(node.inputs[1])
    if added is None or data is None or correction is None or (added != 128).any():
        return None
    if (correction != 128 * data.sum(0, dtype=INT32)).any():
        return None
    with graph.derived_from(product, node):
        return graph.add(product.op, x, product.inputs[1])


@rule("convert", effect="reorders")
def find_dynamic_linear(graph: Graph, node: Node) -> Replacement:
    """convert(matmul(convert(codes), convert(w))) -> dynamic_linear(codes, w^T), with scales of 1."""
    product = node.inputs[0].made_by("matmul")
    if not product or product.output.dtype != INT32 or node.output.dtype != FLOAT32:
        return None
    x, weight = map(_codes, product.inputs)
    if not x or not weight or weight.type.rank != 2 or (data := known(weight)) is None or not data.size:
        return None
    ones = np.ones(data.shape[1], FLOAT32)
    rows = graph.constant(data.T, quant=Quantization(ones[:, None]))
    parameters = graph.constant(ones * 0), graph.constant(1, FLOAT32), graph.constant(0, INT32)
    with graph.derived_from(product, node):
        return graph.add(ops.DynamicLinear(), x, rows, *parameters)


def _unbiased_layer(graph: Graph, value: Value) -> Node | None:
    layer = value.made_by("dynamic_linear")
    unbiased = layer and layer.inputs[2].is_constant and not layer.inputs[2].data.any()
    return layer if unbiased and graph.sole_user(value) else None


def _by_feature(value: Value, layer: Node) -> bool:
    features = layer.output.shape[-1]
    return value.is_constant and not value.quant and value.shape[-1:] == (features,) == (value.type.size,)


@rule("mul", effect="reorders")
def fold_scales(graph: Graph, node: Node) -> Replacement:
    """dynamic_linear(codes, w, 0) * s -> dynamic_linear, for one s to a row of the codes, or to a row of the weight."""
    for product, factor in (node.inputs, node.inputs[::-1]):
        if not (layer := _unbiased_layer(graph, product)) or node.output.type != product.type:
            continue
        x, weight, bias, scale, zero_point = layer.inputs
        if not weight.is_constant or not weight.quant or not weight.quant.symmetric:
            continue
        with graph.derived_from(layer, node):
            if factor.shape == (*x.shape[:-1], 1) and scale.is_constant and (scale.data == 1).all():
                return graph.add(layer.op, x, weight, bias, factor, zero_point)
            if _by_feature(factor, layer) and (weight.quant.scale == 1).all():
                scales = factor.data.reshape(-1, 1)
                if np.isfinite(scales).all() and (scales > 0).all():
                    weight = graph.constant(weight.data, quant=Quantization(scales))
                    return graph.add(layer.op, x, weight, bias, scale, zero_point)
    return None


@rule("sub", effect="reorders")
def fold_zero_point(graph: Graph, node: Node) -> Replacement:
    """dynamic_linear(codes, w, 0, s, 0) - z * s * (the sums of w's rows) -> dynamic_linear(codes, w, 0, s, z)"""
    layer, correction = _unbiased_layer(graph, node.inputs[0]), node.inputs[1].made_by("mul")
    shift = correction.inputs[0].made_by("mul") if correction else None
    cast = shift.inputs[0].made_by("convert") if shift else None
    if not (layer and correction and shift and cast) or node.output.type != layer.output.type:
        return None
    x, weight, bias, scale, old = layer.inputs
    (zero_point,), sums, offset = cast.inputs, known(correction.inputs[1]), known(old)
    if sums is None or offset is None or offset.any():
        return None
    if shift.inputs[1] is not scale or zero_point.type != scale.type.with_dtype(INT8):
        return None
    if not (weight.is_constant and weight.quant and np.array_equal(sums, weight.quant.dequantize(weight.data).sum(1))):
        return None
    with graph.derived_from(layer, node):
        return graph.add(layer.op, x, weight, bias, scale, graph.add(ops.Convert(INT32), zero_point))


@rule("add", effect="reorders")
def fold_dynamic_bias(graph: Graph, node: Node) -> Replacement:
    """reshape(dynamic_linear(codes, w, 0)) + c -> reshape(dynamic_linear(codes, w, c))"""
    result, addend = node.inputs
    view = result.made_by("reshape") if graph.sole_user(result) else None
    layer = _unbiased_layer(graph, view.inputs[0] if view else result)
    if not layer or not _by_feature(addend, layer) or node.output.type != result.type:
        return None
    if result.shape[-1:] != addend.shape[-1:]:
        return None
    with graph.derived_from(layer, node):
        biased = graph.add(layer.op, *layer.inputs[:2], graph.constant(addend.data.reshape(-1)), *layer.inputs[3:])
        return graph.add(ops.Reshape(result.shape), biased)


def find_integer_products(graph: Graph) -> None:
    if any(node.op.name == "matmul" and _codes(node.inputs[1]) for node in graph.nodes):
        rules = fold_views, find_dynamic_linear, fold_scales, fold_zero_point, fold_dynamic_bias, fold_column_scales
        rewrite(graph, (*CLEANUP_RULES, remove_unsigned_shift, *rules))
