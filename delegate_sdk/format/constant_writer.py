"""Writes the data section: each distinct run of bytes once, aligned."""

from collections.abc import Iterator

import numpy as np
import xxhash

from delegate_sdk.format.constants import Storage
from delegate_sdk.format.container import aligned
from delegate_sdk.format.layout import Encoding
from delegate_sdk.ir import Array, Quantization
from delegate_sdk.ir.types import UINT8

_PIECE = 1 << 22  # elements; a strided weight is never copied whole


def _pieces(storage: Storage, encoding: int) -> Iterator[Array]:
    array = storage() if callable(storage) else storage
    if encoding == Encoding.Zeros or array.size == 0:
        return
    array = array.reshape(-1) if array.flags.c_contiguous else array.squeeze()
    rows = max(_PIECE * len(array) // array.size // 2 * 2, 2)  # even, so that nibbles pair up
    stored = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    for start in range(0, len(array), rows):
        piece = np.ascontiguousarray(array[start : start + rows], stored).reshape(-1).view(UINT8)
        if encoding == Encoding.Nibbles:
            piece = np.pad(piece & 15, (0, len(piece) % 2))
            piece = piece[::2] | piece[1::2] << 4
        yield piece


def _encoding(array: Array, quant: Quantization | None) -> int:
    if array.size and not any(piece.any() for piece in _pieces(array, Encoding.Raw)):
        return int(Encoding.Zeros)
    if quant and array.size and array.itemsize == 1:
        low, high = (-8, 7) if array.dtype.kind == "i" else (0, 15)
        if low <= min(quant.qmin, array.min()) and max(quant.qmax, array.max()) <= high:
            return int(Encoding.Nibbles)
    return int(Encoding.Raw)


class ConstantWriter:
    def __init__(self) -> None:
        self.table: list[dict[str, int]] = []
        self._storages: list[Storage] = []
        self._by_identity: dict[tuple[int, bool], tuple[int, Storage]] = {}  # keeps each id in use
        self._by_content: dict[tuple[int, int], list[int]] = {}
        self._end = 0

    def add(self, storage: Storage, quant: Quantization | None = None, raw: bool = False) -> int:
        key = id(storage), raw
        if key not in self._by_identity:
            self._by_identity[key] = self._add_content(storage, quant, raw), storage
        return self._by_identity[key][0]

    def _add_content(self, storage: Storage, quant: Quantization | None, raw: bool) -> int:
        array = storage() if callable(storage) else storage
        encoding, size, checksum = Encoding.Raw if raw else _encoding(array, quant), 0, xxhash.xxh3_64()
        for piece in _pieces(array, encoding):
            size += len(piece)
            checksum.update(piece.data)
        twins = self._by_content.setdefault((size, checksum.intdigest()), [])
        for index in twins:
            its = self.table[index]["encoding"]  # a blob is only its bytes, so it can share those of 4-bit codes
            fits = its == encoding or (raw and its == Encoding.Nibbles)
            if fits and _same_bytes(_pieces(array, encoding), _pieces(self._storages[index], its)):
                return index
        twins.append(len(self.table))
        self.table.append({"offset": self._end, "size": size, "encoding": encoding})
        self._storages.append(storage)
        self._end = aligned(self._end + size)
        return twins[-1]

    def data(self) -> Iterator[bytes | memoryview]:
        for entry, storage in zip(self.table, self._storages, strict=True):
            yield from (piece.data for piece in _pieces(storage, entry["encoding"]))
            yield bytes(aligned(entry["size"]) - entry["size"])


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
