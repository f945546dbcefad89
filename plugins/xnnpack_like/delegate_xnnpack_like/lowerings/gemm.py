"""What linear layers and convolutions share: checks on their weights, and the call to a matrix kernel."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, Node, Value
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, blocks, round_up
from delegate_xnnpack_like.engine import TYPES, Isa
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes
from delegate_xnnpack_like.lowerings.elementwise import emit_map
from delegate_xnnpack_like.lowerings.rules import not_real
from delegate_xnnpack_like.tasks import Axis, cut
from delegate_xnnpack_like.views import View

MAX_INTEGER_DEPTH = (2**31 - 1) // (255 * 255)
# A block of rows is read once for each panel, so it should stay in the second-level cache beside one.
_ROW_BLOCK_BYTES = 192 << 10
_LAYER_DEPTH = 512  # of the parts in which a deep float product is done
_PRODUCTS_PER_ELEMENT = 8  # for weighing tasks against elementwise work


def weight_problem(weight: Value, bias: Value) -> Decline | None:
    for value in (weight, bias):
        if not value.is_constant:
            return Decline(f"{value.name} is computed at run time; packing needs a constant")
    if weight.type.size == 0:
        return Decline(f"{weight.name} is empty")
    if weight.quant is None:
        return not_real(weight)
    limits, zero_point = np.iinfo(weight.dtype), weight.quant.zero_point
    if weight.dtype.itemsize != 1 or zero_point.min() < limits.min or zero_point.max() > limits.max:
        return Decline(f"{weight.name} is {weight.type}; its codes and zero points must fit 8 bits")
    return None


def is_integer(node: Node) -> bool:
    """Whether the node is one that the reference computes in exact integers."""
    assert isinstance(node.op, ops.Weighted)
    return node.op.is_integer(node)


def layer_problem(node: Node) -> Decline | None:
    x, weight, bias = node.inputs
    problem = weight_problem(weight, bias)
    if (
        problem is None
        and is_integer(node)
        and math.prod(weight.type.static_shape) > MAX_INTEGER_DEPTH * bias.data.size
    ):
        return Decline(f"sums of more than {MAX_INTEGER_DEPTH} products could overflow int32")
    return not_real(x, node.output) if problem is None else problem


def real_data(value: Value) -> Array:
    return value.quant.dequantize(value.data) if value.quant else value.data


def float_bias(b: Builder, bias: Value, batches: int = 1) -> View:
    return b.packed(bias, ("bias", batches), lambda: packing.column_vector(real_data(bias), b.isa, batches))


def float_operands(b: Builder, node: Node, form: Hashable, arrange: Callable[[Array], Array]) -> dict[str, Any]:
    """f32_gemm's constants. `arrange` makes the weight [batches, columns, channels, taps]."""
    weight, bias = node.inputs[1:3]
    packed = b.packed(weight, ("floats", form), lambda: packing.pack_floats(b, arrange(real_data(weight))))
    return {"weight": packed, "bias": float_bias(b, bias, packed.shape[0])}


def packed_codes(b: Builder, weight: Value, form: Hashable, arrange: Callable[[Array], Array]) -> packing.PackedCodes:
    return b.packed(weight, ("codes", form), lambda: packing.pack_codes(b, arrange(weight.data)))


def requantization(b: Builder, node: Node, batches: int = 1, order: Array | slice = slice(None)) -> dict[str, Any]:
    """The arguments that turn integer sums into the node's result, for its channels in `order`."""
    x = node.inputs[0]
    assert isinstance(node.op, ops.Weighted) and x.quant and is_bytes(x)
    scale, bias = (
        packing.column_vector(p[order], b.isa, batches) for p in node.op.multipliers(node, node.inputs[2].data)
    )
    return {"scale": scale, "bias": bias, "x_type": TYPES[x.dtype], "x_zero": int(x.quant.zero_point)}


def staged_zero(b: Builder, x: Value) -> int:
    """The zero point of codes once they are of the type that the ISA's dot product takes."""
    assert x.quant is not None
    return int(x.quant.zero_point) + packing.signed_shift(x.dtype) + 128 * (b.isa.codes == "unsigned")


def integer_operands(b: Builder, node: Node, form: Hashable, arrange: Callable[[Array], Array]) -> dict[str, Any]:
    """qs8_gemm's constants, for activations with a fixed scale."""
    x, weight = node.inputs[:2]
    assert weight.quant is not None
    packed = packed_codes(b, weight, form, arrange)
    batches = len(packed.sums)
    arguments = requantization(b, node, batches)
    # Only the paired kernel takes the zero point off as it stages codes.
    initial = packed.own if b.isa.codes == "paired" else -staged_zero(b, x) * packed.sums
    zeros = weight.quant.zero_point.reshape(-1) + packing.signed_shift(weight.dtype)
    if zeros.any():
        arguments["column_factor"] = packing.column_vector(
            -np.resize(zeros, node.inputs[2].type.static_shape), b.isa, batches, np.int32
        )
    if b.isa.codes == "paired":
        arguments["sums"] = packing.column_vector(packed.sums, b.isa, batches, np.int32)
    return {**arguments, "weight": packed.weight, "initial": packing.column_vector(initial, b.isa, batches, np.int32)}


def staged_bytes(isa: Isa, depth: int) -> int:
    """For a row of codes. This and the next are as in native/kernels/staging.h."""
    return round_up(2 * depth + 64 if isa.codes == "paired" else depth, 4 * isa.lanes)


def _gathered_bytes(window_bytes: int) -> int:
    return round_up(window_bytes + 31, 64)


def call_gemm(b: Builder, kernel: str, rows: int, columns: int, depth: int, batches: int = 1, **arguments: Any) -> None:
    isa, gathers = b.isa, arguments.get("gathers", 0)
    if kernel == "qs8_gemm":
        row_bytes, tile = staged_bytes(isa, depth), isa.code_tile_rows
        row_scratch, scratch = row_bytes + _gathered_bytes(depth) * gathers + 12, 256
    else:
        row_bytes, tile = depth * (1 if kernel == "qs4_gemm" else 4), isa.tile_rows
        row_scratch = 4 * depth // arguments["group"] if kernel == "qs4_gemm" else _gathered_bytes(row_bytes) * gathers
        scratch = 4 * isa.panel * round_up(depth, 8) if kernel == "weight_only_gemm" else 0
    if kernel == "f32_gemm":
        arguments["layers"] = blocks(depth, _LAYER_DEPTH) if rows > 2 * tile else 1
        row_bytes //= 1 if gathers else arguments["layers"]
    # Each block of rows streams all the weights, and decodes them if they are stored in few bits.
    most = 256 if kernel == "weight_only_gemm" else max(min(_ROW_BLOCK_BYTES // row_bytes, 96), 48)
    # A task streams its columns' weights, and stages its rows.
    tall, wide = Axis(rows, tile, 6), Axis(columns, isa.panel, 16 * (1 + gathers))
    threads = b.threads_for(batches * max(rows, 4) * columns * depth / _PRODUCTS_PER_ELEMENT)
    down, across = cut(tall, wide, batches, most, threads)
    weight = arguments["weight"]
    arguments.setdefault("weight_batch_bytes", weight.strides[0] * weight.dtype.itemsize)
    arguments.setdefault("low", -np.inf)
    arguments.setdefault("high", np.inf)
    b.call(
        kernel, batches * down * across, scratch + tall.largest(down) * row_scratch, rows=rows, columns=columns,
        depth=depth, down=down, across=across, row_unit=tile, column_batch=round_up(columns, isa.panel), **arguments,
    )  # fmt: skip


def float_epilogue(arguments: dict[str, Any], node: Node) -> dict[str, Any]:
    """For a float kernel whose result is quantized by a later call."""
    return {"out_type": TYPES[FLOAT32], "low": -np.inf, "high": np.inf} if node.output.quant else arguments


def quantized_later(b: Builder, out: View, chain: Chain) -> View:
    result = chain.head.output
    return (
        emit_map(b, "copy", [out], result.dtype, result.quant, low=chain.low, high=chain.high) if result.quant else out
    )
