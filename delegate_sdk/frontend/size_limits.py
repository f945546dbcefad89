"""The sizes at which PyTorch's kernels raise, as guards.

Export traces sizes of 2 or more, so it records nothing against an empty axis, or one narrower than its padding.
Our ops have an answer for some of those sizes, and a runtime may check nothing but the guards.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from delegate_sdk.frontend.aten.reductions import axes_of
from delegate_sdk.frontend.builder import per_axis
from delegate_sdk.ir import Dim, Expr, Value, dims
from delegate_sdk.ir.dims import Shape
from delegate_sdk.ir.signature import Guard

Limits: TypeAlias = Iterator[tuple[Dim, Dim] | Guard]  # each a size and the least that it may be, or another condition


def limit_guards(name: str, result: Shape, arguments: Sequence[Any]) -> Iterator[Guard]:
    """For an ATen overload, the shape of its first result, and all its positional arguments."""
    name = name.removeprefix("aten::")
    for limit in _LIMITS[name](result, *arguments) if name in _LIMITS else ():
        guard = limit if isinstance(limit, Guard) else _at_least(*limit)
        if isinstance(guard.condition, Expr):
            # The op may be part of another, or on a branch that eager PyTorch leaves at such a size.
            op = name.partition(".")[0]
            yield Guard(guard.condition, f"{guard.text} (the exported model is computed with {op}, which needs that)")


def _at_least(size: Dim, least: Dim) -> Guard:
    return Guard(dims.apply("le", least, size), f"{size} >= {least}")


def _filled(sizes: Iterable[Dim]) -> Limits:
    return ((size, 1) for size in sizes)


def _image(axes: int, result: Shape, x: Value, *_: Any) -> Limits:
    """Only the batch may be empty, and the result keeps something of each spatial axis."""
    return _filled((*x.shape[-axes - 1 :], *result[-axes:]))


def _resize(result: Shape, x: Value, *_: Any) -> Limits:
    return _image(x.type.rank - 2, result, x)


def _convolution(result: Shape, x: Value, weight: Value, *_: Any, transposed: bool = False) -> Limits:
    axes = weight.type.rank - 2
    yield from _filled((weight.shape[0], *weight.shape[2:]))
    planes = dims.product(x.shape[:-axes])
    yield from ((size, dims.minimum(planes, 1)) for size in x.shape[-axes:])
    # Some of PyTorch's transposed kernels give an empty result, and others raise.
    yield from ((size, 0 if transposed else 1) for size in result[-axes:])


def _avg_pool3d(result: Shape, x: Value, window: Any, *_: Any) -> Limits:
    yield from _image(3, result, x)
    yield from zip(x.shape[-3:], per_axis(window, 3), strict=True)  # whatever the padding


def _adaptive_pool(axes: int | None, result: Shape, x: Value, *_: Any) -> Limits:
    """The last `axes` are not empty; None for all but the first."""
    return _filled(x.shape[-axes if axes else 1 :])


def _mean_or_pool(axes: int | None, result: Shape, x: Value, sizes: Sequence[Dim]) -> Limits:
    return iter(()) if all(size == 1 for size in sizes) else _adaptive_pool(axes, result, x)


def _patches(result: Shape, x: Value, window: Any, dilation: Any, padding: Any, _: Any) -> Limits:
    yield from _filled(x.shape[-3:])
    for size, k, d, p in zip(x.shape[-2:], window, dilation, padding, strict=False):
        yield size + 2 * p, d * (k - 1) + 1


def _pad(result: Shape, x: Value, widths: Sequence[Dim], mode: str, *_: Any) -> Limits:
    for size, before, after in zip(x.shape[::-1], widths[::2], widths[1::2], strict=False):
        if mode == "constant":  # it crops first
            yield size, -dims.minimum(before, 0) - dims.minimum(after, 0)
        elif mode != "replicate":
            yield size, dims.maximum(before, after) + (mode == "reflect")
    if mode in ("reflect", "replicate"):
        axes = len(widths) // 2
        yield from _filled((*x.shape[-axes - 1 :], sum(result[-axes:])))
    yield from ((size, 0) for size in result)


def _choice(result: Shape, x: Value, axes: Any = None, *_: Any) -> Limits:
    """Of no elements, none is the largest."""
    return _filled(x.shape[axis] for axis in axes_of(x, axes))


def _norm(result: Shape, x: Value, order: float, axes: Any, *_: Any) -> Limits:
    return _choice(result, x, axes) if isinstance(order, int | float) and not 0 <= order < math.inf else iter(())


def _several(count: Dim, needed: bool = True) -> Limits:
    """torch.nn.functional takes no statistics of a single value."""
    if needed:
        yield Guard(1 - dims.apply("eq", count, 1), f"{count} != 1")


def _batch_norm(training: int, result: Shape, x: Value, *rest: Any) -> Limits:
    """`training` is that flag's position after `x`."""
    return _several(dims.product((x.shape[0], *x.shape[2:])), rest[training])


def _group_norm(result: Shape, x: Value, groups: Dim) -> Limits:
    return _several(dims.product((x.shape[0], x.shape[1] // groups, *x.shape[2:])))


def _reach(x: Value, axis: int, count: Any) -> Limits:
    """The axis has `count` elements. A count that comes from data is checked when the op runs."""
    if x.shape and isinstance(count, int | Expr):
        yield x.shape[axis], count


def _position(x: Value, axis: int, start: Any, length: Any = 1) -> Limits:
    if isinstance(start, int | Expr) and isinstance(length, int | Expr):
        yield from _reach(x, axis, dims.maximum(start + length, -start))


def _each(pattern: str, limits: Callable[[int], Callable[..., Limits]]) -> dict[str, Callable[..., Limits]]:
    return {name: limits(axes) for axes in (1, 2, 3) for name in pattern.format(n=axes).split()}


_RESIZES = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"""
_BATCH_NORMS = "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"
_CHOICES = "amax amin max min max.dim min.dim argmax argmin median.dim nanmedian.dim mode"
# overload: limits(the result's shape, *positional arguments)
_LIMITS: dict[str, Callable[..., Limits]] = {
    **_each("conv{n}d conv{n}d.padding", lambda _: _convolution),
    **_each("conv_transpose{n}d conv_transpose{n}d.input", lambda _: partial(_convolution, transposed=True)),
    "convolution": lambda result, *given: _convolution(result, *given, transposed=given[6]),
    **_each("max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d", lambda axes: partial(_image, axes)),
    "avg_pool3d": _avg_pool3d,
    **_each("adaptive_max_pool{n}d", lambda _: partial(_adaptive_pool, None)),
    **_each("adaptive_avg_pool{n}d", lambda axes: partial(_mean_or_pool, axes if axes < 3 else None)),
    **_each("_adaptive_avg_pool{n}d", lambda axes: partial(_adaptive_pool, axes if axes < 3 else None)),
    **{name + overload: _resize for name in _RESIZES.split() for overload in ("", ".vec")},
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), lambda _, x, *__: _filled(x.shape[2:])),
    "im2col": _patches,
    "pad": _pad,
    "constant_pad_nd": lambda result, x, widths, _: _pad(result, x, widths, "constant"),
    **_each("reflection_pad{n}d", lambda _: partial(_pad, mode="reflect")),
    **_each("replication_pad{n}d", lambda _: partial(_pad, mode="replicate")),
    **dict.fromkeys(_CHOICES.split(), _choice),
    **dict.fromkeys(_BATCH_NORMS.split(), partial(_batch_norm, 4)),
    "_native_batch_norm_legit.no_stats": partial(_batch_norm, 2),
    "instance_norm": lambda _, x, *rest: _several(dims.product(x.shape[2:]), rest[4]),
    "group_norm": lambda result, x, groups, *_: _group_norm(result, x, groups),
    "native_group_norm": lambda result, x, *rest: _group_norm(result, x, rest[5]),
    "linalg_vector_norm": _norm,
    **dict.fromkeys(("topk", "kthvalue"), lambda _, x, k, axis, *__: _reach(x, axis, k)),
    **dict.fromkeys(("unfold", "unfold_copy"), lambda _, x, axis, size, __: _reach(x, axis, size)),
    **dict.fromkeys(("select.int", "select_copy.int", "narrow", "narrow_copy"), lambda _, *where: _position(*where)),
    "select_scatter": lambda _, x, __, axis, index: _position(x, axis, index),
    **dict.fromkeys(
        ("split.sizes", "split_with_sizes", "split_with_sizes_copy"), lambda _, x, sizes, __: ((n, 0) for n in sizes)
    ),
}
