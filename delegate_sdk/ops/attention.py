"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Graph, Node, Value
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import BOOL, Array, TensorType, broadcast_shapes, require, shapes_may_match
from delegate_sdk.ops.blocks import blocks
from delegate_sdk.ops.creation import Arange
from delegate_sdk.ops.elementwise import Where, elementwise
from delegate_sdk.ops.linear import MatMul
from delegate_sdk.ops.movement import Permute, Reshape
from delegate_sdk.ops.reduction import Softmax, reduce
from delegate_sdk.ops.registry import common_dtype, register

BLOCK_SCORES = 1 << 18  # held at once; all of them would be quadratic in the tokens, and no limit on memory counts them


@register
class Attention(Op):
    """softmax(scale * query[..., L, E] key[..., S, E]^T + mask) value[..., S, V]; leading axes broadcast.

    The mask is optional; a bool one keeps where true. `causal` keeps key j for query i where j <= i.
    A query that may see no key gives zeros.
    """

    name = "attention"
    scale: float
    causal: bool = False

    def infer(
        self, query: TensorType, key: TensorType, value: TensorType, mask: TensorType | None = None
    ) -> TensorType:
        dtype = common_dtype(query, key, value, kinds="f")
        require(min(query.rank, key.rank, value.rank) >= 2, "the operands are matrices")
        require(not dims.provably_differ(query.shape[-1], key.shape[-1]), "queries and keys differ in width")
        require(not dims.provably_differ(key.shape[-2], value.shape[-2]), "keys and values differ in number")
        batch = broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        if mask is not None:
            scores = (*batch, query.shape[-2], key.shape[-2])
            require(mask.dtype in (BOOL, dtype), "the mask is bool, or of the query's dtype")
            require(shapes_may_match(broadcast_shapes(scores, mask.shape), scores), "the mask does not fit")
        return TensorType(dtype, (*batch, query.shape[-2], value.shape[-1]))

    def evaluate(self, query: Array, key: Array, value: Array, mask: Array | None = None) -> Any:
        batch = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        queries, keys = (*batch, query.shape[-2]), key.shape[-2]
        if math.prod(queries) * keys <= BLOCK_SCORES:
            return self._attend(query, key, value, mask, 0)
        query, key, value = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (query, key, value))
        mask = None if mask is None else np.broadcast_to(mask, (*queries, keys))
        result = np.empty((*queries, value.shape[-1]), query.dtype)
        for block in blocks(queries, max(BLOCK_SCORES // keys, 1)):
            heads, visible = block[:-1], None if mask is None else mask[block]
            result[block] = self._attend(query[block], key[heads], value[heads], visible, block[-1].start)
        return result

    def _attend(self, query: Array, key: Array, value: Array, mask: Array | None, first_query: int) -> Any:
        scores = query @ key.swapaxes(-1, -2)
        scores *= self.scale
        if mask is not None:
            keep, block = scores.dtype.type(0), scores.dtype.type(-np.inf)
            scores = scores + (np.where(mask, keep, block) if mask.dtype == BOOL else mask)
        if self.causal:
            np.copyto(scores, -np.inf, where=~np.tri(query.shape[-2], key.shape[-2], first_query, BOOL))
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        scores -= np.where(peak == -np.inf, 0, peak)
        powers = np.exp(scores, out=scores)
        total = powers.sum(-1, keepdims=True)
        powers /= np.where(total == 0, 1, total)
        return powers @ value

    def arithmetic(self, node: Node) -> Dim:
        query, key, value = node.inputs[:3]
        return 2 * dims.product(node.output.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        query, key, value, *masks = inputs
        if key.shape[-2] == 0:
            return None
        last = key.type.rank - 1
        transposed = graph.add(Permute((*range(last - 1), last, last - 1)), key)
        scores = elementwise(graph, "mul", graph.add(MatMul(), query, transposed), self.scale)
        zero, blocked = (graph.constant(number, scores.dtype) for number in (0, -math.inf))
        for mask in masks:
            scores = elementwise(
                graph, "add", scores, graph.add(Where(), mask, zero, blocked) if mask.dtype == BOOL else mask
            )
        if self.causal:
            rows = graph.add(Reshape((query.shape[-2], 1)), graph.add(Arange(query.shape[-2])))
            scores = graph.add(
                Where(), elementwise(graph, "le", graph.add(Arange(key.shape[-2])), rows), scores, blocked
            )
        axis = scores.type.rank - 1
        weights = graph.add(Softmax(axis), scores)
        if masks:
            blind = elementwise(graph, "eq", reduce(graph, "max", scores, (axis,)), blocked)
            weights = graph.add(Where(), blind, zero, weights)
        return graph.add(MatMul(), weights, value)
