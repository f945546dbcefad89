"""Linear layers and convolutions, through float32 BLAS.

On codes, each block of columns is short enough that every partial sum stays within 2^24, where float32 holds
integers exactly. So the sums are the reference's, whatever order BLAS adds in.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from delegate_nnpi_like.epilogue import finish, has_byte_codes
from delegate_nnpi_like.layout import weight_rows
from delegate_nnpi_like.workspace import Step, Workspace, as_rows
from delegate_sdk import ops
from delegate_sdk.ir import Array, Node, Value

_EXACT = 1 << 24
_FLOATS = (np.float32, np.float16)


class _Weight(NamedTuple):
    matrix: Array  # float32 [channels, depth]; for integer products, codes less their zero point
    row_sums: Array
    largest: int
    storage: object  # keeps the key's id in use


def _prepared(weight: Value, integer: bool, space: Workspace) -> _Weight:
    """Made once in a session, for all chunks, buckets and methods."""
    key = id(weight.storage), weight.type, integer
    if key not in space.shared:
        data = weight.data
        if weight.quant:
            data = weight.quant.centered(data) if integer else weight.quant.dequantize(data)
        matrix = np.ascontiguousarray(data, np.float32).reshape(len(data), -1)
        row_sums = matrix.sum(1, np.float64) if integer else np.zeros(len(matrix))
        largest = int(max(matrix.max(), -matrix.min(), 1)) if integer else 0
        space.shared[key] = _Weight(matrix, row_sums, largest, weight.storage)
    prepared: _Weight = space.shared[key]
    return prepared


def _widen(out: Array, x: Array, origin: int) -> Step:
    return partial(np.subtract, x, np.float32(origin), out) if origin else partial(np.copyto, out, x)


def float_rows(x: Value, origin: int, space: Workspace, contiguous: bool = False) -> tuple[Array, list[Step]]:
    """x - origin as float32 rows, and the steps that make them."""
    array = space.memory[x]
    rows = as_rows(array) if x.dtype == np.float32 else None
    if rows is not None and (rows.flags.c_contiguous or not contiguous):
        return rows, []
    wide, filled = space.operand((x, origin), array.shape)
    return wide.reshape(-1, array.shape[-1] if array.ndim else 1), [] if filled else [_widen(wide, array, origin)]


def _windows(node: Node, origin: int, space: Workspace) -> tuple[Array, list[Step]]:
    """A row for each output position, holding what its window covers."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, ops.Conv)
    (batch, channels, *sizes), kernel = x.type.static_shape, node.inputs[1].type.static_shape[2:]
    shape = (batch, channels, *map(sum, zip(op.before, sizes, op.after, strict=True)))
    padded = space.scratch(("padded", shape, op.before, op.after), shape)  # its border stays zero
    inside = padded[:, :, *(slice(start, start + size) for start, size in zip(op.before, sizes, strict=True))]
    axes = tuple(range(2, len(shape)))
    reach = tuple(d * (k - 1) + 1 for d, k in zip(op.dilation, kernel, strict=True))
    windows = sliding_window_view(padded, reach, axes)
    windows = windows[:, :, *(slice(None, None, step) for step in (*op.stride, *op.dilation))]
    windows = windows.transpose(1, *(axis + len(axes) for axis in axes), 0, *axes)  # copies in long runs
    columns, filled = space.operand((x, origin, op, kernel), windows.shape)
    steps: list[Step] = (
        [] if filled else [_widen(inside, space.memory[x], origin), partial(np.copyto, columns, windows)]
    )
    return columns.reshape(channels * math.prod(kernel), -1).T, steps


def product(nodes: Sequence[Node], space: Workspace) -> tuple[list[Step], int] | None:
    node, op = nodes[0], nodes[0].op
    is_conv = isinstance(op, ops.Conv) and op.groups == 1
    if not isinstance(op, ops.Weighted) or not (is_conv or isinstance(op, ops.Linear)):
        return None
    (x, weight, bias), integer = node.inputs, op.is_integer(node)
    if (source := weight_rows(weight)) is None or not bias.is_constant:
        return None
    if integer:
        supported = has_byte_codes(x) and (has_byte_codes(node.output) or node.output.dtype == np.float32)
    else:
        supported = x.dtype in _FLOATS and node.output.dtype in _FLOATS and not bias.quant
    if not supported or (integer and weight.dtype.itemsize > 1):
        return None
    prepared = _prepared(source[0], integer, space)
    matrix = prepared.matrix[source[1]]
    origin, block, parameters = 0, matrix.shape[1], np.zeros((3, len(matrix)))
    if x.quant:
        # Padding must become zero. Otherwise the middle of the dtype's range keeps sums smallest.
        limits, zero_point = np.iinfo(x.dtype), int(x.quant.zero_point)
        origin = zero_point if is_conv else limits.min + 128
        block = _EXACT // (max(origin - limits.min, limits.max - origin) * prepared.largest)
        if not block:  # a zero point so far out that even one product is inexact
            return None
        parameters[0] = (origin - zero_point) * prepared.row_sums[source[1]]
        parameters[1:] = op.multipliers(node, bias.data)
    else:
        parameters[1], parameters[2] = 1, bias.data
    rows, steps = _windows(node, origin, space) if is_conv else float_rows(x, origin, space)
    blocks = [slice(start, start + block) for start in range(0, matrix.shape[1], block)]
    sums = space.scratch("sums", (len(blocks), len(rows), len(matrix)))
    steps += [partial(np.matmul, rows[:, b], matrix[:, b].T, out) for b, out in zip(blocks, sums, strict=True)]
    last, covered = finish(sums, parameters, nodes, space, channels_first=is_conv)
    return steps + last, covered
