"""Cuts a kernel's result into tasks. See part_of in native/vec.h."""

from functools import lru_cache
from typing import NamedTuple

from delegate_xnnpack_like.builder import blocks, round_up


class Axis(NamedTuple):
    size: int
    unit: int  # cuts fall on its multiples
    repeated: float  # what a task does again for each step along the other axis, in steps along this one

    @property
    def units(self) -> int:
        return blocks(self.size, self.unit)

    def largest(self, parts: int) -> int:
        return min(blocks(self.units, parts) * self.unit, self.size)


@lru_cache(maxsize=64)
def cut(rows: Axis, columns: Axis, batches: int, most_rows: int, threads: int) -> tuple[int, int]:
    """Into how many parts to cut each batch, down and across, so that the last of `threads` finishes soonest.
    A part has about `most_rows` at most, which is what the cache holds."""
    least = max(round(rows.size / most_rows), 1)

    def time(parts: tuple[int, int]) -> float:
        height, width = rows.size / parts[0], columns.size / parts[1]
        turns = blocks(batches * parts[0] * parts[1], threads)
        largest = rows.largest(parts[0]) * columns.largest(parts[1])
        return (turns - 1) * height * width + largest + turns * (rows.repeated * width + columns.repeated * height)

    factors = [n for n in range(1, threads + 1) if threads % n == 0]
    choices = (
        (min(round_up(least, down), rows.units), min(across, columns.units))
        for down in factors
        for across in factors
        if down * across <= threads
    )
    return min(choices, key=time)
