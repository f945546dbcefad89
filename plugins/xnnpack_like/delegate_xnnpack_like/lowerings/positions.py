"""The routines that find or follow positions in a tensor, and the model's own assertions."""

import math
from collections.abc import Sequence

from delegate_sdk.ir import Dim
from delegate_xnnpack_like.builder import Builder
from delegate_xnnpack_like.lowerings.rules import INT64
from delegate_xnnpack_like.lowerings.terms import BOOL, Term, arange, composes, constant, where


@composes("check", widens=False)
def check(x: Term, condition: Term, message: str) -> Term:
    return x.checked(condition.astype(BOOL), f"the model's assertion fails: {message}")


@composes("nonzero_static", widens=False)
def nonzero_static(x: Term, size: Dim, fill: Dim) -> Term:
    return x.astype(BOOL).operator("Repeat", constant(x.b, fill, INT64), shape=(size, x.rank), dtype=INT64)


@composes("repeat_indices")
def repeat_indices(counts: Term, total: Dim) -> Term:
    counts = counts.astype(INT64)
    counts = counts.checked(counts >= 0, "a number of repeats is negative")
    added, wanted = counts.total(), counts.like(total)
    fits = added.apply("eq", wanted) & (counts.total("maximum") <= wanted)  # the sum may have wrapped
    counts = counts.checked(fits, "the repeats add up to {}, and output_size is {}", added, wanted)
    return counts.flat().operator("Repeat", wanted, shape=(total, 1))


@composes("masked_scatter", widens=False)
def masked_scatter(x: Term, mask: Term, source: Term) -> Term:
    shape = where(mask, x, x).shape
    chosen = mask.expand(*shape).flat().astype(INT64)
    count, size = chosen.total(), chosen.like(source.size)
    source = source.checked(count <= size, "the mask selects {} elements, and the source has only {}", count, size)
    return where(mask, source.flat().pad(0, 1, 0).take(0, chosen.scan("add", 0)).reshape(*shape), x)


def _addresses(b: Builder, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Term:
    addresses = constant(b, offset, INT64)
    for size, stride in zip(shape, strides, strict=True):
        addresses = addresses.reshape(*addresses.shape, 1) + arange(b, size) * stride
    return addresses.flat()


def _strided_positions(
    x: Term, strides: Sequence[Dim], view_shape: Sequence[Dim], view_strides: Sequence[Dim], offset: Dim
) -> Term:
    """For each element of a view into x's memory, its flat position in x."""
    positions = _addresses(x.b, view_shape, view_strides, offset)
    axes = list(zip(x.shape, strides, strict=True))
    if any(size != 1 and stride != math.prod(x.shape[axis + 1 :]) for axis, (size, stride) in enumerate(axes)):
        end = sum(size * stride for size, stride in axes) + 2  # with an unowned place at each end
        owners = positions.like(-1).expand(end + 1)
        owners = owners.scatter("copy", 0, _addresses(x.b, x.shape, strides, 1), arange(x.b, x.size))
        positions = owners.take(0, (positions + 1).clip(0, end))
    problem = "as_strided reaches memory outside its operand; apply it to the whole, contiguous tensor"
    return positions.checked((positions >= 0) & (positions < x.size), problem)


composes("as_strided", widens=False)(lambda x, *layout: x.flat().take(0, _strided_positions(x, *layout)))
composes("as_strided_scatter", widens=False)(
    lambda x, values, *layout: x.flat().scatter(
        "copy", 0, _strided_positions(x, *layout), values.astype(x.dtype).expand(*layout[1]).flat()
    )
)
