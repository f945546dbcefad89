"""Linear layers, and what they share with convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.balance import balance
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_bytes
from delegate_xnnpack_like.lowerings.codes import narrowed, real
from delegate_xnnpack_like.lowerings.elementwise import dequantize_with
from delegate_xnnpack_like.lowerings.rules import Lowering, lowers, unless
from delegate_xnnpack_like.lowerings.terms import Term, term

MAX_INTEGER_DEPTH = (2**31 - 1) // (255 * 255)
GROUP_CHUNK = 32


def is_integer(node: Node) -> bool:
    """Whether the node is one that the reference computes in exact integers, from 8-bit codes."""
    return isinstance(node.op, ops.Weighted) and node.op.is_integer(node) and is_bytes(node.inputs[0])


def layer_problem(node: Node) -> Decline | None:
    _, weight, bias = node.inputs
    if (problem := weights.weight_problem(weight, bias)) is not None:
        return problem
    if is_integer(node) and math.prod(weight.type.static_shape) > MAX_INTEGER_DEPTH * bias.data.size:
        return Decline(f"sums of more than {MAX_INTEGER_DEPTH} products could overflow int32")
    if (quant := node.output.quant) and not quant.per_tensor:
        return Decline(f"{node.output.name} has several scales")
    return None


def source(b: Builder, node: Node) -> Tensor:
    return b.tensor(node.inputs[0]) if is_integer(node) else real(b, node.inputs[0]).tensor


def _weight_table(b: Builder, weight: Value) -> Table:
    """In that of a 3-d convolution, each input channel's frames count as channels."""
    table = weights.describe(b, weight)
    for key in ("shape", "blocks") if weight.type.rank == 5 else ():
        if sizes := table.get(key):
            table[key] = (sizes[0], sizes[1] * sizes[2], *sizes[3:])
    return table


def as_images(x: Term) -> Term:
    """[batch, channels, frames, height, width] as a batch of all the frames."""
    return x.permute(0, 2, 1, 3, 4).reshape(x.shape[0] * x.shape[2], x.shape[1], *x.shape[3:])


def add_layer(b: Builder, chain: Chain, kind: str, operands: Sequence[Tensor], **options: Any) -> Tensor:
    """A 3-d convolution's result comes `as_images`."""
    node, result = chain.head, chain.result
    x, weight, bias = node.inputs[:3]
    shape, residual = result.shape, chain.residual and term(b, chain.residual)
    if weight.type.rank == 5:
        shape, residual = (shape[0] * shape[2], shape[1], *shape[3:]), residual and as_images(residual)
    layer: Table = {"weight": _weight_table(b, weight)}
    if integer := is_integer(node):
        assert isinstance(node.op, ops.Weighted) and x.quant
        multipliers, offsets = map(b.blob, node.op.multipliers(node, bias.data))
        layer |= {"multipliers": multipliers, "bias": offsets, "x_zero_point": int(x.quant.zero_point)}
    else:
        layer["bias"] = b.blob(
            bias.quant.dequantize(bias.data) if bias.quant else bias.data.astype(FLOAT32, copy=False)
        )
    if weight.dtype == FLOAT32 and kind != "ConvTranspose" and options.get("groups", 1) == 1:
        layer["rounds_operands"] = b.options.bfloat16_products
        if b.options.winograd and (sizes := balance(weight)):
            layer["input_sizes"], layer["column_sizes"] = map(b.blob, sizes)
    operands = [*operands, *([residual.tensor] if residual else [])]
    if result.dtype != FLOAT32 and not (integer and is_bytes(result)):  # float results, which are then narrowed
        floats = Term(b, b.add(kind, operands, FLOAT32, shape, layer=layer, **options))
        return narrowed(floats, chain, in_steps=integer).tensor
    zero = int(result.quant.zero_point) if result.quant else 0
    layer |= {"out_zero_point": zero, "low": chain.low - zero, "high": chain.high - zero}
    return b.add(kind, operands, result.dtype, shape, layer=layer | {"activation": chain.activation}, **options)


def _is_among_codes(zero_point: Tensor, x: Value) -> bool:
    """Whether a zero point is known to be within x's dtype; the integer kernels would overflow on a wild one."""
    limits = np.iinfo(x.dtype)
    return zero_point.bounds is not None and limits.min <= zero_point.bounds[0] and zero_point.bounds[1] <= limits.max


def _product(b: Builder, node: Node) -> str:
    """Which kernel computes a linear or dynamic_linear node."""
    x, weight = node.inputs[:2]
    quant, depth = weight.quant, weight.type.static_shape[1]
    if is_integer(node):
        return "codes"
    group = depth // quant.scale.shape[1] if quant and quant.scale.ndim else depth
    if quant is None or (group != depth and group % 8):
        return "floats"
    if node.op.name == "linear":
        return "weight_only"
    nibbles = weights.fit_nibbles(weight, quant.qmin, quant.qmax) and weights.bits_needed(weight) == 4
    if x.dtype == np.int8 and nibbles and group % 8 == 0:
        return "dynamic_nibbles"
    symmetric = (quant.zero_point == (0 if weight.dtype == np.int8 else 128)).all()
    fits = symmetric and quant.per_channel(weight.shape, 0) and depth <= MAX_INTEGER_DEPTH
    return "dynamic_codes" if fits and _is_among_codes(b.tensor(node.inputs[4]), x) else "weight_only"


def _lower_linear(b: Builder, chain: Chain) -> Tensor:
    node = chain.head
    product = _product(b, node)
    if node.op.name != "dynamic_linear":
        operands = [source(b, node)]
    else:
        operands = [b.tensor(value) for value in (node.inputs[0], *node.inputs[3:])]
        operands = operands if product.startswith("dynamic") else [dequantize_with(b, *operands)]
    bits = weights.bits_needed(node.inputs[1]) if product in ("weight_only", "dynamic_nibbles") else None
    return add_layer(b, chain, "Linear", operands, product=product, bits=bits)


@lowers("linear", "mixed_linear", any_dtype=True)
def lower_linear(node: Node) -> Lowering | Decline:
    return unless(layer_problem(node), _lower_linear)


@lowers("dynamic_linear")
def lower_dynamic_linear(node: Node) -> Lowering | Decline:
    x, weight, bias = node.inputs[:3]
    if x.dtype.itemsize != 1:
        return Decline(f"{x.name} is {x.dtype}; the kernel takes 8-bit codes")
    return unless(weights.weight_problem(weight, bias), _lower_linear)


@lowers("grouped_linear")
def lower_grouped_linear(node: Node) -> Lowering | Decline:
    x, weight, bias, scale = node.inputs
    if (problem := weights.weight_problem(weight, bias)) is not None:
        return problem
    assert weight.quant is not None
    group = weight.type.static_shape[1] // (weight.quant.scale.shape or (1, 1))[1]
    if x.shape[-1] % GROUP_CHUNK != 0 or group % GROUP_CHUNK:
        return Decline(f"the kernel takes groups that are a multiple of {GROUP_CHUNK} long")
    if weight.dtype != np.int8 or not weight.quant.symmetric or weights.half_scales(weight.quant) is None:
        return Decline("the kernel takes symmetric signed weights whose scales fit float16")

    def lower(b: Builder, chain: Chain) -> Tensor:
        operands = b.tensor(x), b.tensor(scale)
        return add_layer(b, chain, "Linear", operands, product="grouped", bits=weights.bits_needed(weight))

    return lower
