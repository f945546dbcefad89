"""Rules that find one large op in several small ones.

Lowering keeps what they find only for a backend that claims it, so the others see the graph as it was.
"""

import functools

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Dim, Graph, Node, Value
from delegate_sdk.ir.types import FLOAT32, INT8, INT64, is_half
from delegate_sdk.passes.engine import Replacement, rule
from delegate_sdk.passes.masks import MaskReader, Terms

_NO_END = np.iinfo(INT64).max


def _narrow(x: Value) -> Value:
    """The 16-bit floats that x widens to float32; else x."""
    cast = x.made_by("convert")
    return cast.inputs[0] if cast and x.dtype == FLOAT32 and is_half(cast.inputs[0].dtype) else x


def _unrepeated(x: Value) -> Value:
    """x[B, G, S, E], of one that repeats each of its heads: by a new axis, or by repeat_interleave's indices."""
    if (picked := x.made_by("take")) and picked.op.attributes["axis"] == 1 and picked.inputs[1].is_constant:
        source, heads = picked.inputs[0], picked.inputs[1].data
        if source.type.rank == 4 and isinstance(groups := source.shape[1], int) and groups:
            return source if np.array_equal(heads, np.arange(groups).repeat(heads.size // groups)) else x
    if (spread := x.made_by("expand")) and spread.inputs[0].shape == (x.shape[0], 1, *x.shape[2:]):
        return spread.inputs[0]
    merged = x.made_by("reshape")
    spread = _narrow(merged.inputs[0]).made_by("expand") if merged else None  # simplifying moves a cast in there
    split = spread.inputs[0].made_by("reshape") if spread else None
    if not spread or not split or (source := split.inputs[0]).type.rank != 4:
        return x
    (batch, groups, *rest), repeated = source.shape, spread.output.shape
    fits = split.output.shape == (batch, groups, 1, *rest) and len(repeated) == 5
    fits = fits and repeated == (batch, groups, repeated[2], *rest) and x.shape == (batch, groups * repeated[2], *rest)
    return source if fits else x


def _stored(x: Value) -> tuple[Value, ...]:
    """What a float32 cache is read from: 16-bit floats, or int8 and a scale for each row."""
    if _narrow(x) is not x:
        return (_unrepeated(_narrow(x)),)
    product = x.made_by("mul") if x.dtype == FLOAT32 else None
    for wide, scale in (product.inputs, product.inputs[::-1]) if product else ():
        cast = wide.made_by("convert")
        if cast and cast.inputs[0].dtype == INT8 and wide.shape == x.shape and scale.shape[-1:] in ((), (1,)):
            return cast.inputs[0], scale
    return (x,)


def _alike(key: Value, value: Value) -> bool:
    return (key.dtype, key.shape[:3]) == (value.dtype, value.shape[:3]) and not key.quant and not value.quant


def _by_heads(x: Value) -> Dim:
    return x.shape[-3] if x.type.rank >= 3 else 1


@rule("attention", effect="reorders")
def find_grouped_attention(graph: Graph, node: Node) -> Replacement:
    """attention(q, repeat(widen(k)), repeat(widen(v)), mask) -> grouped_attention(q, k, v, start, end, rest of mask)"""
    assert isinstance(node.op, ops.Attention)
    query, key, value, *masks = node.inputs
    if any(x.quant for x in (*node.inputs, node.output)) or any(x.type.rank != 4 for x in (query, key, value)):
        return Decline("its operands are quantized, or do not have four axes")
    if not _alike(key, value) or key.shape[0] != query.shape[0] or key.shape[1] not in (query.shape[1], 1):
        return Decline("its queries, keys or values are broadcast")
    if _alike(*(shared := (_unrepeated(key), _unrepeated(value)))):
        key, value = shared
    scales: list[Value] = []
    (narrow_key, *key_scale), (narrow_value, *value_scale) = _stored(key), _stored(value)
    if _alike(narrow_key, narrow_value) and not any(x.quant for x in (*key_scale, *value_scale)):
        key, value, scales = narrow_key, narrow_value, key_scale + value_scale
    terms = MaskReader(graph, key.shape[2]).terms(masks[0]) if masks else Terms()
    if any(_by_heads(bound) != 1 for bound in (*terms.starts, *terms.ends)):
        terms = Terms(masks=tuple(masks))
    if key.shape[1] == 0 or ((key, value) == node.inputs[1:3] and not terms.starts and not terms.ends):
        return Decline("it repeats no heads, and its mask is no run of positions")
    if node.op.causal:
        rows = graph.add(ops.Reshape((query.shape[2], 1)), graph.add(ops.Arange(query.shape[2])))
        terms = terms.also(Terms(ends=(ops.elementwise(graph, "add", rows, 1),)))

    def joined(name: str, values: tuple[Value, ...]) -> list[Value]:
        return [functools.reduce(functools.partial(ops.elementwise, graph, name), values)] if values else []

    start = joined("maximum", terms.starts) or [graph.constant(0, INT64)]
    end = joined("minimum", terms.ends) or [graph.constant(_NO_END, INT64)]
    operands = query, key, value, *start, *end, *scales, *joined("and", terms.masks)
    return graph.add(ops.GroupedAttention(node.op.scale), *operands)


def _other_operand(value: Value, name: str, of: str) -> tuple[Value, Value] | None:
    """For value = name(a, b) in either order, where the op `of` makes a: (a's first operand, b)."""
    node = value.made_by(name)
    for a, b in (node.inputs, node.inputs[::-1]) if node else ():
        if (inner := a.made_by(of)) and not any(x.quant for x in (value, a, b, *inner.inputs)):
            return inner.inputs[0], b
    return None


def _normalized(value: Value) -> tuple[Value, float] | None:
    """(x, eps) for x * rsqrt(mean(x * x) + eps) over the last axis."""
    shifted, x = _other_operand(value, "mul", "rsqrt") or (None, None)
    squares, eps = (shifted and _other_operand(shifted, "add", "mean")) or (None, None)
    if not (shifted and shifted.producer and x and squares and eps and eps.is_constant and eps.type.size == 1):
        return None
    mean = next(made for operand in shifted.producer.inputs if (made := operand.made_by("mean")))
    square = squares.made_by("mul")
    fits = square and square.inputs == (x, x) and mean.op.attributes["axes"] == (x.type.rank - 1,)
    return (x, float(eps.data.item())) if fits and x.type == value.type and x.dtype == FLOAT32 else None


@rule("mul", effect="reorders")
def find_rms_norm(graph: Graph, node: Node) -> Replacement:
    """x * rsqrt(mean(x * x) + eps) * weight -> rms_norm(x, weight)"""
    for scaled, weight in (node.inputs, node.inputs[::-1]):
        fits = weight.shape == scaled.shape[-1:] and scaled.type == node.output.type and not weight.quant
        if fits and graph.sole_user(scaled) and (found := _normalized(scaled)):
            return graph.add(ops.RmsNorm(found[1]), found[0], weight)
    return None


@rule("take")
def narrow_table(graph: Graph, node: Node) -> Replacement:
    """take(convert(table), i) -> convert(take(table, i)), so that a 16-bit table is widened a row at a time."""
    table = _narrow(node.inputs[0])
    if table is node.inputs[0] or not table.is_constant or node.output.quant:
        return None
    return graph.add(ops.Convert(FLOAT32), graph.add(node.op, table, node.inputs[1]))


@rule("linear", "matmul", effect="reorders")
def find_mixed_linear(graph: Graph, node: Node) -> Replacement:
    """linear(x, convert(w)) -> mixed_linear(x, w), for a 16-bit constant w, which may be transposed on the way."""
    x, weight, *bias = node.inputs
    turned = weight.made_by("permute")
    stored = _narrow(turned.inputs[0] if turned else weight)
    if not stored.is_constant or not is_half(stored.dtype) or stored.type.rank != 2:
        return None
    if any(value.dtype != FLOAT32 for value in (*node.inputs, node.output)):
        return Decline("the layer is not float32")
    if bool(turned) == (node.op.name == "linear"):
        stored = graph.add(ops.Permute((1, 0)), stored)
    bias = bias or [graph.constant(np.zeros(stored.type.static_shape[0], FLOAT32))]
    return graph.add(ops.MixedLinear(), x, stored, *bias)


@rule("linear", effect="reorders")
def find_grouped_linear(graph: Graph, node: Node) -> Replacement:
    """linear(reshape(dequantize_dynamic(codes[..., G, n], scale, 0)), w) -> grouped_linear(codes, w, scale)"""
    x, weight, bias = node.inputs
    merged = x.made_by("reshape")
    real = merged.inputs[0].made_by("dequantize_dynamic") if merged else None
    if not real or not weight.quant or any(v.dtype != FLOAT32 for v in (x, real.output, bias, node.output)):
        return None
    codes, scale, zero_point = real.inputs
    if codes.dtype != INT8 or not zero_point.is_constant or zero_point.data.any():
        return Decline("the activations are not symmetric int8")
    if codes.shape[:-2] != x.shape[:-1] or codes.type.rank != x.type.rank + 1 or scale.shape != (*codes.shape[:-1], 1):
        return Decline("the scales are not one for each group of a row")
    return graph.add(ops.GroupedLinear(), codes, weight, bias, scale)


HOST_RULES = (find_grouped_attention, narrow_table)  # those that save the reference runtime work
PATTERN_RULES = (*HOST_RULES, find_rms_norm, find_mixed_linear, find_grouped_linear)
