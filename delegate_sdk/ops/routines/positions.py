"""Functions that find or follow positions in a tensor."""

from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.types import Array
from delegate_sdk.ops.windows import Ints

__all__ = ["as_strided", "as_strided_scatter", "check", "masked_scatter", "nonzero_static", "repeat_indices"]


def _addresses(shape: Ints, strides: Ints, offset: int) -> Array:
    grids = np.indices(shape, sparse=True)
    return np.asarray(sum((grid * stride for grid, stride in zip(grids, strides, strict=True)), offset))


def strided_positions(shape: Ints, strides: Ints, view_shape: Ints, view_strides: Ints, offset: int) -> Array:
    """For each element of a view into a tensor's memory, its flat position in that tensor."""
    own, wanted = _addresses(shape, strides, 0), _addresses(view_shape, view_strides, offset)
    owners = np.full(own.max(initial=0) + 3, -1)  # with an unowned place at each end
    owners[own.ravel() + 1] = np.arange(own.size)
    positions = np.asarray(owners.take(wanted + 1, mode="clip"))
    if (positions < 0).any():
        raise InputError("as_strided reaches memory outside its operand; apply it to the whole, contiguous tensor")
    return positions


def as_strided(x: Array, *layout: Any) -> Any:
    return x.ravel()[strided_positions(x.shape, *layout)]


def as_strided_scatter(x: Array, values: Array, *layout: Any) -> Any:
    result = x.flatten()
    result[strided_positions(x.shape, *layout)] = values
    return result


def masked_scatter(x: Array, mask: Array, source: Array) -> Any:
    x, mask = np.broadcast_arrays(x, mask)
    if (count := np.count_nonzero(mask)) > source.size:
        raise InputError(f"the mask selects {count} elements, and the source has only {source.size}")
    result = x.copy()
    result[mask] = source.ravel()[:count]
    return result


def nonzero_static(x: Array, size: int, fill: int) -> Any:
    found = np.argwhere(x)[:size]
    return np.concatenate([found, np.full((size - len(found), x.ndim), fill)])


def repeat_indices(counts: Array, total: int) -> Any:
    if (counts < 0).any():
        raise InputError("a number of repeats is negative")
    if counts.sum() != total or counts.max(initial=0) > total:  # the sum may have wrapped
        raise InputError(f"the repeats add up to {counts.sum()}, and output_size is {total}")
    return np.repeat(np.arange(counts.size), counts.ravel())


def check(x: Array, condition: Array, message: str) -> Any:
    """x, if the model's own assertion holds."""
    if not condition.all():
        raise InputError(f"the model's assertion fails: {message}")
    return x
