"""Rules that merge neighbouring casts and recodings: exactly where that is possible, or else by a backend's choice."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Graph, Node, TensorType, Value
from delegate_sdk.ir.types import FLOAT16, is_float
from delegate_sdk.passes.engine import Replacement, rule


def _straight_dequantize(graph: Graph, node: Node, narrow: bool) -> Replacement:
    inner = node.inputs[0].made_by("dequantize")
    if inner is None or node.output.quant or not is_float(node.output.dtype):
        return None
    if (inner.output.dtype.itemsize < 4) != narrow:
        return None if narrow else Decline(f"the dequantize rounds to {inner.output.dtype} first")
    return graph.add(ops.Dequantize(node.output.dtype), inner.inputs[0])


@rule("convert")
def merge_dequantize_convert(graph: Graph, node: Node) -> Replacement:
    """convert(dequantize(x)) -> dequantize(x), where the float in between has 32 bits or more."""
    return _straight_dequantize(graph, node, narrow=False)


@rule("convert", effect="precision")
def skip_rounding_after_dequantize(graph: Graph, node: Node) -> Replacement:
    """convert(dequantize(x)) -> dequantize(x), without the rounding to a 16-bit float: half its ulp at most."""
    return _straight_dequantize(graph, node, narrow=True)


@rule("quantize")
def merge_convert_quantize(graph: Graph, node: Node) -> Replacement:
    """quantize(convert(x)) -> quantize(x), where the cast is to 32 bits or more: quantize works in float32."""
    inner = node.inputs[0].made_by("convert")
    if inner is None or inner.output.quant or inner.inputs[0].quant or not is_float(inner.inputs[0].dtype):
        return None
    if inner.output.dtype.itemsize < 4:
        return Decline(f"the cast rounds to {inner.output.dtype}")
    return graph.add(node.op, inner.inputs[0], like=node.output.type)


@rule("quantize", effect="precision")
def skip_rounding_before_quantize(graph: Graph, node: Node) -> Replacement:
    """quantize(convert(x)) -> quantize(x) and quantize(dequantize(x)) -> rescale(x), past a 16-bit float.

    Codes move by one step at most.
    """
    inner, quant = node.inputs[0].made_by("convert", "dequantize"), node.output.quant
    if inner is None or quant is None or inner.output.quant or inner.output.dtype.itemsize != 2:
        return None
    x = inner.inputs[0]
    if not is_float(x.type.real.dtype):
        return None
    steps = np.maximum(quant.qmax - quant.zero_point, quant.zero_point - quant.qmin)
    scale = np.abs(quant.scale)
    low, high = (2.0**-23, 65504.0) if inner.output.dtype == FLOAT16 else (1e-30, 1e38)
    if (steps > 255).any() or (scale < low).any() or (scale * steps > high).any():
        return Decline(f"{inner.output.dtype} cannot tell these codes apart, so its rounding matters")
    return graph.add(ops.Rescale() if x.quant else node.op, x, like=node.output.type)


def _steps_moved(*types: TensorType) -> int | None:
    """The most that any code moves if the middle one of three 8-bit types is left out."""
    source, middle, target = quants = [type_.quant for type_ in types]
    if not (source and middle and target and all(q and q.per_tensor for q in quants)) or types[0].dtype.itemsize > 1:
        return None
    real = source.dequantize(np.arange(256).astype(types[0].dtype))
    with np.errstate(all="ignore"):
        stepwise = target.quantize(middle.dequantize(middle.quantize(real, types[1].dtype)), types[2].dtype)
        return int(np.abs(stepwise.astype(np.int64) - target.quantize(real, types[2].dtype)).max())


def _merged_rescales(graph: Graph, node: Node, allowed_steps: int) -> Value | Decline | None:
    inner = node.inputs[0].made_by("rescale")
    if inner is None:
        return None
    moved = _steps_moved(inner.inputs[0].type, inner.output.type, node.output.type)
    if moved is None or moved > allowed_steps:
        return Decline("the rounding or saturation in between changes codes")
    return graph.add(node.op, inner.inputs[0], like=node.output.type)


@rule("rescale")
def merge_rescales(graph: Graph, node: Node) -> Replacement:
    """rescale(rescale(x)) -> rescale(x), where trying all 256 codes shows that none changes."""
    return _merged_rescales(graph, node, 0)


@rule("rescale", effect="precision")
def skip_rounding_between_rescales(graph: Graph, node: Node) -> Replacement:
    """rescale(rescale(x)) -> rescale(x), where no code moves by more than one step."""
    return _merged_rescales(graph, node, 1)


CONVERSION_RULES = (merge_dequantize_convert, merge_convert_quantize, merge_rescales)
PRECISION_RULES = (skip_rounding_after_dequantize, skip_rounding_before_quantize, skip_rounding_between_rescales)
