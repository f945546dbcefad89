"""Folds quantize and dequantize nodes into the types of the ops between them.

A q or dq that only states an operand's scale and zero point disappears: the op's own operand is then the
integer value, wherever it is used and whichever edge it crosses. Those that remain do real work.
"""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Graph, Node, Quantization, TensorType, Value
from delegate_sdk.ir.types import FLOAT32, INT8, is_float
from delegate_sdk.passes.cleanup import permuted_quantization
from delegate_sdk.passes.engine import Replacement, rule

_VIEWS = ("reshape", "permute", "slice")
# Non-decreasing, and q(f(dq(q(x)))) == q(f(x)): the producer can round first at no cost in accuracy.
CLAMPS = ("relu", "clamp")
_RECODES = ("quantize", "dequantize", "rescale", "reinterpret", "convert", "quantize_dynamic", "dequantize_dynamic")
_LOOK_BACK = 8  # views and clamps to see through; keeps the pass linear


def codes_of(graph: Graph, value: Value, depth: int = _LOOK_BACK) -> Value | None:
    """The quantized value whose exact float32 meaning is `value`, if there is one. May add views of it."""
    node = value.producer
    if value.quant:
        return value
    if node is None or value.dtype != FLOAT32:
        return None
    if node.op.name == "dequantize":
        return node.inputs[0]
    source = codes_of(graph, node.inputs[0], depth - 1) if node.op.name in _VIEWS and depth else None
    if source is None or source.quant is None:
        return None
    quant = source.quant
    if isinstance(node.op, ops.Permute):
        quant = permuted_quantization(quant, node.op.axes)
        if source.is_constant:
            return graph.constant(source.data.transpose(node.op.axes), quant=quant)
    elif not quant.per_tensor:
        return None
    with graph.derived_from(node):
        return graph.add(node.op, source, like=source.type.with_dtype(source.dtype, quant))


def _quantized_operands(graph: Graph, node: Node) -> list[Value] | None:
    """The node's operands as codes, if every float one that is computed at run time is dequantized."""
    operands = [codes_of(graph, value) or value for value in node.inputs]
    floats = [value for value in operands if is_float(value.type.real.dtype)]
    data = floats[:1] if isinstance(node.op, ops.Weighted) else floats
    return operands if any(v.quant for v in data) and all(v.quant or v.is_constant for v in floats) else None


def _quantized(graph: Graph, value: Value, target: TensorType, depth: int = _LOOK_BACK) -> Value | None:
    """`value` as `target`'s codes, made with no float tensor in between, if that is possible."""
    assert target.quant is not None
    if (source := codes_of(graph, value)) is not None:
        same = (source.dtype, source.quant) == (target.dtype, target.quant)
        return source if same else graph.add(ops.Rescale(), source, like=target)
    node = value.producer
    if node is None or len(node.outputs) != 1 or value.dtype != FLOAT32 or not graph.sole_user(value):
        return None
    if node.op.name in _RECODES or node.op.sees_quantization or not target.quant.per_tensor:
        return None
    operands = _quantized_operands(graph, node)
    if isinstance(node.op, ops.Concat) and operands:
        # Moving codes never rescales them, so that a backend's concat is a copy.
        operands = [_quantized(graph, v, target) or graph.add(ops.Quantize(), v, like=target) for v in operands]
    elif not operands and node.op.name in (*CLAMPS, *_VIEWS) and depth:
        inner = _quantized(graph, node.inputs[0], target, depth - 1)
        operands = [inner] if inner else None
    if not operands:
        return None
    with graph.derived_from(node):
        return graph.add(node.op, *operands, like=target)


@rule("quantize")
def fold_quantize(graph: Graph, node: Node) -> Replacement:
    """q(op(dq(x))) -> op(x) on quantized types, also through relu, clamp and views; q(dq(x)) -> rescale(x) or x."""
    return _quantized(graph, node.inputs[0], node.output.type)


@rule("linear", "conv", "conv_transpose", effect="reorders")
def fold_weighted_operands(graph: Graph, node: Node) -> Replacement:
    """linear(dq(x), dq(w)) -> linear(x, w), and linear(x, dq(w)) -> linear(x, w), whatever the result's type."""
    x, weight, bias = node.inputs
    codes = codes_of(graph, weight)
    if codes is None:
        return Decline("the weight is not quantized")
    if (stored := codes_of(graph, bias)) and stored.is_constant and stored.quant:
        bias = graph.constant(stored.quant.dequantize(stored.data))
    dynamic = x.made_by("dequantize_dynamic")
    if dynamic and isinstance(node.op, ops.Linear) and not node.output.quant and not bias.quant:
        values, scale, zero_point = dynamic.inputs
        if all(p.shape[-1:] in ((), (1,)) for p in (scale, zero_point)):
            return graph.add(ops.DynamicLinear(), values, codes, bias, scale, zero_point)
    operands = (codes_of(graph, x) or x, codes, bias)
    return None if operands == node.inputs else graph.add(node.op, *operands, like=node.output.type)


@rule("mul", effect="reorders")
def fold_column_scales(graph: Graph, node: Node) -> Replacement:
    """matmul(x, convert(codes)) * scales -> linear(x, codes^T), which is how torchao spells 8-bit weights."""
    for product, scales in (node.inputs, node.inputs[::-1]):
        layer = product.made_by("matmul")
        cast = layer.inputs[1].made_by("convert") if layer else None
        if not layer or not cast or not graph.sole_user(product) or product.type != node.output.type.real:
            continue
        codes = cast.inputs[0]
        if not (codes.is_constant and codes.dtype == INT8 and not codes.quant and codes.type.rank == 2):
            continue
        if scales.is_constant and scales.type == TensorType(FLOAT32, codes.shape[1:]) and _is_usable(scales.data):
            weight = graph.constant(codes.data.T, quant=Quantization(scales.data[:, None]))
            bias = graph.constant(np.zeros_like(scales.data))
            with graph.derived_from(layer, node):
                return graph.add(ops.Linear(), layer.inputs[0], weight, bias, like=node.output.type)
    return None


def _is_usable(scales: Array) -> bool:
    return bool(np.isfinite(scales).all() and (scales > 0).all())


@rule("convert")
def drop_zero_point_casts(graph: Graph, node: Node) -> Replacement:
    """convert(convert(z)) -> z, for a chosen zero point, whose range fits the narrow dtype in between."""
    narrowing = node.inputs[0].made_by("convert")
    if narrowing is None or narrowing.output.dtype.kind not in "iu" or narrowing.inputs[0].type != node.output.type:
        return None
    zero_point = narrowing.inputs[0]
    source = view.inputs[0] if (view := zero_point.made_by("reshape")) else zero_point
    chooser, limits = source.producer, np.iinfo(narrowing.output.dtype)
    if chooser is None or not isinstance(chooser.op, ops.ChooseQParams) or source is not chooser.outputs[1]:
        return None
    return zero_point if limits.min <= chooser.op.qmin and chooser.op.qmax <= limits.max else None


@rule("take", "embedding_bag")
def fold_table(graph: Graph, node: Node) -> Replacement:
    """take(dq(table), i) -> take(table, i), which dequantizes only the rows that it reads; likewise for bags."""
    table, *others = node.inputs
    codes = None if table.quant else codes_of(graph, table)
    return graph.add(node.op, codes, *others, like=node.output.type) if codes and codes.is_constant else None


@rule("reinterpret")
def merge_reinterprets(graph: Graph, node: Node) -> Replacement:
    """reinterpret(reinterpret(x)) -> reinterpret(x), also with a view of plain integers in between."""
    x = node.inputs[0]
    if inner := x.made_by("reinterpret"):
        return graph.add_node(node.op, inner.inputs, [node.output.type]).output
    view, quant = x.made_by(*_VIEWS), node.output.quant
    if view is None or x.quant or not (quant and quant.per_tensor) or not graph.sole_user(x):
        return None
    source = graph.add(node.op, view.inputs[0], like=node.output.type)
    with graph.derived_from(view):
        return graph.add(view.op, source, like=node.output.type)


def settle_edges(graph: Graph) -> None:
    """Gives integer inputs and outputs the quantized type of the op that really reads or writes them."""
    for value in graph.inputs:
        typed = [user.output for user in value.users if user.op.name == "reinterpret" and user.output.quant]
        if value.quant is None and typed:
            plain_type, value.type = value.type, typed[0].type
            plain_users = [user for user in value.users if user.op.name != "reinterpret"]
            if plain_users:
                plain = graph.add_node(ops.Reinterpret(quantized=False), [value], [plain_type]).output
                for user in plain_users:
                    graph.remove(user)
                    user.inputs = tuple(plain if operand is value else operand for operand in user.inputs)
                    graph.insert(user)
    graph.outputs = [node.inputs[0] if (node := v.made_by("reinterpret")) else v for v in graph.outputs]


QDQ_RULES = (
    merge_reinterprets,
    fold_weighted_operands,
    fold_column_scales,
    drop_zero_point_casts,
    fold_table,
    fold_quantize,
)
