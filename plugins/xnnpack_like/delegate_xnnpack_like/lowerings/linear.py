"""Linear layers and matrix products."""

import math
from typing import Any

import numpy as np

from delegate_sdk.ir import Array, Decline, Node, Value
from delegate_xnnpack_like import packing
from delegate_xnnpack_like.builder import Builder, blocks, constant
from delegate_xnnpack_like.engine import TYPES
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings import gemm
from delegate_xnnpack_like.lowerings.elementwise import emit_map, floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, epilogue, lowers, not_real, unless
from delegate_xnnpack_like.views import View


def _one_batch(weight: Array) -> Array:
    return weight[None, :, :, None]


def _has_whole_groups(weight: Value) -> bool:
    """Whether the low-bit kernels can walk the weight's groups."""
    assert weight.quant is not None
    group = packing.group_size(weight.shape, weight.quant)
    return bool(group == weight.shape[1] or group % 8 == 0)


def _is_nibbles(weight: Value) -> bool:
    quant = weight.quant
    assert quant is not None
    low, high = (-8, 7) if weight.dtype.kind == "i" else (0, 15)
    declared = low <= min(quant.qmin, quant.zero_point.min()) and max(quant.qmax, quant.zero_point.max()) <= high
    return bool(declared and packing.group_size(weight.shape, quant) % 8 == 0)


def _group_operands(b: Builder, weight: Value, with_sums: bool) -> dict[str, Any]:
    quant = weight.quant
    assert quant is not None
    packed = b.packed(weight, ("groups", with_sums), lambda: packing.pack_groups(weight.data, quant, b.isa, with_sums))
    names = ("weight", "scale", "weight_zero", "bits", "group", "column_factor")
    return dict(zip(names, packed, strict=True))


def _is_among_codes(b: Builder, zero_point: Value, x: Value) -> bool:
    """Whether a zero point is known to be within x's dtype; the integer kernels would overflow on a wild one."""
    buffer, limits = b.view(zero_point).buffer, np.iinfo(x.dtype)
    known = b.ranges.get(buffer) if buffer.array is None else (buffer.array.min(), buffer.array.max())
    return known is not None and limits.min <= known[0] and known[1] <= limits.max


def pack(b: Builder, node: Node, tame_zero_point: bool = True) -> tuple[str, dict[str, Any]]:
    """The kernel for a linear or dynamic_linear node, and its constant arguments. Neither depends on the shape."""
    x, weight, bias = node.inputs[:3]
    quant, dynamic = weight.quant, node.op.name == "dynamic_linear"
    if not dynamic and gemm.is_integer(node):
        return "qs8_gemm", gemm.integer_operands(b, node, "linear", _one_batch)
    if quant is None or not _has_whole_groups(weight):
        return "f32_gemm", gemm.float_operands(b, node, "linear", _one_batch)
    offsets = {"bias": gemm.float_bias(b, bias)}
    if (
        dynamic
        and x.dtype == np.int8
        and _is_nibbles(weight)
        and (found := _group_operands(b, weight, True))["bits"] == 4
    ):
        return "qs4_gemm", found | offsets
    symmetric = not (quant.zero_point + packing.signed_shift(weight.dtype)).any()
    if not (
        dynamic
        and symmetric
        and tame_zero_point
        and quant.per_channel(weight.shape, 0)
        and weight.type.static_shape[1] <= gemm.MAX_INTEGER_DEPTH
    ):
        return "weight_only_gemm", _group_operands(b, weight, False) | offsets
    packed = gemm.packed_codes(b, weight, "linear", _one_batch)
    return "qs8_gemm", offsets | {
        "weight": packed.weight,
        "scale": packing.column_vector(np.resize(quant.scale, weight.type.static_shape[0]), b.isa),
        "initial": packing.column_vector(packed.own, b.isa, dtype=np.int32),
        "sums" if b.isa.codes == "paired" else "column_factor": packing.column_vector(
            packed.sums, b.isa, dtype=np.int32
        ),
        "x_type": TYPES[x.dtype],
    }


def _lower_layer(b: Builder, chain: Chain) -> View:
    node = chain.head
    x, weight = node.inputs[:2]
    (columns, depth), rows = weight.type.static_shape, math.prod(x.type.static_shape[:-1])
    kernel, arguments = pack(b, node, node.op.name == "linear" or _is_among_codes(b, node.inputs[4], x))
    takes_codes = kernel in ("qs8_gemm", "qs4_gemm")
    if node.op.name == "linear":
        source = b.view(x) if takes_codes else floats(b, x)
    else:
        source, scale, zero_point = (b.view(value) for value in (x, *node.inputs[3:]))
        if takes_codes:
            per_row = scale.size > 1 or zero_point.size > 1
            shape = (*source.shape[:-1], 1)
            scale, zero_point = (b.dense(p.broadcast(shape)) if per_row else p for p in (scale, zero_point))
            arguments |= {"row_scale": scale, "row_zero": zero_point, "per_row": per_row}
        else:
            source = emit_map(b, "mul", [emit_map(b, "sub", [source, zero_point]), scale])
    source = b.rows(source, (rows, depth))
    finish = epilogue(chain) if takes_codes else gemm.float_epilogue(epilogue(chain), node)
    out = b.new(node.output.dtype if takes_codes else FLOAT32, (rows, columns))
    residual = chain.residual and b.dense(b.view(chain.residual))
    gemm.call_gemm(
        b, kernel, rows, columns, depth, x=source, x_stride=source.strides[0], out=out, out_stride=columns,
        residual=residual, **arguments, **finish,
    )  # fmt: skip
    return out if takes_codes else gemm.quantized_later(b, out, chain)


@lowers("linear")
def lower_linear(node: Node) -> Lowering | Decline:
    return unless(gemm.layer_problem(node), _lower_layer)


@lowers("dynamic_linear")
def lower_dynamic_linear(node: Node) -> Lowering | Decline:
    x, weight, bias = node.inputs[:3]
    if x.dtype.itemsize != 1:
        return Decline(f"{x.name} is {x.dtype}; the kernel takes 8-bit codes")
    return unless(gemm.weight_problem(weight, bias), _lower_layer)


@lowers("matmul")
def lower_matmul(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> View:
        left, right = (floats(b, value) for value in node.inputs)
        *stack, rows, columns = node.output.type.static_shape
        depth, panel = left.shape[-1], b.isa.panel
        if math.prod(right.shape[:-2]) == 1:  # one matrix for all: a single tall product
            stack, rows, right = [], math.prod(stack) * rows, b.reshape(right, right.shape[-2:])
            left = b.reshape(left, (rows, depth))
        batches = math.prod(stack)
        left = b.rows(left.broadcast((*stack, rows, depth)), (batches, rows, depth))
        packed = b.new(FLOAT32, (*stack, blocks(columns, panel), depth, panel))
        right, axis = right.broadcast((*stack, depth, columns)), len(stack)
        whole, rest = divmod(columns, panel)
        if rest:
            b.copy(constant(0, FLOAT32), packed.slice(axis, whole, 1))
        for first, count, width in ((0, whole, panel), (whole, 1, rest)):
            if count and width:
                part = b.reshape(right.slice(axis + 1, first * panel, count * width), (*stack, depth, count, width))
                target = packed.slice(axis, first, count).slice(axis + 2, 0, width)
                b.copy(part.permute([*range(axis), axis + 1, axis, axis + 2]), target)
        out = b.new(FLOAT32, node.output.type.static_shape)
        gemm.call_gemm(
            b, "f32_gemm", rows, columns, depth, batches, x=left, x_batch=left.strides[0], x_stride=left.strides[1],
            weight=packed, weight_batch_bytes=4 * packed.size // batches, out=out, out_stride=columns,
            out_batch=rows * columns,
        )  # fmt: skip
        return stored(b, out, node.output.type)

    return unless(not_real(*node.inputs, node.output), lower)
