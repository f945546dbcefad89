from array import array

from delegate_sdk.ir import Array

def finish(
    sums: Array, parameters: Array, low: float, high: float, zero_point: int, table: Array | None, out: Array, /
) -> None:
    """out = clamp(float32(sum of the blocks + correction) * multiplier + offset), or table[its rounding + zero_point].

    `sums` is float32 [blocks, rows, columns], `parameters` float64 [3, columns]; `out`'s rows may lie apart.
    """

def wait_for(counters: array[int], index: int, count: int, /) -> None:
    """Returns once the 64-bit counter has reached `count`."""

def announce(counters: array[int], index: int, count: int, /) -> None:
    """Sets the counter, after all of this thread's earlier writes."""
