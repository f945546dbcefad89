"""Pooled embedding lookups."""

from typing import Any

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import FLOAT64, Array, TensorType, require, shapes_may_match
from delegate_sdk.ops.indexing import checked, picks_rows, real_rows
from delegate_sdk.ops.registry import common_dtype, register

BLOCK_ELEMENTS = 1 << 18  # of the rows that are held at once, which no limit on memory counts


@register
class EmbeddingBag(Op):
    """The "sum", "mean" or "max" of table[indices] in each bag; an empty bag gives zeros.

    Bag i starts at offsets[i]. The last ends with the indices or, with `include_last_offset`, at the last offset.
    That offset must be the number of indices, except in a sum without padding, in 32 bits or fewer.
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
        return self._pooled(table, TensorType(table.dtype, table.shape), indices, offsets, weights)

    def kernel(self, node: Node) -> Kernel:
        table, *types = (value.type for value in node.inputs)

        def run(stored: Array, *operands: Array) -> list[Array]:
            return [to_stored(self._pooled(stored, table, *map(to_real, operands, types)), node.output.type)]

        return picks_rows(run)

    def _pooled(
        self, table: Array, type_: TensorType, indices: Array, offsets: Array, weights: Array | None = None
    ) -> Array:
        edges, (height, width) = self.edges(offsets, len(indices)), table.shape
        # PyTorch has no one answer for spare indices: it drops them, pools them, or only counts them.
        may_spare = self.mode == "sum" and self.padding_index is None and type_.dtype != np.float64
        if self.include_last_offset and edges[-1] != len(indices) and not may_spare:
            raise InputError(
                f"the last offset must be the number of indices, {len(indices)}; got {edges[-1]}. Cut the indices there"
            )
        used = checked(indices[: edges[-1]], height)
        kept = np.arange(len(used)) if self.padding_index is None else np.flatnonzero(used != self.padding_index)
        edges = np.searchsorted(kept, edges)
        counts, step = np.diff(edges), max(BLOCK_ELEMENTS // max(width, 1), 1)
        bags = np.flatnonzero(counts)
        starts, result = edges[bags], np.zeros((len(counts), width))
        pool = np.maximum if self.mode == "max" else np.add
        for start in range(0, len(kept), step):
            part = kept[start : start + step]
            rows = real_rows(table, type_, used[part])
            first, end = np.searchsorted(starts, (start, start + step - 1), "right") - (1, 0)
            pooled = pool.reduceat(
                rows if weights is None else rows * weights[part, None],
                np.maximum(starts[first:end] - start, 0),
                dtype=FLOAT64,
            )
            if starts[first] < start:  # this bag began in an earlier block
                pooled[0] = pool(result[bags[first]], pooled[0])
            result[bags[first:end]] = pooled
        return result / np.maximum(counts, 1)[:, None] if self.mode == "mean" else result

    def arithmetic(self, node: Node) -> Dim:
        return node.inputs[1].shape[0] * node.inputs[0].shape[1]
