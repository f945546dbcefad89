"""Places a plan's intermediate buffers in one block of memory."""

import bisect
from collections.abc import Iterable

from delegate_xnnpack_like.views import Buffer


def aligned(size: int) -> int:
    return -(-size // 64) * 64


def place(buffers: Iterable[Buffer]) -> int:
    """Sets each buffer's start, lowest gap first, so that recently used memory is used again. Returns the size."""
    live: list[tuple[int, int, int]] = []  # start, end, last call; by start
    total = 0
    for buffer in sorted(buffers, key=lambda b: (b.first_call, -b.nbytes)):
        live = [entry for entry in live if entry[2] >= buffer.first_call]
        size, buffer.start = aligned(max(buffer.nbytes, 1)), 0
        for start, end, _ in live:
            if start - buffer.start >= size:
                break
            buffer.start = end
        bisect.insort(live, (buffer.start, buffer.start + size, buffer.last_call))
        total = max(total, buffer.start + size)
    return total
