"""Recipes for products, windows and norms. Those that take `x` also serve as links of a chain."""

import functools
from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Op, Shape, TensorType, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import BOOL, FLOAT16, FLOAT32, INT8, INT64, UINT8
from delegate_sdk.testing.sketch import SMALL, WIDTHS, Sketch

_CHANNELS = (1, 2, 3, 4, 7, 8, 9, 16, 17, 33)
_EXTENTS = (4, 5, 7, 8, 9, 14, 17)


def rows(s: Sketch) -> Value:
    """An input for `linear`."""
    grouped = s.scheme.weight_bits and s.scheme.codes is None and s.flag()
    depth = s.pick((32, 64, 96, 128, 256) if grouped else (*WIDTHS, 300))
    rank = s.pick((2, 2, 2, 3, 3, 1))
    leading = (s.batch(),) * (rank == 3) + (s.size((*SMALL, 6, 8, 13, 17, 33)),) * (rank > 1)
    return s.tensor((*leading, depth))


def image(s: Sketch, spatial: int | None = None) -> Value:
    """An input for convolutions and pools."""
    spatial = spatial or s.pick((2, 2, 2, 2, 1, 3))
    options = _EXTENTS[:2] if spatial == 3 else _EXTENTS
    extent = s.size if s.flag() else s.pick
    return s.tensor((s.batch(), s.pick(_CHANNELS), *(extent(options) for _ in range(spatial))))


def dynamic_codes(s: Sketch, x: Value) -> tuple[Value, Value, Value]:
    """Codes, scale and zero point for `x`: per token or per tensor."""
    dtype, qmin, qmax = s.pick(((INT8, -128, 127), (INT8, -128, 127), (INT8, -127, 127), (UINT8, 0, 255)))
    axes = tuple(range(x.type.rank)) if s.flag() else (x.type.rank - 1,)
    choose = ops.ChooseQParams(axes, qmin, qmax, 2.0**-23, s.pick((False, False, True)))
    scale, zero_point = s.graph.add_node(choose, [x]).outputs
    return s.graph.add(ops.QuantizeDynamic(dtype, qmin, qmax), x, scale, zero_point), scale, zero_point


def linear(s: Sketch, x: Value, outputs: int | None = None, gain: float = 1) -> Value:
    outputs = outputs or s.pick(WIDTHS)
    weight = s.weight((outputs, s.least(x.shape[-1])), groups=s.scheme.codes is None, gain=gain)
    if not s.scheme.dynamic:
        return s.add(ops.Linear(), x, weight, s.parameter(outputs))
    codes, scale, zero_point = dynamic_codes(s, x)
    return s.add(ops.DynamicLinear(), codes, weight, s.parameter(outputs), scale, zero_point)


def grouped_linear(s: Sketch) -> Value:
    size, groups, outputs = s.pick((32, 32, 64, 16)), s.pick((1, 2, 3, 18)), s.pick(WIDTHS)
    x = s.tensor((*(s.batch(),) * s.flag(), s.size((*SMALL, 6, 8, 13, 17, 33)), groups, size))
    scale, zero_point = s.graph.add_node(ops.ChooseQParams((x.type.rank - 1,), -127, 127, 2.0**-23, True), [x]).outputs
    codes = s.graph.add(ops.QuantizeDynamic(INT8, -127, 127), x, scale, zero_point)
    weight = s.weight((outputs, groups * size), groups=True)
    if weight.quant and s.pick((True, True, False)):  # as the text schemes make them
        quant = weight.quant.with_parameters(weight.quant.scale.astype(FLOAT16), weight.quant.zero_point)
        weight = s.graph.constant(weight.data, quant=quant)
    return s.add(ops.GroupedLinear(), codes, weight, s.parameter(outputs), scale)


def mixed_linear(s: Sketch) -> Value:
    x, outputs = rows(s), s.pick(WIDTHS)
    depth = s.least(x.shape[-1])
    weight = s.plain((outputs, depth), s.pick((FLOAT16, BFLOAT16)), constant=True, spread=depth**-0.5)
    return s.add(ops.MixedLinear(), x, weight, s.parameter(outputs))


def _per_axis(s: Sketch, count: int, options: tuple[int, ...]) -> tuple[int, ...]:
    first = s.pick(options)
    return tuple(s.pick(options) for _ in range(count)) if s.pick((False, False, True)) else (first,) * count


def conv(s: Sketch, x: Value, transposed: bool = False, same: bool = False, gain: float = 1) -> Value:
    """With `same`, the result has the shape of `x`."""
    spatial, inputs = x.type.rank - 2, s.least(x.shape[1])
    groups = s.pick([1, 1, 1, inputs, inputs, *(n for n in (2, 3) if inputs % n == 0)])
    each = inputs // groups if same else s.pick(_CHANNELS if groups == 1 else (1, 1, 1, 2, 5))
    kernel = _per_axis(s, spatial, (1, 3, 3, 5) if same else (1, 3, 3, 2, 5))
    stride, dilation = (_per_axis(s, spatial, (1,) if same else options) for options in ((1, 1, 2, 3), (1, 1, 1, 2)))
    before = tuple(k // 2 for k in kernel) if same or s.flag() else _per_axis(s, spatial, (0, 1, 2))
    after = before if same or s.pick((True, True, False)) else _per_axis(s, spatial, (0, 1, -transposed))
    op = (ops.ConvTranspose if transposed else ops.Conv)(stride, before, after, dilation, groups)
    shape = (inputs, each, *kernel) if transposed else (each * groups, inputs // groups, *kernel)
    return s.add(op, x, s.weight(shape, op.weight_axis, gain=gain), s.parameter(each * groups))


def pool(s: Sketch, x: Value, average: bool) -> Value:
    spatial = x.type.rank - 2
    window, stride = _per_axis(s, spatial, (2, 3, 1)), _per_axis(s, spatial, (1, 2, 3))
    padding = tuple(k // 2 for k in window) if s.flag() else (0,) * spatial
    if average:
        op = ops.AvgPool(window, stride, padding, (1,) * spatial, s.flag(), s.flag(), s.pick((None, None, 3)))
        return s.add(op, x)
    return s.add(ops.MaxPool(window, stride, padding, _per_axis(s, spatial, (1, 1, 2)), s.flag()), x)


def adaptive_pool(s: Sketch, x: Value) -> Value:
    return s.add(ops.AdaptiveAvgPool(_per_axis(s, x.type.rank - 2, (1, 1, 2, 3, 7))), x)


def resize(s: Sketch, x: Value) -> Value:
    mode, factor = s.pick(("nearest", "linear", "nearest-exact", "cubic")), s.pick((2, 0, 3))
    sizes = tuple(size * factor if factor else s.pick(_EXTENTS) for size in x.shape[2:])
    scales = (float(factor * s.flag()),) * len(sizes)
    return s.add(ops.Resize(mode, sizes, scales, mode in ("linear", "cubic") and s.flag()), x)


def batch_norm(s: Sketch, x: Value) -> Value:
    return s.add(ops.BatchNorm(), x, s.parameter(x.shape[1]), s.parameter(x.shape[1]))


def group_norm(s: Sketch, x: Value) -> Value:
    channels = s.least(x.shape[1])
    groups = s.pick([n for n in range(1, channels + 1) if channels % n == 0])
    return s.add(ops.GroupNorm(groups, s.pick((1e-3, 0.25))), x, s.parameter(channels), s.parameter(channels))


def norm(s: Sketch, x: Value, definition: type[Op]) -> Value:
    shape = x.shape[-s.pick((1, 1, 1, 2)) :]
    parameters = [s.parameter(*shape) for _ in range(1 + (definition is ops.LayerNorm))]
    return s.add(definition(s.pick((1e-3, 0.25))), x, *parameters)


def _batch_axes(s: Sketch) -> Shape:
    return (s.batch(), s.pick((1, 2, 3)))[: s.pick((0, 1, 2, 2))]


def matmul(s: Sketch) -> Value:
    batch, depth = _batch_axes(s), s.size(WIDTHS[:-1])
    a = s.tensor((*batch, s.size(WIDTHS[:11]), depth))
    return s.add(
        ops.MatMul(), a, s.tensor((*s.broadcastable(batch), depth, s.size(WIDTHS)), s.pick((False,) * 3 + (True,)))
    )


def attention(s: Sketch) -> Value:
    batch, queries, keys, width = _batch_axes(s), s.size(WIDTHS[:14]), s.size(WIDTHS), s.pick(WIDTHS[:-1])
    shared, values = s.broadcastable(batch), s.pick(WIDTHS) if s.flag() else width
    operands = [
        s.tensor(shape) for shape in ((*batch, queries, width), (*shared, keys, width), (*shared, keys, values))
    ]
    mask: Any = s.pick((None, BOOL, s.scheme.dtype))
    if mask is not None:
        operands.append(s.plain((*s.broadcastable((*batch, queries)), keys), mask, s.flag()))
    return s.add(ops.Attention(s.pick((1.0, 0.5)) * width**-0.5, s.flag()), *operands)


def grouped_attention(s: Sketch) -> Value:
    batch, groups, members = s.batch(), s.pick((1, 2, 3)), s.pick((1, 2, 3, 4, 7))
    queries, keys = s.size((1, 1, 2, 3, 5, 9, 33)), s.size((*WIDTHS, 300, 600))
    width = s.pick((*WIDTHS[:-1], 64, 80))
    stored = s.pick((FLOAT32, FLOAT16, BFLOAT16, INT8)) if s.scheme.dtype == FLOAT32 else s.scheme.dtype
    operands = [s.tensor((batch, groups * members, queries, width))]
    operands += [s.plain((batch, groups, keys, n), stored) for n in (width, s.pick(WIDTHS) if s.flag() else width)]
    for low, high in ((-s.least(keys), s.pick((1, s.least(keys)))), (-1, s.least(keys) + 3)):
        type_ = TensorType(INT64, s.broadcastable((batch, 1, queries, 1)))
        operands.append(s.operand(type_, functools.partial(s.random.integers, low, high), s.flag()))
    for _ in range(2 * (stored == INT8)):
        operands.append(s.plain(s.broadcastable((batch, groups, keys, 1)), FLOAT32, spread=0.2))
    mask: Any = s.pick((None, None, BOOL, s.scheme.dtype))
    if mask is not None:
        operands.append(s.plain((*s.broadcastable((batch, groups * members, queries)), keys), mask, s.flag()))
    return s.add(ops.GroupedAttention(s.pick((1.0, 0.5)) * width**-0.5), *operands)
