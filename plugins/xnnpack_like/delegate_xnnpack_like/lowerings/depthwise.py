"""Depthwise convolutions, alone or with the 1x1 convolution before them. See native/kernels/windows.h."""

import math
from typing import Any

from delegate_sdk.ir import Node
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, Call, blocks, round_up, table
from delegate_xnnpack_like.engine import OPS
from delegate_xnnpack_like.fusion import is_depthwise
from delegate_xnnpack_like.lowerings import gemm, images
from delegate_xnnpack_like.views import View

_EXACT_TAPS = 2**24 // (255 * 255)  # float32 sums of this many products of codes are exact
_RUN = 7  # pixels computed at once
_BAND_BYTES = 24 << 10  # a staged slice should stay in the first-level cache
_FUSED_BAND_BYTES = 128 << 10  # or in the second, where the rows that bands share must be computed twice
_LEAST_FUSED_WIDTH = 24  # the first layer works row by row, and short rows leave its tiles part empty


def takes(node: Node) -> bool:
    return is_depthwise(node) and (
        math.prod(node.inputs[1].type.static_shape[2:]) <= _EXACT_TAPS or not gemm.is_integer(node)
    )


def _feeding_call(b: Builder, x: View, left: int, width: int) -> Call | None:
    """The last call, if it is a plain 1x1 convolution that makes `x` for this node alone."""
    call = b.calls[-1] if b.calls else None
    if call is None or call.kernel not in ("f32_gemm", "qs8_gemm") or call.node is None or b.node is None:
        return None
    given = call.arguments
    plain = not any(map(given.get, ("gathers", "residual", "column_factor"))) and given.get("activation") == OPS["copy"]
    pointwise = given["batches"] == 1 and given.get("channels") == given["depth"] and given["out"].buffer is x.buffer
    same_kind = (call.kernel == "qs8_gemm") == (x.dtype.itemsize == 1)
    private = call.node.output in b.node.inputs and call.node.output in b.read_once
    return (
        call
        if plain and pointwise and same_kind and private and x.shape[3] >= _LEAST_FUSED_WIDTH and left < width
        else None
    )


def emit(b: Builder, node: Node, x: View, out: View, **arguments: Any) -> None:
    weight, bias = node.inputs[1:]
    quant, (_, channels, _, in_width) = weight.quant if gemm.is_integer(node) else None, x.shape

    def pack() -> View:
        values = quant.centered(weight.data) if quant else gemm.real_data(weight)
        return table(packing.panels(values.reshape(1, channels, -1), b.isa.lanes))

    arguments["weight"] = b.packed(weight, ("depthwise", quant is None), pack)
    arguments |= gemm.requantization(b, node) if quant else {"bias": gemm.float_bias(b, bias)}
    stride, reach = arguments["stride_y"], (arguments["window_height"] - 1) * arguments["dilation_y"] + 1
    width = (round_up(out.shape[3], _RUN) - 1) * arguments["stride_x"]
    width += (arguments["window_width"] - 1) * arguments["dilation_x"] + 1
    row_bytes, budget, extra = 4 * max(b.isa.panel, 16) * width, _BAND_BYTES, 0
    if first := _feeding_call(b, x, arguments["left"], width):
        given = b.calls.pop().arguments
        arguments |= {
            f"first_{name}": given.get(name) for name in ("weight", "bias", "scale", "initial", "depth", "low", "high")
        }
        arguments |= {name: given.get(name) for name in ("x_type", "x_zero")}
        x, budget, extra = (
            given["x"],
            _FUSED_BAND_BYTES,
            in_width * (2 * round_up(given["depth"], 64) + 4) * bool(quant),
        )
    # Rows that neighbouring bands share are staged twice, so a band is never very low.
    most = max((budget // row_bytes - reach) // stride + 1, blocks(4 * (reach - stride), stride), 1)
    tasks, band = images.bands(b, out, weight.type.static_shape[-1], most, 1 if first else 4)
    scratch = ((band - 1) * stride + reach) * (row_bytes + extra)
    b.call("depthwise", tasks, scratch, x=x, out=out, band=band, channels=channels, **arguments)
