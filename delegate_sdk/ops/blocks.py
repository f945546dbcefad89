"""Splits work whose temporary arrays would dwarf its operands."""

import itertools
from collections.abc import Iterator


def blocks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that tile `shape` with at most `limit` elements each, keeping the last axes whole where they fit."""
    cuts: list[list[slice]] = []
    for size in reversed(shape):
        step = min(size, limit)
        cuts.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        limit //= step
    return itertools.product(*cuts)
