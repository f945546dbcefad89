"""Gives each value of a graph a place in one block of memory."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from delegate_sdk.ir import Graph, Node, Value, dims
from delegate_sdk.ir.types import require


class MemoryPlan(NamedTuple):
    offsets: dict[Value, int]  # in bytes; constants have none
    size: int


@dataclasses.dataclass(eq=False)
class _Block:
    """Memory that values share, from one node's position to another's, both included."""

    size: int
    first: int
    last: int


def _is_elementwise(node: Node) -> bool:
    return node.op.elementwise


def plan_memory(
    graph: Graph, alignment: int = 16, *, in_place: Callable[[Node], bool] = _is_elementwise, edges: bool = True
) -> MemoryPlan:
    """For running the nodes in order. Values that are never needed at the same time share memory.

    A reshape that does not requantize has its operand's offset. A node that is `in_place` may get the offset of an
    operand of its shape and width that nothing reads later. With `edges`, inputs and outputs get places too, and an
    input may be overwritten. A size that varies counts at its upper bound, and raises GraphError if it has none.
    """
    require(isinstance(alignment, int) and alignment > 0, f"the alignment is a positive integer, not {alignment!r}")
    outside = set() if edges else {*graph.inputs, *graph.outputs}
    blocks = _lifetimes(graph, alignment, outside)
    for position, node in enumerate(graph.nodes):
        if (result := blocks.get(node.output)) and result.first == position and in_place(node):
            alike = (x for x in node.inputs if (x.shape, x.dtype.itemsize) == _form(node.output) and x in blocks)
            if spent := next((blocks[x] for x in alike if blocks[x].last == position), None):
                spent.last = result.last
                blocks.update((value, spent) for value in _views(node.output) if blocks.get(value) is result)
    distinct = list(dict.fromkeys(blocks.values()))
    # Neither order is always the better.
    by_size, by_area = lambda b: -b.size, lambda b: -b.size * (b.last - b.first + 1)
    size, offsets = min((_placed(sorted(distinct, key=key)) for key in (by_size, by_area)), key=lambda plan: plan[0])
    return MemoryPlan({value: offsets[block] for value, block in blocks.items()}, size)


def _form(value: Value) -> tuple[object, int]:
    return value.shape, value.dtype.itemsize


def _is_view(node: Node) -> bool:
    same_codes = node.op.name == "reshape" and node.inputs[0].type.with_shape(()) == node.output.type.with_shape(())
    return same_codes or node.op.name == "reinterpret"


def _views(value: Value) -> list[Value]:
    return [value, *(view for user in value.users if _is_view(user) for view in _views(user.output))]


def _lifetimes(graph: Graph, alignment: int, outside: set[Value]) -> dict[Value, _Block]:
    def new(value: Value, position: int) -> _Block:
        most = dims.bounds(value.type.nbytes)[1]
        require(math.isfinite(most), f"the size of {value} has no upper bound; give its dimensions a max")
        return _Block(-(-int(most) // alignment) * alignment, position, position)

    blocks = {value: new(value, -1) for value in graph.inputs if value not in outside}
    for position, node in enumerate(graph.nodes):
        for block in filter(None, map(blocks.get, node.inputs)):
            block.last = position
        viewed = blocks.get(node.inputs[0]) if _is_view(node) else None
        blocks.update((value, viewed or new(value, position)) for value in node.outputs if value not in outside)
    for block in filter(None, map(blocks.get, graph.outputs)):
        block.last = len(graph.nodes)
    return blocks


def _placed(blocks: Iterable[_Block]) -> tuple[int, dict[_Block, int]]:
    """Each in turn, as low as those that it meets allow."""
    offsets: dict[_Block, int] = {}
    for block in blocks:
        offset = 0
        for start, size in sorted(
            (at, b.size) for b, at in offsets.items() if b.first <= block.last and block.first <= b.last
        ):
            if offset + block.size <= start:
                break
            offset = max(offset, start + size)
        offsets[block] = offset
    return max((at + block.size for block, at in offsets.items()), default=0), offsets
