"""Embedding bags, and tables whose rows carry their own scale and bias."""

import math
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, DType, Node, Value
from delegate_xnnpack_like import weights
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain, is_half
from delegate_xnnpack_like.lowerings.elementwise import emit_map, floats, stored
from delegate_xnnpack_like.lowerings.rules import INT64, Lowering, is_float, is_tuned, lowers, not_real, unless

_MODES = {"sum": "add", "mean": "mean", "max": "maximum"}
_LEFT_OUT = np.iinfo(INT64).min  # no table has this row


class _Lookup(NamedTuple):
    """Where a bag's rows come from."""

    table: Value
    indices: Value
    layout: Table | None = None  # of a rowwise table
    taken: bool = False  # by a `take`, which checks even the indices that no bag holds
    kept: Value | None = None  # a mask of the indices


def integers(b: Builder, value: Value) -> Tensor:
    x = b.tensor(value)
    return x if x.dtype.itemsize >= 4 else emit_map(b, "copy", [x], INT64, integers=True)


def _layout(op: Any) -> Table:
    return {"bits": op.layout.bits, "half_trailer": op.layout.trailer == "float16"}


def _counts_up(positions: Value, rows: Value) -> bool:
    if positions.is_constant:
        return positions.shape == rows.shape[:1] and np.array_equal(positions.data, np.arange(len(positions.data)))
    return bool(positions.made_by("arange")) and positions.shape == rows.shape[:1]


def _taken_rowwise(op: ops.EmbeddingBag, rows: Value, positions: Value) -> _Lookup | None:
    """For a sum of where(kept, dequantize_rowwise(take(table, indices)), 0) in order, with or without the `where`."""
    kept = None
    if masked := rows.made_by("where"):
        kept, rows, fill = masked.inputs
        if kept.shape != (rows.shape[0], 1) or op.mode != "sum" or not fill.is_constant or fill.data.any():
            return None
    unpack = rows.made_by("dequantize_rowwise") if rows.dtype == FLOAT32 and rows.type.rank == 2 else None
    take = unpack.inputs[0].made_by("take") if unpack and op.padding_index is None else None
    if not unpack or not take or take.op != ops.Take() or take.inputs[1].type.rank != 1:
        return None
    table, indices = take.inputs
    fits = is_tuned(indices.dtype) and _counts_up(positions, rows)
    return _Lookup(table, indices, _layout(unpack.op), True, kept) if fits else None


def _lookup(node: Node) -> _Lookup:
    """Sees through the nodes that would widen a table or gather its rows, whose operators are then never read."""
    assert isinstance(node.op, ops.EmbeddingBag)
    table, indices = node.inputs[:2]
    if unpack := table.made_by("dequantize_rowwise"):
        return _taken_rowwise(node.op, table, indices) or _Lookup(unpack.inputs[0], indices, _layout(unpack.op))
    if cast := table.made_by("convert", "dequantize"):
        source = cast.inputs[0]
        is_wider = table.dtype == FLOAT32 and is_half(source.dtype)
        if not table.quant and (is_wider or (cast.op.name == "dequantize" and _is_held(source))):
            return _Lookup(source, indices)
    return _taken_rowwise(node.op, table, indices) or _Lookup(table, indices)


def _is_held(table: Value) -> bool:
    return bool(table.quant) and weights.weight_problem(table, table) is None


@lowers("embedding_bag")
def lower_embedding_bag(node: Node) -> Lowering | Decline:
    op, (table, _, offsets, *factors), result = node.op, node.inputs, node.output
    assert isinstance(op, ops.EmbeddingBag)

    def lower(b: Builder, chain: Chain) -> Tensor:
        found = _lookup(node)
        indices, padding, options, tables = integers(b, found.indices), op.padding_index, dict(found.layout or {}), []
        if found.kept is not None:
            kept, padding = b.view("Reshape", b.tensor(found.kept), indices.shape), _LEFT_OUT
            wide = emit_map(b, "copy", [indices], INT64, integers=True)
            indices = emit_map(b, "where", [kept, wide, b.constant(padding, INT64)], INT64, integers=True)
        if _is_held(found.table):
            assert found.table.quant is not None
            groups = (found.table.quant.scale.shape or (1, 1))[1]
            options["codes"] = weights.describe(b, found.table, found.table.type.static_shape[1] // groups)
        else:
            tables = [floats(b, found.table) if found.table.quant else b.tensor(found.table)]
        operands = [*tables, indices, integers(b, offsets), *(floats(b, value) for value in factors)]
        options |= {"mode": _MODES[op.mode], "last_offset": op.include_last_offset, "checks_all": found.taken}
        options |= {"padded": padding is not None, "padding": padding}
        return stored(b, b.add("Bags", operands, FLOAT32, result.shape, **options), result.type)

    return unless(not_real(result, *factors, *([] if _is_held(table) else [table])), lower)


@lowers("quantize_rowwise", "dequantize_rowwise")
def lower_rowwise(node: Node) -> Lowering | Decline:
    (x,), result = node.inputs, node.output
    packs = node.op.name == "quantize_rowwise"
    dtype: DType = result.dtype if packs else FLOAT32

    def lower(b: Builder, chain: Chain) -> Tensor:
        count = math.prod(x.shape[:-1])
        rows = b.view("Reshape", floats(b, x), (count, x.shape[-1]))
        made = b.add(
            "Bags", [rows], dtype, (count, result.shape[-1]), job="pack" if packs else "unpack", **_layout(node.op)
        )
        return stored(b, b.view("Reshape", made, result.shape), result.type)

    return unless(not_real(*(value for value in (x, result) if is_float(value.type.real.dtype))), lower)
