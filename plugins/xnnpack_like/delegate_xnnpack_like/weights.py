"""A constant weight: what the kernels need of one, and how a payload describes it."""

import weakref
from typing import Any

import numpy as np

from delegate_sdk.ir import Array, Decline, Quantization, Value
from delegate_xnnpack_like.builder import Builder, Table
from delegate_xnnpack_like.fusion import FLOAT32, is_half

_LARGEST_SUM = {2: 2**29, 4: 2**25}  # Winograd's results come out times 4, or times 64, in int32
_nibbles: dict[int, Array | None] = {}  # by the id of a weight's storage, so that methods and buckets share them


def weight_problem(weight: Value, bias: Value) -> Decline | None:
    for value in (weight, bias):
        if not value.is_constant:
            return Decline(f"{value.name} is computed at run time; packing needs a constant")
    if weight.type.size == 0:
        return Decline(f"{weight.name} is empty")
    if weight.quant is None:
        floats = weight.dtype == FLOAT32 or is_half(weight.dtype)
        return None if floats else Decline(f"{weight.name} is {weight.type}; the kernel takes floats, or 8 bits")
    limits, zero_point = np.iinfo(weight.dtype), weight.quant.zero_point
    if weight.dtype.itemsize != 1 or zero_point.min() < limits.min or zero_point.max() > limits.max:
        return Decline(f"{weight.name} is {weight.type}; its codes and zero points must fit 8 bits")
    return None


def fit_nibbles(weight: Value, *numbers: Any) -> bool:
    low, high = (-8, 7) if weight.dtype.kind == "i" else (0, 15)
    return all(low <= np.min(some) and np.max(some) <= high for some in numbers)


def bits_needed(weight: Value) -> int:
    assert weight.quant is not None
    small = _as_nibbles(weight, weight.quant) is not None or fit_nibbles(weight, weight.data)
    return 4 if small and fit_nibbles(weight, weight.quant.zero_point) else 8


def _as_nibbles(weight: Value, quant: Quantization) -> Array | None:
    """Two codes a byte, where the file would store the graph's constant so too."""
    if not fit_nibbles(weight, quant.qmin, quant.qmax):
        return None
    if (key := id(weight.storage)) not in _nibbles:
        codes, packed = weight.data, None
        if fit_nibbles(weight, codes):
            low = np.pad(codes.reshape(-1).view(np.uint8) & 15, (0, codes.size % 2))
            packed = low[::2] | low[1::2] << 4
        _nibbles[key] = packed
        weakref.finalize(weight.storage, _nibbles.pop, key, None)
    return _nibbles[key]


def half_scales(quant: Quantization) -> Array | None:
    """The scales as float16, if that loses nothing. The file then stores the graph's so too."""
    with np.errstate(all="ignore"):
        halves = quant.scale.astype(np.float16)
    return halves if np.array_equal(halves, quant.scale) else None


def describe(b: Builder, weight: Value, run: int = 2) -> Table:
    """That of a 1-d convolution gains a height of 1. Each `run` of codes starts on a whole byte."""

    def padded(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*sizes[:2], 1, sizes[2]) if len(sizes) == 3 else sizes

    table, quant = {"type": weight.dtype.name, "shape": padded(weight.shape)}, weight.quant
    if quant is None:
        return {**table, "blob": b.blob(weight.data)}
    nibbles, first = None if run % 2 else _as_nibbles(weight, quant), int(quant.zero_point.flat[0])
    halves = half_scales(quant)
    return {
        **table,
        "blob": b.blob(weight.data if nibbles is None else nibbles),
        "nibbles": nibbles is not None,
        "blocks": padded(quant.scale.shape or (1,) * weight.type.rank),
        "scales": b.blob(quant.scale if halves is None else halves),
        "half_scales": halves is not None,
        **({"zero_point": first} if (quant.zero_point == first).all() else {"zero_points": b.blob(quant.zero_point)}),
    }


def matrix(b: Builder, weight: Value, bias: Value | None = None, run: int = 2) -> Table:
    """A Matrix of special_layers.fbs."""
    table = {"weight": describe(b, weight, run), "bits": bits_needed(weight) if weight.quant else None}
    if bias is not None:
        table["bias"] = b.blob(
            bias.quant.dequantize(bias.data) if bias.quant else bias.data.astype(FLOAT32, copy=False)
        )
    return table


def safe_tiles(weight: Value) -> list[int]:
    """The tiles of Winograd's method that give the direct method's results with this weight. Codes are 3x3."""
    if is_half(weight.dtype):  # its transform would need float32
        return []
    if weight.quant is None:
        return [2, 4] if np.isfinite(weight.data.sum(dtype=np.float32)) else []
    centered = weight.quant.centered(weight.data, np.dtype(np.int16))
    if centered.min() < -128 or centered.max() > 127:
        return []
    largest = 255 * int(np.abs(centered).reshape(len(centered), -1).sum(1, np.int64).max())
    return [tile for tile, limit in _LARGEST_SUM.items() if largest < limit]
