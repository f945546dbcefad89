"""Pooled embedding lookups."""

from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT64, Array, TensorType, require, shapes_may_match
from delegate_sdk.ops.indexing import checked
from delegate_sdk.ops.registry import common_dtype, register


@register
class EmbeddingBag(Op):
    """The "sum", "mean" or "max" of table[indices] in each bag; an empty bag gives zeros.

    Bag i starts at offsets[i]. The last ends with the indices or, with `include_last_offset`, at the last offset.
    Indices equal to `padding_index` are left out. A sum may have a fourth operand: a weight for each index.
    """

    name = "embedding_bag"
    mode: str = "sum"
    include_last_offset: bool = False
    padding_index: int | None = None

    def infer(
        self, table: TensorType, indices: TensorType, offsets: TensorType, weights: TensorType | None = None
    ) -> TensorType:
        require(self.mode in ("sum", "mean", "max"), "the mode is unknown")
        require((table.rank, indices.rank, offsets.rank) == (2, 1, 1), "it takes a matrix and two vectors")
        require(indices.dtype.kind == offsets.dtype.kind == "i", "indices and offsets are signed integers")
        require(not self.include_last_offset or offsets.shape[0] != 0, "there is no last offset")
        if weights is not None:
            require(self.mode == "sum" and shapes_may_match(weights.shape, indices.shape), "the weights do not fit")
        dtype = common_dtype(table, weights or table, kinds="f")
        return TensorType(dtype, (offsets.shape[0] - int(self.include_last_offset), table.shape[1]))

    def edges(self, offsets: Array, count: int) -> Array:
        """Where each bag starts and the last one ends, once they are known to fit `count` indices."""
        edges = offsets if self.include_last_offset else np.append(offsets, count)
        if offsets.size and (edges[0] != 0 or edges[-1] > count or (edges[1:] < edges[:-1]).any()):
            shown = np.array2string(offsets, threshold=12, separator=", ")
            raise InputError(f"offsets must start at 0, never fall, and stay within the {count} indices; got {shown}")
        return edges if offsets.size else np.zeros(1, offsets.dtype)

    def evaluate(self, table: Array, indices: Array, offsets: Array, weights: Array | None = None) -> Any:
        edges = self.edges(offsets, len(indices))
        used = checked(indices[: edges[-1]], len(table))
        kept = np.arange(len(used)) if self.padding_index is None else np.flatnonzero(used != self.padding_index)
        edges = np.searchsorted(kept, edges)
        rows = table[used[kept]] if weights is None else table[used[kept]] * weights[kept, None]
        counts = np.diff(edges)
        result = np.zeros((len(counts), table.shape[1]))
        pool = np.maximum if self.mode == "max" else np.add
        result[counts > 0] = pool.reduceat(rows, edges[:-1][counts > 0], dtype=FLOAT64)
        return result / np.maximum(counts, 1)[:, None] if self.mode == "mean" else result

    def arithmetic(self, node: Node) -> Dim:
        return node.inputs[1].shape[0] * node.inputs[0].shape[1]
