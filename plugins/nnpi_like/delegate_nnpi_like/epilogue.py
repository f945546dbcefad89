"""Runs the elementwise nodes after a product or a quantize in the same pass: as a clamp, or as one table of codes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from delegate_nnpi_like import _native
from delegate_nnpi_like.workspace import Step, Workspace, as_rows
from delegate_sdk import ops
from delegate_sdk.ir import Array, Node, Value


def has_byte_codes(value: Value) -> bool:
    return bool(value.quant and value.quant.per_tensor and value.dtype.itemsize == 1)


def tabulate(value: Value, followers: Sequence[Node]) -> tuple[Array, Value, int]:
    """What each of `value`'s 256 codes becomes in the first few `followers`, the value that is, and how many."""
    table, count = np.arange(256).astype(value.dtype), 0
    for node in followers:
        others = [operand for operand in node.inputs if operand is not value]
        if not node.op.elementwise or any(not v.is_constant or v.type.size != 1 for v in others):
            break
        result = node.output
        if result.shape != value.shape or result.dtype.itemsize > 4 or (result.quant and not result.quant.per_tensor):
            break
        with np.errstate(all="ignore"):
            (table,) = node.op.kernel(node)(*(table if v is value else v.data.reshape(()) for v in node.inputs))
        value, count = result, count + 1
    return np.ascontiguousarray(table), value, count


def _clamp_bounds(value: Value, node: Node) -> tuple[float, float] | None:
    if node.output.type != value.type or value.dtype != np.float32:
        return None
    if isinstance(node.op, ops.Clamp) and node.op.low <= node.op.high:
        return node.op.low, node.op.high
    return (0, math.inf) if node.op.name == "relu" else None


def finish(
    sums: Array, parameters: Array, nodes: Sequence[Node], space: Workspace, channels_first: bool = False
) -> tuple[list[Step], int]:
    """Steps that turn the first node's sums into a result of `nodes`, and how many nodes they cover."""
    value, table, zero_point, fused = nodes[0].output, None, 0, 0
    low, high = -math.inf, math.inf
    if quant := value.quant:
        zero_point = int(quant.zero_point)
        low, high = quant.qmin - zero_point, quant.qmax - zero_point
        table, value, fused = tabulate(value, nodes[1:])
    elif len(nodes) > 1 and (bounds := _clamp_bounds(value, nodes[1])):
        (low, high), value, fused = bounds, nodes[1].output, 1
    out, dtype = space.memory[value], np.dtype(np.float32) if table is None else table.dtype
    out = np.moveaxis(out, 1, -1) if channels_first else out
    rows, copies = as_rows(out) if out.dtype == dtype else None, list[Step]()
    if rows is None:
        rows = space.scratch("result", sums.shape[1:], dtype)
        copies.append(partial(np.copyto, out, rows.reshape(out.shape)))
    return [partial(_native.finish, sums, parameters, low, high, zero_point, table, rows), *copies], 1 + fused
