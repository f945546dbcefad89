"""Overloads that copy, cast, rearrange or create tensors."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ops.movement import resized

# The result is the first argument, in the result's dtype.
_COPIES = """clone alias detach detach_copy alias_copy contiguous lift_fresh lift_fresh_copy _to_copy to.dtype
    to.dtype_layout to.device to.other type_as prims::convert_element_type prims::clone prims::view_of lift
    resolve_conj resolve_neg _local_scalar_dense item is_nonzero"""
# The result is the first argument, in the result's shape.
_RESHAPES = """view view_copy _unsafe_view reshape reshape_as view_as flatten.using_ints unflatten.int squeeze
    squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims unsqueeze unsqueeze_copy
    prims::reshape prims::squeeze prims::split_dim prims::collapse_view prims::collapse _reshape_copy"""


@converts(*_COPIES.split())
def _copy(b: Builder, x: Operand, *_: Any, **__: Any) -> Value:
    x = x if isinstance(x, Value) else b.cast(x, b.result.dtype)  # vmap casts numbers this way
    return x if b.result.rank else b.reshape(x, ())


converts(*_RESHAPES.split())(lambda b, x, *_: b.reshape(x, b.result.shape))
converts("expand", "expand_copy", "expand_as", "broadcast_to")(lambda b, x, _: b.expand(x, b.result.shape))
converts("copy")(lambda b, _, source, *__: b.expand(b.cast(source, b.result.dtype), b.result.shape))


@converts("prims::broadcast_in_dim")
def _broadcast_in_dim(b: Builder, x: Value, _: Any, axes: Sequence[int]) -> Value:
    sizes = dict(zip(axes, x.shape, strict=True))
    return b.expand(b.reshape(x, [sizes.get(axis, 1) for axis in range(b.result.rank)]), b.result.shape)


@converts("repeat")
def _repeat(b: Builder, x: Value, counts: Sequence[Dim]) -> Value:
    pairs = list(zip(counts, (*[1] * (len(counts) - x.type.rank), *x.shape), strict=True))
    spread = b.reshape(x, [size for count, n in pairs for size in ((n,) if count == 1 else (1, n))])
    spread = b.expand(spread, [size for count, n in pairs for size in ((n,) if count == 1 else (count, n))])
    return b.reshape(spread, b.result.shape)


converts("permute", "permute_copy", "prims::transpose")(
    lambda b, x, axes: b.permute(x, [axis_of(x, axis) for axis in axes])
)
converts("t", "t_copy", "numpy_T")(lambda b, x: b.permute(x, range(x.type.rank)[::-1]))


@converts("transpose.int", "transpose_copy.int")
def _transpose(b: Builder, x: Value, first: int, second: int) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return b.permute(x, [swap.get(axis, axis) for axis in range(x.type.rank)])


@converts("stack")
def _stack(b: Builder, tensors: Sequence[Value], axis: int) -> Value:
    axis %= b.result.rank
    return _cat(b, [b.reshape(x, resized(b.result.shape, axis, 1)) for x in tensors], axis)


@converts("split.Tensor", "split.sizes", "split_with_sizes", "split_with_sizes_copy", "split_copy.Tensor", "chunk")
def _split(b: Builder, x: Value, _: Any, axis: int) -> list[Value]:
    axis, parts = axis_of(x, axis), []
    start: Dim = 0
    for result in b.results:
        parts.append(b.add(ops.Slice(axis, start, result.shape[axis]), x))
        start = start + result.shape[axis]
    return parts


@converts("cat", "concat", "concatenate", "prims::cat")
def _cat(b: Builder, tensors: Sequence[Value], axis: int) -> Value:
    axis %= b.result.rank
    parts = [b.cast(x, b.result.dtype) for x in tensors if x.type.rank == b.result.rank and x.shape[axis] != 0]
    return b.add(ops.Concat(axis), *parts) if parts else b.full(b.result.shape, 0, b.result.dtype)


@converts("pad")
def _pad(b: Builder, x: Value, widths: Sequence[Dim], mode: str, value: float | None) -> Any:
    rank = x.type.rank
    pairs = [(0, 0)] * (rank - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2], strict=True))
    before, after = (tuple(dims.maximum(pair[side], 0) for pair in pairs) for side in (0, 1))
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    if mode == "wrap" and not all(dims.provably_le(0, width) for width in widths):
        return NotImplemented  # this one crops before it pads
    x = b.add(ops.Pad(before, after, mode, 0.0 if value is None else value), x)
    for axis, (pair, size) in enumerate(zip(pairs, b.result.shape, strict=True)):
        if not all(dims.provably_le(0, width) for width in pair):  # negative padding crops
            x = b.add(ops.Slice(axis, dims.maximum(-pair[0], 0), size), x)
    return x


converts("constant_pad_nd")(lambda b, x, widths, value: _pad(b, x, widths, "constant", value))
converts(*(f"reflection_pad{n}d" for n in (1, 2, 3)))(lambda b, x, widths: _pad(b, x, widths, "reflect", None))
converts(*(f"replication_pad{n}d" for n in (1, 2, 3)))(lambda b, x, widths: _pad(b, x, widths, "replicate", None))
