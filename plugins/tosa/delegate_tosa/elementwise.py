"""Arithmetic, activations, reductions and moves, which work in any layout."""

from typing import Any

import numpy as np

from delegate_sdk import toolkit
from delegate_sdk.ir import Node
from delegate_sdk.toolkit import FixedScale
from delegate_tosa.builder import INT8, INT16, INT32, PROPAGATE, Builder, Tensor, constant, require, sizes

MOST_TABLE_ERROR = 256  # in 16-bit steps: an interpolated table is never worse than one step of 8 bits


def _binary(b: Builder, node: Node, op: str, operands: list[Tensor], *attributes: Any) -> Tensor:
    shape = node.output.type.static_shape
    shift = [constant([0], INT8)] * (op == "MUL")
    return b.add(op, [*(b.ranked(x, len(shape)) for x in operands), *shift], Tensor(shape, INT32), *attributes)


def add(b: Builder, node: Node, *operands: Tensor) -> Tensor:
    left_shift, scales, last = toolkit.add_scales(node)
    # With one rounding, shifting left first is the same as shifting right by less.
    wide = [b.rescale(x, s._replace(shift=s.shift - left_shift), INT32) for x, s in zip(operands, scales, strict=True)]
    return b.finish(_binary(b, node, node.op.name.upper(), wide), last, node.output)


def multiply(b: Builder, node: Node, *operands: Tensor) -> Tensor:
    return b.finish(_binary(b, node, "MUL", list(map(b.widen, operands))), toolkit.result_scale(node), node.output)


def extreme(b: Builder, node: Node, *operands: Tensor) -> Tensor:
    wide = [b.rescale(x, FixedScale.between(y, node.output), INT32) for x, y in zip(operands, node.inputs, strict=True)]
    return b.finish(_binary(b, node, node.op.name.upper(), wide, PROPAGATE), FixedScale.of(1), node.output)


def table(b: Builder, node: Node, x: Tensor) -> Tensor:
    entries, result = toolkit.lookup_table(node), Tensor.of(node.output)
    assert entries is not None
    if x.dtype == result.dtype == INT8:
        return b.add("TABLE", [x, constant(entries, INT8)], result)
    if x.dtype == INT8:  # each code comes to an entry of its own in a 16-bit table
        entries = entries[np.clip(np.arange(513) - 128 + x.zero_point, 0, 255)]
        require(np.abs(np.diff(entries.astype(int))).max() < 2**15, "its table is too steep for 16 bits")
        x = b.rescale(x, FixedScale.of(128), INT16)
    else:
        every = np.arange(-(2**15), 2**15, dtype=np.int16)
        operands = [y.data.reshape(()) if y.is_constant else every for y in node.inputs]
        with np.errstate(all="ignore"):
            got, want = (kernel(*operands)[0] for kernel in (toolkit.exact_kernel(node, "tosa"), node.op.kernel(node)))
        error, most = np.abs(got.astype(int) - want).max(), MOST_TABLE_ERROR if result.dtype == INT16 else 1
        require(error <= most, f"a table of 513 entries would be off by up to {error} steps; give it int8")
    wide = b.add("TABLE", [x, constant(entries.astype(int) - result.zero_point, INT16)], Tensor(x.shape, INT32))
    return b.rescale(wide, FixedScale.of(1 / 128), result.dtype, result.zero_point)


def reduce(b: Builder, node: Node, x: Tensor) -> Tensor:
    adds = node.op.name in ("sum", "mean")
    x, op, attributes = (b.widen(x), "SUM", []) if adds else (x, node.op.name.upper(), [PROPAGATE])
    for axis in [axis for axis in node.op.attributes["axes"] if x.shape[axis] > 1]:
        x = b.add(f"REDUCE_{op}", [x], x.shaped((*x.shape[:axis], 1, *x.shape[axis + 1 :])), axis, *attributes)
    scale = toolkit.result_scale(node) if adds else FixedScale.between(node.inputs[0], node.output)
    return b.finish(x, scale, node.output)


def move(b: Builder, node: Node, *operands: Tensor) -> Tensor:
    """An op that only chooses among codes. Even a view can requantize, so the operands get the result's scale first."""
    op: Any = node.op
    pairs = zip(operands, node.inputs, strict=True)
    x, *others = (b.finish(x, FixedScale.between(value, node.output), node.output) for x, value in pairs)
    result = Tensor.of(node.output)
    match op.name:
        case "relu" | "clamp":
            return b.clamp(x, *toolkit.clamp_range(node))
        case "reshape":
            return b.reshape(x, result.shape)
        case "permute":
            return b.add("TRANSPOSE", [x], result, op.axes)
        case "expand":
            return b.tile(x, result.shape)
        case "concat":
            return b.add("CONCAT", [x, *others], result, op.axis)
        case "slice":
            require(op.step == 1 or op.size == 1, "TOSA's slice has no step")
            return b.slice(x, [op.start * (axis == op.axis) for axis in range(len(x.shape))], result.shape)
        case "pad":
            require(op.mode == "constant", "TOSA pads only with a constant")
            assert node.output.quant is not None
            fill = node.output.quant.quantize(np.array([op.value]), node.output.dtype)
            widths = sizes(*(width for pair in zip(op.before, op.after, strict=True) for width in pair))
            return b.add("PAD", [x, widths, constant(fill, x.dtype)], result)
    return x
