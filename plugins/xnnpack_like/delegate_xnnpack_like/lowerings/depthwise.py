"""Depthwise and narrowly grouped convolutions, alone or with the 1x1 one before them. See native/kernels/ring.h."""

import math
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Node
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, Call, blocks, round_up, table
from delegate_xnnpack_like.fusion import Chain, is_depthwise
from delegate_xnnpack_like.lowerings import gemm
from delegate_xnnpack_like.tasks import Axis, cut
from delegate_xnnpack_like.views import View

_EXACT_TAPS = 2**24 // (255 * 255)  # float32 sums of this many products of codes are exact
_REFILL_PIXELS = 48  # the ring takes at least this many at a time, so that a first layer's tiles are full
_BAND_BYTES = 256 << 10  # a band's input is read for each slice, so it should stay in the second-level cache
_FIRST_LAYER = ("weight", "bias", "scale", "initial", "sums", "depth", "low", "high", "activation")


def takes(b: Builder, chain: Chain) -> bool:
    node = chain.head
    (outputs, group, *window), codes = node.inputs[1].type.static_shape, gemm.is_integer(node)
    widest = min(b.isa.lanes, 8) if codes else b.isa.lanes  # past that, integer matrix products are faster
    narrow = group in (2, 4, 8, 16) and group <= widest and group < outputs == node.inputs[0].shape[1]
    exact = group * math.prod(window) <= _EXACT_TAPS or not codes
    return (is_depthwise(node) or narrow) and exact and chain.residual is None


def _feeding_call(b: Builder, x: View) -> Call | None:
    """The last call, if it is a plain 1x1 convolution that makes `x` for this node alone."""
    call = b.calls[-1] if b.calls else None
    if call is None or call.kernel not in ("f32_gemm", "qs8_gemm") or call.node is None or b.node is None:
        return None
    given = call.arguments
    plain = not any(map(given.get, ("gathers", "residual", "column_factor")))
    pointwise = given.get("channels") == given["depth"] == given["x_stride"] and given["out"].buffer is x.buffer
    same_kind = (call.kernel == "qs8_gemm") == (x.dtype.itemsize == 1)
    private = call.node.output in b.node.inputs and call.node.output in b.read_once
    return call if plain and pointwise and same_kind and private else None


def _float_operands(b: Builder, node: Node) -> dict[str, Any]:
    weight, bias = node.inputs[1:]
    quant = weight.quant if gemm.is_integer(node) else None

    def pack() -> View:
        values = quant.centered(weight.data) if quant else gemm.real_data(weight)
        lanes, passes = np.arange(len(values))[:, None], np.arange(values.shape[1])
        values = values[lanes ^ passes ^ passes >> 1, lanes % len(passes)]
        return table(packing.panels(values.reshape(1, len(values), -1), b.isa.lanes))

    finish = gemm.requantization(b, node) if quant else {"bias": gemm.float_bias(b, bias)}
    return {"weight": b.packed(weight, ("depthwise", quant is None), pack), "group": weight.shape[1], **finish}


def _takes_dot_products(b: Builder, node: Node) -> bool:
    weight, op = node.inputs[1], node.op
    assert isinstance(op, ops.Conv)
    plain = weight.shape[1:] == (1, 3, 3) and op.dilation == (1, 1) and op.stride in ((1, 1), (2, 2))
    codes = b.isa.codes != "paired" and plain and gemm.is_integer(node) and node.output.quant is not None
    return codes and weight.dtype == np.int8 and weight.quant is not None and not weight.quant.zero_point.any()


def _dot_operands(b: Builder, node: Node) -> dict[str, Any]:
    """See native/kernels/depthwise_dot.h."""
    x, weight = node.inputs[:2]
    channels, panel = weight.type.static_shape[0], b.isa.panel
    order = np.arange(round_up(channels, panel)).reshape(-1, panel // 16, 4, 4).swapaxes(1, 2).reshape(-1) % channels

    def pack() -> tuple[View, Array]:
        filters = weight.data[order, 0]
        lanes = np.zeros((len(order), 2, 3, 4), np.int8)
        lanes[:, 0, :, :3] = lanes[:, 1, :, 1:] = filters.swapaxes(1, 2)
        return table(packing.panels(lanes.view(np.int32).reshape(1, -1, 6), panel)), filters.sum((1, 2), np.int32)

    packed, sums = b.packed(weight, "depthwise by dot products", pack)
    arguments, zero = gemm.requantization(b, node, order=order), gemm.staged_zero(b, x)
    return {
        "weight": packed,
        "initial": packing.column_vector(-zero * sums, b.isa, dtype=np.int32),
        "ring_zero": zero,
        **arguments,
    }


def emit(b: Builder, node: Node, x: View, out: View, **arguments: Any) -> None:
    dots = _takes_dot_products(b, node)
    arguments |= (_dot_operands if dots else _float_operands)(b, node)
    if first := _feeding_call(b, x):
        given = b.calls.pop().arguments
        arguments |= {f"first_{name}": given.get(name) for name in _FIRST_LAYER}
        arguments |= {name: given.get(name) for name in ("x_type", "x_zero")}
        x = given["x"]
    _call(b, x, out, bool(first), dots, arguments)


def _call(b: Builder, x: View, out: View, fused: bool, dots: bool, arguments: dict[str, Any]) -> None:
    (images, channels, height, _), (_, depth, in_height, width) = out.shape, x.shape
    stride, reach = arguments["stride_y"], (arguments["window_height"] - 1) * arguments["dilation_y"] + 1
    codes, slice_ = x.dtype.itemsize == 1, max(b.isa.panel, 16)
    refill = max(min(blocks(_REFILL_PIXELS, width or 1), in_height), 1)
    ring = round_up(min(reach + dots + refill - 1, in_height or 1), refill) if codes or fused else 0
    # The rows that neighbouring bands share are filled twice.
    shared = max(reach - stride, 0) / stride if ring else 0
    most = max(_BAND_BYTES // (stride * width * depth * x.dtype.itemsize or 1), math.ceil(12 * shared), 4)
    tall, wide = Axis(height, 1, shared / 2), Axis(channels, slice_, 16)
    work = out.size * (3 * arguments.get("group", 1) + fused * depth / 8)
    down, across = cut(tall, wide, images, most, b.threads_for(work))
    pixels = min((tall.largest(down) - 1) * stride + reach, in_height) * width
    staged = pixels * (gemm.staged_bytes(b.isa, depth) + 4) if codes and fused else 0
    line_bytes = width * slice_ * (1 if dots else 4)
    own = round_up(line_bytes if dots else 8 * arguments["window_height"], 64)
    b.call(
        "qs8_depthwise" if dots else "depthwise", images * down * across,
        own + ring * line_bytes + staged, x=x, out=out, down=down,
        channels=channels, across=across, ring=ring, refill=refill, **arguments,
    )  # fmt: skip
