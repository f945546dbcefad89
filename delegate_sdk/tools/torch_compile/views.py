"""Leaves the views at the end of an ATen graph to PyTorch.

AOTAutograd rebuilds aliases from the strides and offsets of what a graph returns, so those must be PyTorch's own.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from delegate_sdk.errors import UnsupportedError


def _is_free(node: Any) -> bool:
    """Whether it reads no tensor's elements."""
    if node.op != "call_function":
        return True
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float):
        return node.target is not torch.ops.aten._local_scalar_dense.default
    return bool(getattr(node.target, "is_view", False))


def _hint(size: Any) -> int:
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


class Split:
    """`core` is the graph's computing part, and `finish` turns its results into the graph's."""

    def __init__(self, module: Any) -> None:
        self._module, self._inputs = module, module.graph.find_nodes(op="placeholder")
        output = module.graph.output_node()
        needed = set(output.all_input_nodes)
        for node in reversed(module.graph.nodes):
            if node in needed and _is_free(node):
                needed.update(node.all_input_nodes)
        self._tail = [n for n in module.graph.nodes if n in needed and _is_free(n) and n.op != "placeholder"]
        self.results = [n for n in module.graph.nodes if n in needed and not _is_free(n)]
        self._orders = [self._order(node) for node in self.results]
        graph, twins = torch.fx.Graph(), dict[Any, Any]()
        graph.graph_copy(module.graph, twins)
        graph.output(tuple(twins[node] for node in self.results))
        self.core = torch.fx.GraphModule(module, graph)
        graph.eliminate_dead_code()
        self.core.recompile()

    def _order(self, node: Any) -> list[int] | None:
        """The axes from outermost to innermost, if PyTorch would not give a contiguous tensor."""
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            return None
        shape, strides = [*map(_hint, example.shape)], [*map(_hint, example.stride())]
        like, order = torch.empty_strided(shape, strides, device="meta"), memory_order(strides)
        irregular = not like.permute(order).is_contiguous() or _hint(example.storage_offset())
        if irregular and any(user in self._tail for user in node.users):
            raise UnsupportedError(f"the model returns a view of {node.name}, which has gaps in memory; clone it first")
        return None if like.is_contiguous() else order

    def finish(self, args: Sequence[Any], results: Sequence[Any]) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        for node, order, result in zip(self.results, self._orders, results, strict=True):
            values[node] = (
                torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result) if order else result
            )
        for node in self._tail:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._module)
            else:
                operands, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*operands, **keywords)
        return list(map_arg(self._module.graph.output_node().args[0], values.__getitem__))
