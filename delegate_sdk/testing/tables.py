"""Recipes for embedding tables: rowwise quantization, and pooled lookups."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, TensorType, Value
from delegate_sdk.ir.types import INT32, INT64, UINT8
from delegate_sdk.ops import rowwise
from delegate_sdk.testing.sketch import WIDTHS, Sketch

_LAYOUTS = ((8, None), (8, "float16"), (4, None), (2, None))


def _columns(s: Sketch, bits: int) -> int:
    return s.pick(WIDTHS) * (8 // bits)


def quantize_rowwise(s: Sketch) -> Value:
    bits, trailer = s.pick(_LAYOUTS)
    s.allow_extremes(large=True)
    x = s.tensor((*s.shape((1, 1, 2, 0))[:2], _columns(s, bits)))
    return s.add(rowwise.QuantizeRowwise(bits, trailer), x)


def _packed(s: Sketch, leading: tuple[int, ...] | None, constant: bool) -> tuple[Value, rowwise.DequantizeRowwise]:
    bits, trailer = s.pick(_LAYOUTS)
    pack, columns = rowwise.QuantizeRowwise(bits, trailer), _columns(s, bits)
    type_ = TensorType(UINT8, (*(leading or (s.size(WIDTHS),)), pack.layout.row_bytes(columns)))

    def make(shape: tuple[int, ...]) -> Array:
        return pack.evaluate(s.random.standard_normal((*shape[:-1], columns), np.float32))

    return s.operand(type_, make, constant), rowwise.DequantizeRowwise(bits, trailer, s.scheme.dtype)


def dequantize_rowwise(s: Sketch) -> Value:
    packed, unpack = _packed(s, (2, 3) if s.pick((False, False, True)) else None, constant=False)
    return s.add(unpack, packed)


def _offsets(s: Sketch, count: int, closed: bool) -> Value:
    """Where bags of `count` indices start, some of them empty; if `closed`, also where the last one ends."""

    def make(shape: tuple[int, ...]) -> Array:
        inner = np.sort(s.random.integers(0, count + 1, shape[0] - 1 - closed))
        return np.array([0, *inner, *[count] * closed])

    return s.operand(TensorType(s.pick((INT64, INT32)), (s.pick((1, 2, 5)) + closed,)), make, constant=False)


def _pooled(s: Sketch, table: Value, indices: Value) -> Value:
    count, closed, mode = s.least(indices.shape[0]), s.flag(), s.pick(("sum", "sum", "mean", "max"))
    offsets, weights = _offsets(s, count, closed), [s.tensor((count,))] if mode == "sum" and s.flag() else []
    return s.add(ops.EmbeddingBag(mode, closed, s.pick((None, None, 0))), table, indices, offsets, *weights)


def embedding_bag(s: Sketch) -> Value:
    rows = s.pick(WIDTHS)
    shape = rows, s.pick(WIDTHS)
    table = s.weight(shape, groups=True, spread=1) if s.scheme.weight_bits else s.tensor(shape, s.flag())
    return _pooled(s, table, s.indices((s.pick(WIDTHS),), rows))


def lookup(s: Sketch) -> Value:
    rows, count = s.pick(WIDTHS), s.pick(WIDTHS)
    table, unpack = _packed(s, (rows,), s.flag())
    found = s.add(unpack, s.add(ops.Take(), table, s.indices((count,), rows)))
    return _pooled(s, found, s.graph.constant(np.arange(count))) if s.flag() else found
