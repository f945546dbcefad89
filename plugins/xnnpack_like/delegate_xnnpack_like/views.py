"""Where a value's elements are. Permuting, slicing, broadcasting and most reshaping only change a view,
which is how images stay channels-last between convolutions with no layout nodes in the graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from delegate_sdk.ir import Array, DType

Ints = tuple[int, ...]


class Buffer:
    """Part of the arena, unless it is a constant's `array` or the delegate's input or output number `edge`."""

    def __init__(self, nbytes: int, array: Array | None = None, edge: int | None = None) -> None:
        self.nbytes, self.array, self.edge = nbytes, array, edge
        self.first_call = self.last_call = self.start = 0


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Ints:
    """Strides with no gaps, for axes from outermost to innermost in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


class View(NamedTuple):
    buffer: Buffer
    dtype: DType
    shape: Ints
    strides: Ints  # in elements, as is the offset
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes)
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def unpermute(self, axes: Sequence[int]) -> "View":
        return self.permute(sorted(range(len(axes)), key=axes.__getitem__))

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        assert size == 0 or 0 <= start <= start + (size - 1) * step < self.shape[axis]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step if size > 1 else strides[axis]
        offset = self.offset + start * self.strides[axis] * (size > 0)
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Sequence[int]) -> "View":
        lead = len(shape) - len(self.shape)
        kept = (stride if n != 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True))
        return View(self.buffer, self.dtype, tuple(shape), (0,) * lead + tuple(kept), self.offset)

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if the elements would have to move."""
        if self.shape == tuple(shape):
            return self
        if self.size == 0 or self.strides == dense_strides(self.shape):
            return View(self.buffer, self.dtype, tuple(shape), dense_strides(shape), self.offset)
        sizes, (steps,) = coalesce(self.shape, self.strides)
        strides, used = [], 1
        for size in reversed(shape):
            if used == sizes[-1] and len(sizes) > 1:
                sizes, steps, used = sizes[:-1], steps[:-1], 1
            strides.append(steps[-1] * used)
            used *= size
            if sizes[-1] % used:
                return None
        return View(self.buffer, self.dtype, tuple(shape), tuple(reversed(strides)), self.offset)


def coalesce(shape: Sequence[int], *all_strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The same walk over several operands, in as few axes as possible, and at least one."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in all_strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(m[-1] == s[axis] * size for m, s in zip(merged, all_strides, strict=True)):
            size *= sizes.pop()
            merged = [m[:-1] for m in merged]
        sizes.append(size)
        for m, s in zip(merged, all_strides, strict=True):
            m.append(s[axis])
    return (sizes, merged) if sizes else ([1], [[1] for _ in all_strides])
