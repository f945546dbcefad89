"""Normalizations, as a model calls them and as PyTorch decomposes them."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, converts
from delegate_sdk.ir import Dim, DType, Value


def _common(b: Builder, x: Value, *parameters: Value | None) -> DType:
    return x.dtype if all(p is None or p.dtype == x.dtype for p in parameters) else b.wide


def _with_statistics(b: Builder, result: Value, x: Value, axes: Sequence[int], eps: float) -> list[Value]:
    """The result, the mean and the inverse deviation. Inference seldom reads those two, and then they are pruned."""
    x = b.cast(x, b.wide)
    mean = ops.reduce(b.graph, "mean", x, tuple(axes))
    centered = b.apply("sub", x, mean)
    variance = ops.reduce(b.graph, "mean", b.apply("mul", centered, centered), tuple(axes))
    inverse = b.apply("rsqrt", b.apply("add", variance, eps))
    return [result, b.reshape(mean, b.results[1].shape), b.reshape(inverse, b.results[2].shape)]


@converts("group_norm")
def _group_norm(
    b: Builder, x: Value, groups: Dim, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    if 0 in x.shape:
        return x
    dtype, channels = _common(b, x, weight, bias), x.shape[1:2]
    parameters = b.vector(weight, channels, 1, dtype), b.vector(bias, channels, 0, dtype)
    return b.add(ops.GroupNorm(groups, float(eps)), b.cast(x, dtype), *parameters)


@converts("native_group_norm")
def _native_group_norm(
    b: Builder, x: Value, weight: Any, bias: Any, batch: Dim, channels: Dim, area: Dim, groups: int, eps: float
) -> list[Value]:
    rows = b.reshape(x, (batch, groups, channels // groups * area))
    return _with_statistics(b, _group_norm(b, x, groups, weight, bias, eps), rows, [2], eps)


@converts("batch_norm")
def _batch_norm(
    b: Builder, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value,
    training: bool, momentum: float, eps: float, *_: Any,
) -> Any:  # fmt: skip
    if 0 in x.shape:
        return x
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


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_own_statistics(
    b: Builder, x: Value, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> list[Value]:
    """Each channel is a group, once the batch axis is inside it."""
    order = (1, 0, *range(2, x.type.rank))
    swapped = x if x.shape[0] == 1 else b.permute(x, order)
    grouped = swapped if x.shape[0] == 1 else b.reshape(swapped, (1, *swapped.shape))
    result = b.reshape(_group_norm(b, grouped, x.shape[1], weight, bias, eps), swapped.shape)
    return _with_statistics(b, result if x.shape[0] == 1 else b.permute(result, order), x, order[1:], eps)


@converts("native_batch_norm", "_native_batch_norm_legit")
def _native_batch_norm(b: Builder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    if not rest[0]:
        return _batch_norm_no_training(b, x, weight, bias, mean, variance, *rest[1:])
    return NotImplemented if mean else _batch_norm_own_statistics(b, x, weight, bias, *rest)


@converts("instance_norm")
def _instance_norm(b: Builder, x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    if rest[0] and mean is None:
        return _group_norm(b, x, x.shape[1], weight, bias, rest[2])
    return _batch_norm(b, x, weight, bias, mean, variance, *rest)


@converts("layer_norm")
def _layer_norm(
    b: Builder, x: Value, shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    dtype = _common(b, x, weight, bias)
    return b.add(
        ops.LayerNorm(float(eps)), b.cast(x, dtype), b.vector(weight, shape, 1, dtype), b.vector(bias, shape, 0, dtype)
    )


@converts("native_layer_norm")
def _native_layer_norm(b: Builder, x: Value, shape: Sequence[Dim], weight: Any, bias: Any, eps: float) -> list[Value]:
    axes = range(x.type.rank - len(shape), x.type.rank)
    return _with_statistics(b, _layer_norm(b, x, shape, weight, bias, eps), x, axes, eps)


@converts("rms_norm")
def _rms_norm(b: Builder, x: Value, shape: Sequence[Dim], weight: Value | None, eps: float | None) -> Value:
    dtype = _common(b, x, weight)
    eps = 2.0 ** (-52 if b.wide.itemsize == 8 else -23) if eps is None else eps
    return b.add(ops.RmsNorm(float(eps)), b.cast(x, dtype), b.vector(weight, shape, 1, dtype))
