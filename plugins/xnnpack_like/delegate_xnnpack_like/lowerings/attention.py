"""Attention, as one kernel that reads its operands through their strides."""

import math
from typing import Any

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node
from delegate_xnnpack_like.builder import Builder, blocks, round_up
from delegate_xnnpack_like.engine import TYPES
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import Lowering, lowers, not_real, unless
from delegate_xnnpack_like.views import View

_LEAST_QUERIES = 96  # each task packs its head's keys and values again


@lowers("attention")
def lower_attention(node: Node) -> Lowering | Decline:
    op = node.op
    assert isinstance(op, ops.Attention)

    def lower(b: Builder, chain: Chain) -> View:
        *stack, queries, value_width = node.output.type.static_shape
        keys, width = node.inputs[1].type.static_shape[-2:]
        batch, heads = math.prod(stack[:-1]), math.prod(stack[-1:])
        arguments: dict[str, Any] = {}
        for name, value in zip(("query", "key", "value", "mask"), node.inputs, strict=False):
            view = floats(b, value)
            if name == "mask":
                view = view.broadcast((*view.shape[:-1], keys))
                arguments["mask_type"] = TYPES[view.dtype]
            view, matrix = b.rows(view, view.shape), (queries, keys) if name == "mask" else view.shape[-2:]
            view = b.rows(view.broadcast((*stack, *matrix)), (batch, heads, *matrix))
            arguments |= {name: view, f"{name}_strides": view.strides[:3]}
        out = b.new(FLOAT32, (batch, heads, queries, value_width), (0, 2, 1, 3))
        wanted = b.pieces(batch * heads * queries * keys * (width + value_width) / 8)
        run = 4 * b.isa.tile_rows
        block = round_up(blocks(queries, max(min(blocks(wanted, batch * heads), queries // _LEAST_QUERIES), 1)), run)
        scratch = 4 * round_up(keys, b.isa.panel) * (run + width + round_up(value_width, b.isa.panel))
        b.call(
            "attention", batch * heads * blocks(queries, block), scratch, out=out, heads=heads, queries=queries,
            keys=keys, width=width, value_width=value_width, block=block, causal=op.causal, scale=op.scale, **arguments,
        )  # fmt: skip
        return stored(b, out, node.output.type)

    return unless(not_real(*(value for value in (*node.inputs, node.output) if value.dtype.kind != "b")), lower)
