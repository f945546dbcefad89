"""Reads the data section. Raw constants are views of the mapped file."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk.format.container import ALIGNMENT
from delegate_sdk.format.layout import Encoding
from delegate_sdk.format.limits import LoadLimits, check_limit
from delegate_sdk.ir import Array, DType
from delegate_sdk.ir.types import UINT8, require

Storage = Array | Callable[[], Array]


class ConstantReader:
    def __init__(self, table: Sequence[Any], data: memoryview, limits: LoadLimits) -> None:
        self._table, self._data, self._limits = table, np.frombuffer(data, UINT8), limits
        self._known: dict[tuple[int, DType, tuple[int, ...]], Storage] = {}
        self._used: set[int] = set()
        self._claimed = end = 0
        for entry in table:
            require(entry.offset % ALIGNMENT == 0 and entry.offset >= end, "constants overlap or are not aligned")
            end = entry.offset + entry.size
            require(end <= len(data), "a constant lies outside the file")

    def _claim(self, size: int) -> None:
        """Counts memory that the file asks for without holding its bytes."""
        self._claimed += size
        check_limit(
            self._limits, "arena_bytes", self._claimed, "the bytes of all-zero state and weights, and of repeated ones"
        )

    def blob(self, index: int) -> Array:
        entry = self._table[index]
        require(entry.encoding in (Encoding.Raw, Encoding.Nibbles), "a blob's bytes are not stored")
        return self._data[entry.offset : entry.offset + entry.size]

    def storage(self, index: int, dtype: DType, shape: tuple[int, ...]) -> Storage:
        """The same object for the same constant, so that backends pack it once."""
        if (index, dtype, shape) not in self._known:
            if index in self._used or self._table[index].encoding == Encoding.Zeros:
                self._claim(math.prod(shape) * dtype.itemsize)
            self._used.add(index)
            self._known[index, dtype, shape] = self._decode(self._table[index], dtype, shape)
        return self._known[index, dtype, shape]

    def array(self, index: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        storage = self.storage(index, dtype, shape)
        return storage() if callable(storage) else storage

    def _decode(self, entry: Any, dtype: DType, shape: tuple[int, ...]) -> Storage:
        stored, count = self._data[entry.offset : entry.offset + entry.size], math.prod(shape)
        sizes = {Encoding.Raw: count * dtype.itemsize, Encoding.Nibbles: (count + 1) // 2, Encoding.Zeros: 0}
        require(sizes.get(entry.encoding) == entry.size, "a constant's size or encoding does not fit its type")
        if entry.encoding == Encoding.Zeros:
            return np.broadcast_to(np.zeros((), dtype), shape)
        if entry.encoding == Encoding.Nibbles:
            require(dtype.kind in "iu" and dtype.itemsize == 1, "a 4-bit constant is not of an 8-bit integer type")
            return Nibbles(stored, dtype, shape)
        return stored.view(dtype).reshape(shape)


class Nibbles:
    """A constant with two codes in each byte. Calling it unpacks all of them; indexing, only the rows asked for."""

    def __init__(self, packed: Array, dtype: DType, shape: tuple[int, ...]) -> None:
        self._packed, self._dtype, self.shape = packed, dtype, shape

    def __call__(self) -> Array:
        return _unpack_nibbles(self._packed, self._dtype, self.shape)

    def __getitem__(self, index: tuple[Any, ...]) -> Array:
        if len(index) > 1:
            return np.asarray(self()[index])
        width, rows = math.prod(self.shape[1:]), np.asarray(index[0], np.intp)
        shape = (*rows.shape, *self.shape[1:])
        if width % 2 == 0:
            return _unpack_nibbles(self._packed.reshape(self.shape[0], width // 2)[rows].ravel(), self._dtype, shape)
        places = (rows.reshape(-1, 1) % max(self.shape[0], 1) * width + np.arange(width)).ravel()  # rows share bytes
        pairs = _unpack_nibbles(self._packed[places // 2], self._dtype, (len(places), 2))
        return np.asarray(pairs[np.arange(len(places)), places % 2]).reshape(shape)


def _unpack_nibbles(packed: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    pairs = packed.astype("<u2")
    pairs = (pairs << 4 & 0xF0) | (pairs << 8 & 0xF000)  # each half at the top of its own byte
    codes: Array = pairs.view(dtype)[: math.prod(shape)] >> 4
    codes.flags.writeable = False
    return codes.reshape(shape)
