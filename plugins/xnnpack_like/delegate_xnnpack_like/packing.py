"""Weight layouts for the kernels; native/kernels/tiles.h describes a panel."""

from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.ir import Array, Quantization
from delegate_xnnpack_like.builder import Builder, blocks, round_up, table
from delegate_xnnpack_like.engine import Isa
from delegate_xnnpack_like.slabs import aligned_empty
from delegate_xnnpack_like.views import View


def panels(lanes: Array, width: int) -> Array:
    """[batches, columns, depth] -> [batches, panels, depth, width], with zeros past the last column."""
    batches, columns, depth = lanes.shape
    whole, rest = divmod(columns, width)
    packed = aligned_empty((batches, blocks(columns, width), depth, width), lanes.dtype)
    packed[:, :whole] = lanes[:, : whole * width].reshape(batches, whole, width, depth).swapaxes(2, 3)
    if rest:
        packed[:, whole] = 0
        packed[:, whole, :, :rest] = lanes[:, whole * width :].swapaxes(1, 2)
    return packed


def column_vector(values: Any, isa: Isa, batches: int = 1, dtype: Any = np.float32) -> View:
    """One value for each output column, each batch's padded to whole panels."""
    rows = np.reshape(values, (batches, -1))
    padded = aligned_empty((batches, round_up(rows.shape[1], isa.panel)), dtype)
    padded[:, rows.shape[1] :] = 0
    padded[:, : rows.shape[1]] = rows
    return table(padded)


def padded_depth(array: Array, multiple: int) -> Array:
    extra = -array.shape[-1] % multiple
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def signed_shift(dtype: Any) -> int:
    """What is added to codes of this dtype, and to their zero point, to make them int8."""
    return 0 if dtype == np.int8 else -128


class PackedCodes(NamedTuple):
    """The vectors are [batches, columns], padded to whole panels."""

    weight: View
    sums: Array  # of each column's signed codes
    own: Array  # each column's term in the inner-product identity, negated; zeros on ISAs that do not pair


def run_packer(b: Builder, kernel: str, weights: Array, results: dict[str, Array], **arguments: Any) -> None:
    """Runs a kernel of native/kernels/packing.h, on [batches, columns, channels, taps]."""
    batches, columns, channels, taps = weights.shape
    scratch = round_up(channels * taps * weights.itemsize, 64) * b.isa.lanes
    arguments |= {"x": table(weights), "columns": columns, "channels": channels, "taps": taps}
    b.run_now(kernel, batches * blocks(columns, b.isa.panel), scratch, results, **arguments)


def pack_floats(b: Builder, weights: Array) -> View:
    batches, columns, channels, taps = weights.shape
    out = b.machine.slabs.empty((batches, blocks(columns, b.isa.panel), channels * taps, b.isa.panel), np.float32)
    run_packer(b, "pack_floats", weights, {"out": out})
    return table(out)


def pack_codes(b: Builder, codes: Array) -> PackedCodes:
    batches, columns, channels, taps = codes.shape
    count = blocks(columns, b.isa.panel)
    out = b.machine.slabs.empty((batches, count, blocks(channels * taps, 4), b.isa.panel), np.int32)
    sums, own = (np.empty((batches, count * b.isa.panel), np.int32) for _ in range(2))
    run_packer(b, "pack_codes", codes, {"out": out, "sums": sums, "own": own}, flip=-signed_shift(codes.dtype))
    return PackedCodes(table(out), sums, own)


class Grouped(NamedTuple):
    """Unsigned codes, with parameters as [columns, groups]."""

    codes: Array
    scale: Array
    zero_point: Array | None  # None if all are the middle code
    bits: int
    group: int


def group_size(shape: tuple[Any, ...], quant: Quantization) -> Any:
    return shape[1] // (quant.scale.shape[1] if quant.scale.ndim else 1)


def grouped(codes: Array, quant: Quantization) -> Grouped:
    """A quantized matrix with the fewest bits that hold its codes and zero points, which must fit its dtype."""
    columns, depth = codes.shape
    group = group_size(codes.shape, quant)
    zero_point = quant.zero_point
    least, greatest = min(int(codes.min()), int(zero_point.min())), max(int(codes.max()), int(zero_point.max()))
    signed = codes.dtype == np.int8
    bits = 4 if (least >= -8 and greatest <= 7 if signed else greatest <= 15) else 8
    shift = signed << bits - 1
    scale = quant.spread(quant.scale, (columns, depth // group)) if quant.scale.ndim else quant.scale
    zeros = np.broadcast_to(quant.spread(zero_point, (columns, depth // group)) + shift, (columns, depth // group))
    middle = bool((zero_point + shift == 1 << bits - 1).all())
    unsigned = codes.view(np.uint8) + np.uint8(shift)
    return Grouped(
        unsigned, np.broadcast_to(scale, zeros.shape), None if middle else zeros.astype(np.uint8), bits, group
    )


class PackedGroups(NamedTuple):
    weight: View
    scale: View
    zero_point: View | None
    bits: int
    group: int
    real_sums: View | None  # of each column's dequantized weights


def pack_groups(codes: Array, quant: Quantization, isa: Isa, with_sums: bool) -> PackedGroups:
    """For the kernels of gemm_low_bit.h. Several groups in a row must each be a multiple of 8 long."""
    parts = grouped(codes, quant)
    real_sums = None
    if with_sums:
        sums = parts.codes.reshape(*parts.scale.shape, parts.group).sum(-1, np.int32)
        zeros = 1 << parts.bits - 1 if parts.zero_point is None else parts.zero_point.astype(np.int32)
        # Rounded group by group as the kernel's own sum is, so that a row of zeros cancels exactly.
        total = np.zeros(len(sums), np.float32)
        for term in ((sums - zeros * parts.group) * parts.scale.astype(np.float64)).T:
            total = (total + term).astype(np.float32)
        real_sums = column_vector(total, isa)
    words: Array = np.ascontiguousarray(padded_depth(parts.codes, 8)).view(np.uint32)
    if parts.bits == 4:
        words = words[:, ::2] | words[:, 1::2] << 4
    zero_point = None if parts.zero_point is None else table(panels(parts.zero_point[None], isa.panel))
    weight, scale = (table(panels(array[None], isa.panel)) for array in (words, parts.scale))
    return PackedGroups(weight, scale, zero_point, parts.bits, round_up(parts.group, 8), real_sums)
