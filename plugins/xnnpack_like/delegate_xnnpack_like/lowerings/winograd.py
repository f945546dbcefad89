"""When a 3x3 convolution is worth transforming, and its transformed weights. See native/kernels/winograd.h."""

from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Node, Value
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, blocks, round_up, table
from delegate_xnnpack_like.engine import Isa
from delegate_xnnpack_like.fusion import Chain
from delegate_xnnpack_like.lowerings import gemm
from delegate_xnnpack_like.lowerings.elementwise import emit_map
from delegate_xnnpack_like.tasks import Axis, cut
from delegate_xnnpack_like.views import View

# G for each tile size: the filter at the points 0, 1, -1, 2, -2 and infinity. In integers it is scaled by 2 and by 24,
# less a factor of 4 in three rows that the kernel restores.
_FLOAT_G = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
_INTEGER_G = {2: _FLOAT_G[2] * 2, 4: np.rint(_FLOAT_G[4] * [[24], [6], [6], [24], [24], [6]])}
_LARGEST_SUM = {2: 2**29, 4: 2**25}  # results come out times 4, or times 64, in int32

# Products in the time of one float vector's, for direct and for transformed integer convolutions.
_INTEGER_RATES = {"paired": (1.75, 1.5), "unsigned": (4.0, 2.0), "signed": (4.0, 0.7)}
_TRANSFORM_COST = 5.0  # vector steps for one point of one vector of channels, going in or coming out
_WEIGHT_BYTES_PER_STEP = 3  # what memory delivers meanwhile
_BLOCK_BYTES = 256 << 10  # of transformed inputs, which are read once for each panel, and their products


def _cost(isa: Isa, codes: bool, tile: int, out: View, channels: int) -> float:
    """Vector steps for one pair of input and output channels; `tile` 0 is the direct method."""
    images, columns, height, width = out.shape
    direct_rate, rate = _INTEGER_RATES[isa.codes] if codes else (1.0, 1.0)
    if tile == 0:
        return 9 * images * height * width / isa.lanes / direct_rate
    points = (tile + 2) ** 2
    steps = points * images * blocks(height, tile) * blocks(width, tile) / isa.lanes
    memory = points * (2 if codes else 4) / _WEIGHT_BYTES_PER_STEP
    return max(steps / rate, memory) + 0.3 * memory + steps * _TRANSFORM_COST * (1 / channels + 1 / columns)


def choose_tile(b: Builder, node: Node, out: View) -> int:
    """2 or 4, or 0 for the direct method."""
    op, weight = node.op, node.inputs[1]
    assert isinstance(op, ops.Conv)
    channels, codes = weight.type.static_shape[1], gemm.is_integer(node)
    plain = weight.shape[2:] == (3, 3) and (op.stride, op.dilation, op.groups) == ((1, 1), (1, 1), 1)
    fills_vectors = channels >= 2 * b.isa.lanes and channels % 4 == 0 if codes else channels >= b.isa.lanes
    if not b.winograd or not plain or not fills_vectors or out.size >= 2**31:
        return 0
    if bool(weight.quant) != codes:
        return 0
    costs = {tile: _cost(b.isa, codes, tile, out, channels) for tile in (0, 2, 4)}
    costs[0] *= 0.8  # the gain must be worth the memory
    return next(tile for tile in sorted(costs, key=costs.__getitem__) if tile == 0 or _is_safe(b, weight, tile))


def _is_safe(b: Builder, weight: Value, tile: int) -> bool:
    quant = weight.quant
    if quant is None:
        return b.packed(weight, "finite", lambda: bool(np.isfinite(weight.data.sum(dtype=np.float32))))

    def largest_sum() -> int:
        filters = _filters(weight)
        if filters.dtype != np.int8:
            return 2**31
        return 255 * int(np.abs(filters).view(np.uint8).reshape(len(filters), -1).sum(1, np.uint32).max())

    return b.packed(weight, "largest sum", largest_sum) < _LARGEST_SUM[tile]


def _filters(weight: Value) -> Array:
    """Codes have their zero point off, and are int8 if they fit."""
    quant = weight.quant
    if quant is None or (weight.dtype == np.int8 and not quant.zero_point.any()):
        return weight.data
    centered = quant.centered(weight.data, np.dtype(np.int16))
    return centered.astype(np.int8) if centered.min() >= -128 and centered.max() <= 127 else centered


def _pack(b: Builder, weight: Value, tile: int) -> tuple[View, View | None]:
    quant, (columns, channels) = weight.quant, weight.type.static_shape[:2]
    dtype = np.int16 if quant else np.float32
    count, points = blocks(columns, b.isa.panel), (tile + 2) ** 2
    results = {"out": b.machine.slabs.empty((count, points, channels, b.isa.panel), dtype)}
    if quant:
        results["own"] = np.empty((count, points, b.isa.panel), np.int32)
    packing.run_packer(
        b, "pack_qs8_winograd" if quant else "pack_f32_winograd", _filters(weight).reshape(1, columns, channels, 9),
        results, side=tile + 2, matrix=table((_INTEGER_G if quant else _FLOAT_G)[tile], dtype),
    )  # fmt: skip
    return table(results["out"]), table(results["own"]) if quant else None


def emit(b: Builder, chain: Chain, x: View, out: View, tile: int, arguments: dict[str, Any]) -> View:
    node, isa = chain.head, b.isa
    weight, bias = node.inputs[1:]
    codes, (images, columns, height, width), channels = gemm.is_integer(node), out.shape, x.shape[1]
    packed, initial = b.packed(weight, ("winograd", tile), lambda: _pack(b, weight, tile))
    if codes:
        arguments = arguments | gemm.requantization(b, node)
    else:
        original = b.packed(weight, "dense", lambda: table(weight.data))
        arguments = arguments | {"bias": gemm.float_bias(b, bias), "original": original}
    points, tiles = (tile + 2) ** 2, images * blocks(height, tile) * blocks(width, tile)
    row_bytes, rows = round_up(channels * (2 if codes else 4), 64), isa.code_tile_rows if codes else isa.tile_rows
    tile_bytes = points * (row_bytes + 4 * isa.panel + 4)
    # A task streams its columns' weights, and transforms its tiles.
    tall, wide = Axis(tiles, 1, 4), Axis(columns, isa.panel, 24)
    most = max(_BLOCK_BYTES // tile_bytes, 4 * rows)
    down, across = cut(tall, wide, 1, most, b.threads_for(out.size * channels / 4))
    b.call(
        "qs8_winograd" if codes else "f32_winograd", down * across,
        row_bytes + tall.largest(down) * tile_bytes + 192 * points, x=x, weight=packed, initial=initial, out=out,
        images=images, columns=columns, channels=channels, tile=tile, down=down, across=across, **arguments,
    )  # fmt: skip
    return out if chain.activation == "copy" else emit_map(b, chain.activation, [out])
