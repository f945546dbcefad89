"""What one thread's kernels are built on: the values' memory, and scratch arrays of its own."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from delegate_nnpi_like.layout import Memory
from delegate_sdk.ir import Array

Step = Callable[[], object]  # a call with its arrays already bound


class Workspace:
    """Steps must be built in the order in which the thread runs them."""

    def __init__(self, memory: Memory, shared: dict[Any, Any]) -> None:
        self.memory, self.shared = memory, shared
        self._scratch: dict[Hashable, Array] = {}
        self._contents: dict[Hashable, Hashable] = {}

    def scratch(self, role: Hashable, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        """Zeros at first; shared by this thread's steps that ask for the same role and size."""
        key = role, math.prod(shape), np.dtype(dtype)
        if key not in self._scratch:
            self._scratch[key] = np.zeros(math.prod(shape), dtype)
        return self._scratch[key].reshape(shape)

    def operand(self, contents: Hashable, shape: tuple[int, ...]) -> tuple[Array, bool]:
        """Scratch for a product's left operand, and whether the thread's last chunk left these contents in it."""
        filled = self._contents.get(math.prod(shape)) == contents
        self._contents[math.prod(shape)] = contents
        return self.scratch("operand", shape), filled


def as_rows(array: Array) -> Array | None:
    """A view [rows, last axis] with each row contiguous, if there is one."""
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    is_view = np.may_share_memory(rows, array)
    return rows if is_view and (rows.shape[1] == 1 or rows.strides[1] == rows.itemsize) else None
