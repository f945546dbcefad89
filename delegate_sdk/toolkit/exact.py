"""The reference's kernels in fixed point, which give the very codes that hardware with a named rounding does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.errors import GraphError
from delegate_sdk.hooks.answers import Rounding
from delegate_sdk.ir import Array, Decline, Graph, Node, Value
from delegate_sdk.ir.op import Kernel
from delegate_sdk.ir.types import FLOAT64, INT64, require
from delegate_sdk.ops.windows import padded, taps
from delegate_sdk.toolkit.fixed_point import BIAS_BITS, FixedScale, add_scales, integer_bias, result_scale, scale_of
from delegate_sdk.toolkit.pooling import pooling_of
from delegate_sdk.toolkit.tables import interpolated, lookup_table, table_operand

_Exact = Callable[..., Array]


def _centered(codes: Array, value: Value) -> Array:
    assert value.quant is not None
    return np.asarray(codes.astype(INT64) - value.quant.zero_point)


def _reach(value: Value) -> int:
    """The most that a code can differ from the zero point."""
    assert value.quant is not None
    limits, zero_point = np.iinfo(value.dtype), int(value.quant.zero_point)
    return max(limits.max - zero_point, zero_point - limits.min)


def _finisher(scale: FixedScale, reach: Any, result: Value, rounding: Rounding) -> _Exact:
    """From integers of up to `reach` to the result's codes."""
    quant, bits = result.quant, 32 if scale.bits == 32 else BIAS_BITS[2]
    assert quant is not None
    require(np.all(reach < 2 ** (bits - 1)), f"its sums can overflow {bits} bits")
    scaled = reach * (scale.multiplier / 2.0**scale.shift)
    require(
        np.all(scaled < 2**29), "its result's scale is so much finer than its operands' that rescaling can overflow"
    )
    return lambda x: np.asarray(
        np.clip(scale.apply(x, rounding) + quant.zero_point, quant.qmin, quant.qmax), result.dtype
    )


def _layer(node: Node, rounding: Rounding) -> _Exact:
    op: Any = node.op
    x, weight, bias = node.inputs
    require(weight.is_constant and bias.is_constant, "its weight and its bias must be constants")
    scale, offsets = result_scale(node), integer_bias(node).astype(INT64)
    assert weight.quant is not None
    rows = np.abs(weight.quant.centered(weight.data)).swapaxes(0, op.weight_axis)
    reach = np.resize(rows.sum(tuple(range(1, rows.ndim)), FLOAT64), len(offsets)) * _reach(x) + np.abs(offsets)
    multiplier, shift, reach, offsets = (op.by_channel(p, x.type.rank) for p in (*scale[:2], reach, offsets))
    finish, quant = _finisher(FixedScale(multiplier, shift, scale.bits), reach, node.output, rounding), weight.quant

    def run(codes: Array, weights: Array, _: Array) -> Array:
        # float64 holds these integers exactly, and has BLAS behind it.
        sums = op.products(_centered(codes, x).astype(FLOAT64), quant.centered(weights, FLOAT64))
        return finish(sums.astype(INT64) + offsets)

    return run


def _product(node: Node, rounding: Rounding) -> _Exact:
    (x, y), scale = node.inputs, result_scale(node)
    depth = x.type.static_shape[-1] if node.op.name == "matmul" else 1
    finish = _finisher(scale, _reach(x) * _reach(y) * depth, node.output, rounding)
    return lambda a, b: finish(node.op.evaluate(_centered(a, x), _centered(b, y)))


def _addition(node: Node, rounding: Rounding) -> _Exact:
    left_shift, scales, last = add_scales(node)
    reach = sum(map(_reach, node.inputs)) << (left_shift - 1)
    finish = _finisher(last, reach, node.output, rounding)

    def run(*codes: Array) -> Array:
        operands = zip(scales, codes, node.inputs, strict=True)
        return finish(node.op.evaluate(*(s.apply(_centered(c, x) << left_shift, rounding) for s, c, x in operands)))

    return run


def _sum(node: Node, rounding: Rounding) -> _Exact:
    (x,), axes = node.inputs, node.op.attributes["axes"]
    scale = result_scale(node)
    reach = _reach(x) * math.prod(x.type.with_shape([x.shape[axis] for axis in axes]).static_shape)
    require(reach < 2**31, "its sums can overflow 32 bits")
    finish = _finisher(scale, reach, node.output, rounding)
    return lambda codes: finish(_centered(codes, x).sum(axes, keepdims=True))


def _average(node: Node, rounding: Rounding) -> _Exact:
    (x,), pool = node.inputs, pooling_of(node)
    if pool is None:
        raise GraphError("its windows are uneven, or its sizes vary")
    finish = _finisher(result_scale(node), _reach(x) * math.prod(pool.window), node.output, rounding)

    def run(codes: Array) -> Array:
        whole = padded(_centered(codes, x), pool.before, tuple(max(n, 0) for n in pool.after))
        return finish(functools.reduce(np.add, taps(whole, pool.window, pool.stride, pool.dilation)))

    return run


def _table(node: Node, rounding: Rounding) -> _Exact:
    table, x = lookup_table(node), table_operand(node)
    assert table is not None and x is not None
    index, least = node.inputs.index(x), np.iinfo(x.dtype).min
    if len(table) == 256:
        return lambda *operands: np.asarray(table[operands[index].astype(INT64) - least])
    require(np.abs(np.diff(table.astype(INT64))).max() < 2**15, "its table is too steep to interpolate in 16 bits")
    return lambda *operands: interpolated(table, operands[index])


def _selection(node: Node, rounding: Rounding) -> _Exact:
    """An op that only chooses among codes: its operands first get its result's scale."""
    result = node.output

    def rescaler(x: Value) -> _Exact:
        if x.type.real.dtype != result.type.real.dtype:  # an index, or a condition
            return lambda same: same
        finish = _finisher(FixedScale.between(x, result), _reach(x), result, rounding)
        return lambda codes: finish(_centered(codes, x))

    rescalers = list(map(rescaler, node.inputs))
    types = [x.type.with_dtype(result.dtype, result.quant) if x.quant else x.type for x in node.inputs]
    choose = node.op.kernel(Node(node.op, [Value("", type_) for type_ in types], node.outputs, (), 0))
    return lambda *codes: choose(*(rescale(x) for rescale, x in zip(rescalers, codes, strict=True)))[0]


_KINDS: dict[str, Callable[[Node, Rounding], _Exact]] = {
    **dict.fromkeys(("linear", "conv", "conv_transpose"), _layer),
    **dict.fromkeys(("mul", "matmul"), _product),
    **dict.fromkeys(("add", "sub"), _addition),
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(("avg_pool", "adaptive_avg_pool"), _average),
    **dict.fromkeys(("rescale", "relu", "clamp", "pad", "where"), _selection),
    **dict.fromkeys(("max_pool", "max", "min", "maximum", "minimum"), _selection),
}


def _in_fixed_point(node: Node, rounding: Rounding) -> _Exact:
    op = node.op
    selects = op.moves or op.updates or (isinstance(op, ops.Resize) and op.mode.startswith("nearest"))
    kind = _table if table_operand(node) else _selection if selects else _KINDS.get(op.name)
    if kind is None or getattr(op, "accumulate", False) or getattr(op, "combine", "last") != "last":
        raise GraphError(f"{op.name} has no form in fixed point")
    for value in (node.output, *(x for x in node.inputs[: 1 if kind is _layer else None] if x.quant)):
        scale_of(value)
        require(value.dtype.itemsize <= 2, f"{value.name} has more than 16 bits")
    return kind(node, rounding)


def check_integer(node: Node) -> Decline | None:
    """None if the toolkit's arithmetic covers a node. Else why not: a float operand, say, or sums that overflow."""
    try:
        _in_fixed_point(node, "tosa")
    except GraphError as error:
        return Decline(str(error))
    return None


def exact_kernel(node: Node, rounding: Rounding) -> Kernel:
    """A function from the node's operands to the list of its results. Where `check_integer` declines, the usual one."""
    if isinstance(node.op, ops.Fused):
        return ops.interpreter(node.op.body, lambda inner: exact_kernel(inner, rounding))
    try:
        run = _in_fixed_point(node, rounding)
    except GraphError:
        return node.op.kernel(node)
    return lambda *operands: [run(*operands)]


def golden_vectors(graph: Graph, inputs: Sequence[Array], rounding: Rounding) -> dict[Value, Array]:
    """Each input and each node's results, for a graph with fixed sizes, as hardware with that rounding has them."""
    given = [(array.dtype, array.shape) for array in inputs]
    require(given == [(x.dtype, x.shape) for x in graph.inputs], f"the graph takes {graph.inputs}, not {given}")
    FixedScale.of(1).apply(np.zeros(1), rounding)  # refuses a misspelt one, even where nothing rounds
    tapped = graph.copy()
    tapped.outputs = [value for node in tapped.nodes for value in node.outputs]
    results = ops.interpreter(tapped, lambda node: exact_kernel(node, rounding))(*inputs)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    return dict(zip(values, (*inputs, *results), strict=True))
