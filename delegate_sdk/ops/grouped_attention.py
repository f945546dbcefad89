"""Attention over a cache: heads share keys, and each query sees only a run of them."""

from typing import Any

import numpy as np

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Graph, Node, Value
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import (
    BOOL,
    FLOAT32,
    INT8,
    INT64,
    Array,
    TensorType,
    broadcast_shapes,
    is_half,
    require,
    shapes_may_match,
)
from delegate_sdk.ops.attention import Attention
from delegate_sdk.ops.creation import Arange
from delegate_sdk.ops.elementwise import Convert, Where, elementwise
from delegate_sdk.ops.movement import Expand, Reshape
from delegate_sdk.ops.registry import common_dtype, register


def _fits(x: TensorType, *shape: Dim) -> bool:
    return shapes_may_match(broadcast_shapes(shape, x.shape), shape)


@register
class GroupedAttention(Op):
    """`attention` of query[B, H, L, E] to key[B, G, S, E] and value[B, G, S, V], where H / G heads in a row share each.

    The next operands are `start` and `end`, int64 that broadcast to [B, 1, L, 1]. A query sees the keys j with
    start <= j < end; keys that no query sees are not read. Beside a float32 query, keys and values may be 16-bit
    floats, or int8. For int8, their two float32 scales follow, which broadcast to [B, G, S, 1]. A mask may come last.
    """

    name = "grouped_attention"
    scale: float

    def infer(
        self,
        query: TensorType,
        key: TensorType,
        value: TensorType,
        start: TensorType,
        end: TensorType,
        *rest: TensorType,
    ) -> TensorType:
        dtype, stored = common_dtype(query, kinds="f"), common_dtype(key, value)
        require(query.rank == key.rank == value.rank == 4, "queries, keys and values have four axes")
        (batch, heads, queries, width), (_, groups, keys, _) = query.shape, key.shape
        narrow = dtype == FLOAT32 and (is_half(stored) or stored == INT8)
        require(stored == dtype or narrow, "the keys are of the query's dtype, or narrower than its float32")
        require(shapes_may_match(key.shape, (batch, groups, keys, width)), "the keys do not fit the queries")
        require(shapes_may_match(key.shape[:3], value.shape[:3]), "keys and values differ in number")
        require(groups != 0 and not dims.provably_differ(heads % groups, 0), "the groups do not divide the heads")
        require(all(x.dtype == INT64 and _fits(x, batch, 1, queries, 1) for x in (start, end)), "a bound does not fit")
        scales, masks = (rest[:2], rest[2:]) if stored == INT8 else ((), rest)
        require(len(scales) == 2 * (stored == INT8) and len(masks) <= 1, "it has too many or too few operands")
        require(all(x.dtype == FLOAT32 and _fits(x, batch, groups, keys, 1) for x in scales), "a scale does not fit")
        fits = all(x.dtype in (BOOL, dtype) and _fits(x, batch, heads, queries, keys) for x in masks)
        require(fits, "the mask is bool or of the query's dtype, and broadcasts to the scores")
        return TensorType(dtype, (batch, heads, queries, value.shape[3]))

    def kernel(self, node: Node) -> Kernel:
        types = [value.type for value in node.inputs]
        if any(type_.quant for type_ in types):
            return super().kernel(node)

        def run(query: Array, key: Array, value: Array, *rest: Array) -> list[Array]:
            """Leaves the cache as it is stored, so that only the part which is seen gets widened."""
            result = self.evaluate(to_real(query, types[0]), key, value, *map(to_real, rest, types[3:]))
            return [to_stored(result, node.output.type)]

        return run

    def evaluate(self, query: Array, key: Array, value: Array, start: Array, end: Array, *rest: Array) -> Any:
        (batch, heads, queries, _), (_, groups, keys, _) = query.shape, key.shape
        first = int(np.clip(start.min(initial=keys), 0, keys))
        seen = slice(first, int(np.clip(end.max(initial=0), first, keys)))
        scales, masks = (rest[:2], rest[2:]) if key.dtype == INT8 else ((), rest)
        cache = [x[:, :, seen].astype(query.dtype, copy=False) for x in (key, value)]
        for index, scale in enumerate(scales):
            cache[index] = cache[index] * np.broadcast_to(scale, (batch, groups, keys, 1))[:, :, seen]
        positions = np.arange(keys)[seen]
        mask = (start <= positions) & (positions < end)
        for given in (np.broadcast_to(x, (batch, heads, queries, keys))[..., seen] for x in masks):
            mask = mask & given if given.dtype == BOOL else np.where(mask, given, given.dtype.type(-np.inf))

        def by_group(x: Array) -> Array:
            return x.reshape(batch, groups, heads // groups, *x.shape[2:])

        mask = by_group(np.broadcast_to(mask, (batch, heads, queries, len(positions))))
        result = Attention(self.scale).evaluate(by_group(query), cache[0][:, :, None], cache[1][:, :, None], mask)
        return result.reshape(batch, heads, queries, value.shape[3])

    def arithmetic(self, node: Node) -> Dim:
        return Attention(self.scale).arithmetic(node)  # with a full cache

    def expand(self, graph: Graph, *inputs: Value) -> Value | None:
        query, key, value, start, end, *rest = inputs
        (batch, groups, keys, _), heads = key.shape, query.shape[1]

        def for_each_head(x: Value) -> Value:
            x = x if x.dtype == query.dtype else graph.add(Convert(query.dtype), x)
            x = elementwise(graph, "mul", x, rest.pop(0)) if key.dtype == INT8 else x
            if groups == heads:
                return x
            x = graph.add(Reshape((batch, groups, 1, *x.shape[2:])), x)
            x = graph.add(Expand((batch, groups, heads // groups, *x.shape[3:])), x)
            return graph.add(Reshape((batch, heads, *x.shape[3:])), x)

        cache, positions = [for_each_head(key), for_each_head(value)], graph.add(Arange(keys))
        mask = elementwise(
            graph, "and", elementwise(graph, "le", start, positions), elementwise(graph, "lt", positions, end)
        )
        for given in rest:
            if given.dtype == BOOL:
                mask = elementwise(graph, "and", mask, given)
            else:
                mask = graph.add(Where(), mask, given, graph.constant(-np.inf, given.dtype))
        return graph.add(Attention(self.scale), query, *cache, mask)
