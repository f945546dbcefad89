"""Matrix products, convolutions, pools, norms and attention."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, converts, per_axis
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Op, Value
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


@converts("addmm", "baddbmm")
def _addmm(b: Builder, addend: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    product = b.add(ops.MatMul(), b.cast(x, b.wide), b.cast(y, b.wide))
    product = product if alpha == 1 else b.apply("mul", product, alpha)
    if beta == 0:  # then even a NaN in the addend is ignored
        return product
    return b.apply("add", product, addend if beta == 1 else b.apply("mul", addend, beta, dtype=b.wide))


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
    ) -> Value:
        return spatial(b, ops.MaxPool(*window_of(axes, window, stride, padding, dilation), bool(ceil_mode)), axes, x)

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


for _axes in (1, 2, 3):
    converts(f"max_pool{_axes}d")(_max_pool(_axes))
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
        return b.add(ops.Resize(mode, sizes, tuple(float(scale or 0) for scale in scales), bool(align_corners)), x)

    return convert


for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}.items():
    converts(*(name + overload for name in _names.split() for overload in ("", ".vec")))(_resize(_mode))


@converts("batch_norm")
def _batch_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Any:  # fmt: skip
    if training:
        return NotImplemented
    scale = b.apply("rsqrt", b.apply("add", variance, eps, dtype=b.wide))
    scale = b.apply("mul", scale, weight) if weight else scale
    shift = b.apply("sub", bias or 0, b.apply("mul", scale, mean), dtype=b.wide)
    return b.add(ops.BatchNorm(), b.cast(x, b.wide), scale, shift)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm_no_training(
    b: Builder, x: Value, weight: Any, bias: Any, mean: Value, variance: Value, *numbers: float
) -> Any:
    result = _batch_norm(b, x, weight, bias, mean, variance, False, *numbers)
    return [result, *(b.full(unused.shape, 0, unused.dtype) for unused in b.results[1:])]


@converts("layer_norm")
def _layer_norm(
    b: Builder, x: Value, shape: Ints, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    dtype = x.dtype if all(p is None or p.dtype == x.dtype for p in (weight, bias)) else b.wide
    return b.add(
        ops.LayerNorm(float(eps)), b.cast(x, dtype), b.vector(weight, shape, 1, dtype), b.vector(bias, shape, 0, dtype)
    )


@converts("rms_norm")
def _rms_norm(b: Builder, x: Value, shape: Ints, weight: Value | None, eps: float | None) -> Value:
    dtype = x.dtype if weight is None or weight.dtype == x.dtype else b.wide
    eps = 2.0 ** (-52 if b.wide.itemsize == 8 else -23) if eps is None else eps
    return b.add(ops.RmsNorm(float(eps)), b.cast(x, dtype), b.vector(weight, shape, 1, dtype))


@converts("scaled_dot_product_attention")
def _attention(
    b: Builder, query: Value, key: Value, value: Value, mask: Value | None, dropout: float, causal: bool,
    scale: float | None, enable_gqa: bool,
) -> Any:  # fmt: skip
    if dropout:
        raise Refusal("attention has dropout; call model.eval() before export")
    width = query.shape[-1]
    if not isinstance(scale, int | float) and not (scale is None and isinstance(width, int)):
        return NotImplemented
    masks = [] if mask is None else [mask if mask.dtype == BOOL else b.cast(mask, query.dtype)]
    if enable_gqa:
        key, value = (_repeat_heads(b, x, query.shape[-3]) for x in (key, value))
    op = ops.Attention(float(max(width, 1) ** -0.5 if scale is None else scale), bool(causal))  # type: ignore[type-var,operator]
    return b.add(op, query, key, value, *masks)


def _repeat_heads(b: Builder, x: Value, heads: Any) -> Value:
    *batch, own, length, width = x.shape
    repeated = b.expand(b.reshape(x, (*batch, own, 1, length, width)), (*batch, own, heads // own, length, width))
    return b.reshape(repeated, (*batch, heads, length, width))
