"""Memory for packed weights."""

import math
from typing import Any

import numpy as np

from delegate_sdk.ir import Array

_HUGE_PAGE = 2 << 20
_LEAST_SLAB = 32 << 20  # what is never written takes no memory
_SMALL_MODEL = 1 << 20


def aligned_empty(shape: tuple[int, ...], dtype: Any, alignment: int = 64) -> Array:
    """Vectors that straddle cache lines load at half the speed."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % alignment)


class Slabs:
    """Cuts arrays from allocations so large that numpy asks for huge pages, which fault less and stream faster."""

    def __init__(self) -> None:
        self.free, self.total = np.empty(0, np.uint8), 0

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = -(-math.prod(shape) * np.dtype(dtype).itemsize // 64) * 64
        self.total += size
        if self.total < _SMALL_MODEL or size > _LEAST_SLAB // 4:
            return aligned_empty(shape, dtype)
        free = self.free if size <= self.free.size else aligned_empty((_LEAST_SLAB,), np.uint8, _HUGE_PAGE)
        self.free = free[size:]
        return np.ndarray(shape, dtype, free)
