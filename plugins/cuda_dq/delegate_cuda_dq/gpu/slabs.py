"""Packs tensors into slabs, each of which is one copy and one launch. dequantize.cu reads them."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from delegate_cuda_dq.formats import ELEMENTS
from delegate_cuda_dq.gpu.array import DeviceArray
from delegate_sdk.ir import Array

THREADS = 256
_GROUP = 8
_BLOCK_ELEMENTS = THREADS * 4 * _GROUP
_MAX_GROUPS = 1 << 30  # the kernel counts groups in 32 bits, and adds three such numbers
_PIECE = struct.Struct("<4I7Q2IQI4x")


class Channels(NamedTuple):
    pairs: Array  # float32 [channels, 2]: scale, zero point
    run: int  # how many neighbouring elements share a channel


class Job(NamedTuple):
    codes: int
    source: Array  # C-contiguous
    target: DeviceArray
    channels: Channels | None = None  # None for packed rows


class Piece(NamedTuple):
    job: Job
    data: Array  # bytes
    first: int  # in elements; a multiple of 8, which keeps the kernel's stores aligned
    elements: int


class Slab:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.nbytes = self.blocks = 0
        self._first_blocks: list[int] = []
        # Results of one source, such as its float32 and its bfloat16, share its bytes.
        self._parts: dict[tuple[int, int], Array] = {}

    def growth(self, piece: Piece) -> int:
        return _PIECE.size + sum(_padded(part.size) for part in _parts(piece) if _key(part) not in self._parts)

    def add(self, piece: Piece) -> None:
        self.nbytes += self.growth(piece)
        self._parts.update((_key(part), part) for part in _parts(piece))
        self.pieces.append(piece)
        self._first_blocks.append(self.blocks)
        self.blocks += -(-piece.elements // _BLOCK_ELEMENTS)

    def write(self, memory: Array) -> None:
        offsets, end = {}, _PIECE.size * len(self.pieces)
        for key, part in self._parts.items():
            offsets[key] = end
            memory[end : end + part.size] = part
            end += _padded(part.size)
        for index, (piece, first_block) in enumerate(zip(self.pieces, self._first_blocks, strict=True)):
            fields = _fields(piece, *(offsets[_key(part)] for part in _parts(piece)))
            _PIECE.pack_into(memory.data, index * _PIECE.size, first_block, *fields)


def _fields(piece: Piece, source: int, parameters: int = 0) -> tuple[int, ...]:
    """The kernel's Piece, after `first_block`. Whatever takes a division is worked out here, once."""
    target, channels = piece.job.target, piece.job.channels
    if channels is None:
        run, count, runs, phase = target.shape[-1], 0, 0, 0
    else:
        count = len(channels.pairs)
        run = channels.run if count > 1 else _GROUP  # any run will do for one scale
        runs, phase = divmod(piece.first, run)
    fast = run % _GROUP == 0 and max(run // _GROUP, piece.elements // _GROUP, count) < _MAX_GROUPS
    kinds = piece.job.codes, ELEMENTS[target.dtype], piece.elements // _GROUP if fast else 0
    places = source, target._address + piece.first * target.dtype.itemsize, piece.elements
    scales = phase, parameters, count, runs % (count or 1), _inverse(count)
    return *kinds, *places, run, _inverse(run // _GROUP), *scales, run // _GROUP if fast else 0


def _inverse(divisor: int) -> int:
    return ((1 << 64) - 1) // max(divisor, 1)


def slabs(jobs: Sequence[Job], limit_bytes: int) -> Iterator[Slab]:
    """As few slabs as the limit allows, give or take a table. Only very long rows exceed it."""
    slab = Slab()
    for piece in (piece for job in jobs for piece in _pieces(job, limit_bytes)):
        if slab.pieces and slab.nbytes + slab.growth(piece) > limit_bytes:
            yield slab
            slab = Slab()
        slab.add(piece)
    if slab.pieces:
        yield slab


def _pieces(job: Job, limit_bytes: int) -> Iterator[Piece]:
    if 0 in job.target.shape:
        return
    # The unit of cutting is a packed row, or one integer.
    unit_bytes, unit_elements = (
        (job.source.itemsize, 1) if job.channels else (job.source.shape[-1], job.target.shape[-1])
    )
    units, step = _bytes(job.source).reshape(-1, unit_bytes), max(limit_bytes // unit_bytes // _GROUP, 1) * _GROUP
    for start in range(0, len(units), step):
        part = units[start : start + step]
        yield Piece(job, part.reshape(-1), start * unit_elements, len(part) * unit_elements)


def _parts(piece: Piece) -> list[Array]:
    return [piece.data, _bytes(piece.job.channels.pairs)] if piece.job.channels else [piece.data]


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _key(part: Array) -> tuple[int, int]:
    return part.ctypes.data, part.size


def _padded(size: int) -> int:
    return -(-size // 16) * 16
