"""Matrix products, convolutions, pools, norms and attention."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, Operand, converts, per_axis
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, Op, Value
from delegate_sdk.ir.types import BOOL

Ints = Sequence[int]
Window = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], tuple[int, ...]]


@converts("linear")
def _linear(b: Builder, x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.type.rank != 2 or (bias and bias.shape != weight.shape[:1]):
        return NotImplemented
    return b.add(ops.Linear(), x, weight, b.vector(bias, weight.shape[:1], 0, x.dtype))


@converts("matmul", "mm", "bmm", "mv", "dot")
def _matmul(b: Builder, x: Value, y: Value) -> Value:
    x = b.reshape(x, (1, *x.shape)) if x.type.rank == 1 else x
    y = b.reshape(y, (*y.shape, 1)) if y.type.rank == 1 else y
    return b.reshape(b.add(ops.MatMul(), x, y), b.result.shape)


@converts("addmm", "baddbmm", "addbmm")
def _addmm(b: Builder, addend: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    turned = y.made_by("permute")
    if turned and y.type.rank == 2 and addend.shape == y.shape[1:] and alpha == beta == 1:  # a decomposed linear
        return b.add(ops.Linear(), x, turned.inputs[0], addend)
    product = b.add(ops.MatMul(), b.cast(x, b.wide), b.cast(y, b.wide))
    if product.type.rank > b.result.rank:  # addbmm
        product = b.reshape(ops.reduce(b.graph, "sum", product, (0,)), b.result.shape)
    product = product if alpha == 1 else b.apply("mul", product, alpha)
    if beta == 0:  # then even a NaN in the addend is ignored
        return product
    return b.apply("add", product, addend if beta == 1 else b.apply("mul", addend, beta, dtype=b.wide))


@converts("bilinear")
def _bilinear(b: Builder, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    x, y, weight = (b.cast(part, b.wide) for part in (x, y, weight))
    *lead, outputs = b.result.shape
    halfway = b.add(ops.MatMul(), b.reshape(x, (*lead, 1, 1, x.shape[-1])), weight)
    result = b.reshape(b.add(ops.MatMul(), halfway, b.reshape(y, (*lead, 1, y.shape[-1], 1))), (*lead, outputs))
    return b.apply("add", result, bias) if bias else result


@converts("_trilinear")
def _trilinear(b: Builder, *args: Any) -> Value:
    factors = []
    for x, missing in zip(args[:3], args[3:6], strict=True):
        sizes = iter(x.shape)
        shape = [1 if axis in missing else next(sizes) for axis in range(x.type.rank + len(missing))]
        factors.append(b.reshape(b.cast(x, b.wide), shape))
    product = b.apply("mul", b.apply("mul", *factors[:2]), factors[2])
    return b.reshape(ops.reduce(b.graph, "sum", product, tuple(sorted(args[6]))), b.result.shape)


def spatial(b: Builder, op: Op, axes: int, x: Value, *operands: Value) -> Value:
    """`op` on an input whose batch axis may be missing."""
    batched = x if x.type.rank == axes + 2 else b.reshape(x, (1, *x.shape))
    return b.reshape(b.add(op, batched, *operands), b.result.shape)


@converts("convolution")
def _convolution(
    b: Builder, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints | str, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    axes = weight.type.rank - 2
    strides, dilations = per_axis(stride, axes), per_axis(dilation, axes)
    if isinstance(padding, str):
        totals = [
            d * (k - 1) * (padding == "same") for d, k in zip(dilations, weight.type.static_shape[2:], strict=True)
        ]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        before = after = per_axis(padding, axes)
    if transposed:
        after = tuple(n - extra for n, extra in zip(after, per_axis(output_padding, axes), strict=True))
    op = (ops.ConvTranspose if transposed else ops.Conv)(strides, before, after, dilations, groups)
    return spatial(b, op, axes, x, weight, b.vector(bias, [b.result.shape[-axes - 1]], 0, x.dtype))


@converts(*(f"conv{n}d{overload}" for n in (1, 2, 3) for overload in ("", ".padding")))
def _conv(
    b: Builder, x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Any, dilation: Ints, groups: int
) -> Value:
    return _convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


@converts("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def _conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    return _convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


def window_of(axes: int, window: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Window:
    return per_axis(window, axes), per_axis(stride or window, axes), per_axis(padding, axes), per_axis(dilation, axes)


def _max_pool(axes: int) -> Converter:
    def convert(
        b: Builder, x: Value, window: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
    ) -> Any:
        geometry = window_of(axes, window, stride, padding, dilation)
        values = spatial(b, ops.MaxPool(*geometry, bool(ceil_mode)), axes, x)
        if len(b.results) == 1:
            return values
        # A node of their own, which is pruned if nothing reads them.
        return [values, b.routine("max_pool_with_indices", x, b.result.shape[-axes:], *geometry)[1]]

    return convert


def _avg_pool(axes: int) -> Converter:
    def convert(
        b: Builder,
        x: Value,
        window: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None = None,
    ) -> Value:
        op = ops.AvgPool(*window_of(axes, window, stride, padding, [1]), bool(ceil_mode), bool(count_padding), divisor)
        return spatial(b, op, axes, x)

    return convert


def _adaptive_avg_pool(axes: int) -> Converter:
    def convert(b: Builder, x: Value, _: Any) -> Value:
        sizes = b.result.shape[-axes:]
        if all(size == 1 for size in sizes):
            return ops.reduce(b.graph, "mean", x, tuple(range(x.type.rank - axes, x.type.rank)))
        return spatial(b, ops.AdaptiveAvgPool(sizes), axes, x)

    return convert


def _adaptive_max_pool(axes: int) -> Converter:
    def convert(b: Builder, x: Value, _: Any) -> Any:
        sizes = b.result.shape[-axes:]
        values, indices = b.routine("adaptive_max_pool", x, sizes)
        # Backends take the plain ops, and the routine is pruned if nothing reads the indices.
        window: Any = [n // size for n, size in zip(x.shape[-axes:], sizes, strict=True) if _divides(size, n)]
        if all(size == 1 for size in sizes):
            values = ops.reduce(b.graph, "max", x, tuple(range(x.type.rank - axes, x.type.rank)))
        elif len(window) == axes:
            values = spatial(b, ops.MaxPool(*window_of(axes, window, window, [0], [1]), False), axes, x)
        return [values, indices]

    return convert


def _divides(part: Dim, whole: Dim) -> bool:
    return isinstance(part, int) and isinstance(whole, int) and 0 < part <= whole and whole % part == 0


for _axes in (1, 2, 3):
    converts(f"adaptive_max_pool{_axes}d")(_adaptive_max_pool(_axes))
    converts(f"max_pool{_axes}d", f"max_pool{_axes}d_with_indices")(_max_pool(_axes))
    converts(f"avg_pool{_axes}d")(_avg_pool(_axes))
    converts(f"adaptive_avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d")(_adaptive_avg_pool(_axes))


def _resize(mode: str) -> Converter:
    def convert(b: Builder, x: Value, _: Any, *rest: Any) -> Value:
        scales: Any
        align_corners, scales = (False, rest) if mode.startswith("nearest") else (rest[0], rest[1:])
        sizes = b.result.shape[2:]
        scales = (
            scales[0]
            if isinstance(scales[0], list | tuple)
            else scales
            if len(scales) == len(sizes)
            else [0] * len(sizes)
        )
        if x.dtype.kind in "iu" and not mode.startswith("nearest"):
            raise Refusal("interpolation on integers is not supported; convert the image to float32")
        return b.add(ops.Resize(mode, sizes, tuple(float(scale or 0) for scale in scales), bool(align_corners)), x)

    return convert


for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}.items():
    converts(*(name + overload for name in _names.split() for overload in ("", ".vec")))(_resize(_mode))


@converts("scaled_dot_product_attention")
def _attention(
    b: Builder, query: Value, key: Value, value: Value, mask: Value | None, dropout: float, causal: bool,
    scale: Operand | None, enable_gqa: bool,
) -> Any:  # fmt: skip
    if dropout:
        return NotImplemented
    width = query.shape[-1]
    if scale is None:
        scale = max(width, 1) ** -0.5 if isinstance(width, int) else b.apply("rsqrt", width, dtype=b.wide)
    if not isinstance(scale, int | float):  # known only at run time
        query, scale = b.cast(b.apply("mul", query, scale, dtype=b.wide), query.dtype), 1.0
    masks = [] if mask is None else [mask if mask.dtype == BOOL else b.cast(mask, query.dtype)]
    if enable_gqa:
        key, value = (_repeat_heads(b, x, query.shape[-3]) for x in (key, value))
    return b.add(ops.Attention(float(scale), bool(causal)), query, key, value, *masks)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    b: Builder, query: Value, key: Value, value: Value, dropout: float, causal: bool, attn_mask: Any, scale: Any
) -> list[Value]:
    if dropout:
        raise Refusal("PyTorch's CPU flash attention has no dropout; call scaled_dot_product_attention")
    return [_attention(b, query, key, value, attn_mask, dropout, causal, scale, key.shape[-3] != query.shape[-3])]


def _repeat_heads(b: Builder, x: Value, heads: Any) -> Value:
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    repeated = b.expand(b.reshape(x, (*batch, own, 1, length, width)), (*batch, own, heads // own, length, width))
    return b.reshape(repeated, (*batch, heads, length, width))
