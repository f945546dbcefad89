"""The data section: each distinct run of bytes once, aligned."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from delegate_sdk.format import program_generated as fb
from delegate_sdk.format.container import aligned
from delegate_sdk.ir import Array, DType, Quantization
from delegate_sdk.ir.types import UINT8, require

Storage = Array | Callable[[], Array]
_PIECE = 1 << 22  # elements; a strided weight is never copied whole


def _pieces(storage: Storage, encoding: int) -> Iterator[Array]:
    array = storage() if callable(storage) else storage
    if encoding == fb.Encoding.Zeros or array.size == 0:
        return
    array = array.reshape(-1) if array.flags.c_contiguous else array
    rows = max(_PIECE * len(array) // array.size // 2 * 2, 2)  # even, so that nibbles pair up
    for start in range(0, len(array), rows):
        piece = np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(UINT8)
        if encoding == fb.Encoding.Nibbles:
            piece = np.pad(piece & 15, (0, len(piece) % 2))
            piece = piece[::2] | piece[1::2] << 4
        yield piece


def _encoding(array: Array, quant: Quantization | None) -> int:
    if array.size and not any(piece.any() for piece in _pieces(array, fb.Encoding.Raw)):
        return int(fb.Encoding.Zeros)
    if quant and array.size and array.itemsize == 1:
        low, high = (-8, 7) if array.dtype.kind == "i" else (0, 15)
        if low <= min(quant.qmin, array.min()) and max(quant.qmax, array.max()) <= high:
            return int(fb.Encoding.Nibbles)
    return int(fb.Encoding.Raw)


class ConstantWriter:
    def __init__(self) -> None:
        self.table: list[Any] = []
        self._storages: list[Storage] = []
        self._by_identity: dict[tuple[int, bool], tuple[int, Storage]] = {}  # keeps each id in use
        self._by_content: dict[tuple[int, int, int], list[int]] = {}
        self._end = 0

    def add(self, storage: Storage, quant: Quantization | None = None, raw: bool = False) -> int:
        key = id(storage), raw
        if key not in self._by_identity:
            self._by_identity[key] = self._add_content(storage, quant, raw), storage
        return self._by_identity[key][0]

    def _add_content(self, storage: Storage, quant: Quantization | None, raw: bool) -> int:
        array = storage() if callable(storage) else storage
        encoding, size, checksum = fb.Encoding.Raw if raw else _encoding(array, quant), 0, 0
        for piece in _pieces(array, encoding):
            size, checksum = size + len(piece), zlib.crc32(piece.data, checksum)
        twins = self._by_content.setdefault((encoding, size, checksum), [])
        for index in twins:
            if _same_bytes(_pieces(array, encoding), _pieces(self._storages[index], encoding)):
                return index
        twins.append(len(self.table))
        self.table.append(fb.ConstantT(self._end, size, encoding))
        self._storages.append(storage)
        self._end = aligned(self._end + size)
        return twins[-1]

    def data(self) -> Iterator[bytes | memoryview]:
        for entry, storage in zip(self.table, self._storages, strict=True):
            yield from (piece.data for piece in _pieces(storage, entry.encoding))
            yield bytes(aligned(entry.size) - entry.size)


def _same_bytes(first: Iterator[Array], second: Iterator[Array]) -> bool:
    """For streams of equal length, however they are cut."""
    held = np.empty(0, UINT8)
    for piece in first:
        while len(held) < len(piece):
            held = np.concatenate([held, next(second)])
        if not np.array_equal(piece, held[: len(piece)]):
            return False
        held = held[len(piece) :]
    return True


class ConstantReader:
    def __init__(self, table: Sequence[Any], data: memoryview) -> None:
        self._table, self._data = table, np.frombuffer(data, UINT8)
        self._known: dict[tuple[int, DType, tuple[int, ...]], Storage] = {}

    def stored(self, index: int) -> Array:
        entry = self._table[index]
        require(
            entry.offset % 64 == 0 and entry.offset + entry.size <= len(self._data), "a constant lies outside the file"
        )
        return self._data[entry.offset : entry.offset + entry.size]

    def storage(self, index: int, dtype: DType, shape: tuple[int, ...]) -> Storage:
        """The same object for the same constant, so that backends pack it once."""
        if (index, dtype, shape) not in self._known:
            self._known[index, dtype, shape] = self._decode(index, dtype, shape)
        return self._known[index, dtype, shape]

    def array(self, index: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        storage = self.storage(index, dtype, shape)
        return storage() if callable(storage) else storage

    def _decode(self, index: int, dtype: DType, shape: tuple[int, ...]) -> Storage:
        stored, encoding, count = self.stored(index), self._table[index].encoding, math.prod(shape)
        if encoding == fb.Encoding.Zeros:
            return np.broadcast_to(np.zeros((), dtype), shape)
        if encoding == fb.Encoding.Nibbles:
            require(
                dtype.kind in "iu" and dtype.itemsize == 1 and len(stored) == (count + 1) // 2, "bad 4-bit constant"
            )
            return functools.partial(_unpack_nibbles, stored, dtype, shape)
        require(encoding == fb.Encoding.Raw and len(stored) == count * dtype.itemsize, "a constant's size is wrong")
        return stored.view(dtype).reshape(shape)


def _unpack_nibbles(packed: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    pairs = packed.astype("<u2")
    pairs = (pairs << 4 & 0xF0) | (pairs << 8 & 0xF000)  # each half at the top of its own byte
    codes: Array = pairs.view(dtype)[: math.prod(shape)] >> 4
    codes.flags.writeable = False
    return codes.reshape(shape)
