"""Where values lie in memory. Slices are views and chunks write straight into their concat, so neither is work."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Graph, Node, Value

_VIEWS = ("slice", "permute", "reshape", "reinterpret")


def _same_storage(a: Value, b: Value) -> bool:
    return (a.dtype, a.quant) == (b.dtype, b.quant) and (a.quant is None or a.quant.per_tensor)


def weight_rows(value: Value) -> tuple[Value, slice] | None:
    """The constant, and those of its rows with their scales, that `value` is."""
    if value.is_constant:
        return value, slice(None)
    node = value.producer
    if node is None or not isinstance(node.op, ops.Slice) or node.op.axis or not node.inputs[0].is_constant:
        return None
    whole, rows = node.inputs[0], node.op.index[0]
    quant = whole.quant
    if quant and not quant.per_tensor:
        quant = quant.with_parameters(quant.scale[rows], quant.zero_point[rows])
    return (whole, rows) if (whole.dtype, quant) == (value.dtype, value.quant) else None


class Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # The nodes that are no work. Saved schedules leave out exactly these, so a change needs a new version.
        self.views: set[Node] = set()
        self.placed: dict[Value, tuple[Value, tuple[slice, ...]]] = {}  # part: (concat, where in it)
        for node in graph.nodes:
            if isinstance(node.op, ops.Concat):
                self._place_parts(node, node.op.axis)
        strided = set(self.placed)
        for node in graph.nodes:
            if node.op.name not in _VIEWS:
                continue
            x = node.inputs[0]
            if not (node.op.name == "reinterpret" or _same_storage(x, node.output) or weight_rows(node.output)):
                continue
            if node.op.name != "reshape" or x not in strided:
                self.views.add(node)
                if x in strided or node.op.name in ("slice", "permute"):
                    strided.add(node.output)

    def _place_parts(self, node: Node, axis: int) -> None:
        if len(set(node.inputs)) < len(node.inputs):
            return
        for part in node.inputs:
            computed = part.producer and part.producer.op.name not in (*_VIEWS, "concat")
            if not computed or part in self.placed or not _same_storage(part, node.output):
                return
        self.views.add(node)
        start = 0
        for part in node.inputs:
            stop = start + part.type.static_shape[axis]
            self.placed[part], start = (node.output, (*[slice(None)] * axis, slice(start, stop))), stop

    def workers(self, value: Value) -> set[Node]:
        """The nodes that write `value`'s memory."""
        found, stack = set(), [value]
        while stack:
            if (node := stack.pop().producer) in self.views:
                stack += node.inputs
            elif node:
                found.add(node)
        return found


class Memory:
    """An array for each value, made when first asked for and used by every call."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._arrays: dict[Value, Array] = {}

    def __getitem__(self, value: Value) -> Array:
        if value not in self._arrays:
            self._arrays[value] = self._make(value)
        return self._arrays[value]

    def _make(self, value: Value) -> Array:
        node = value.producer
        if value.is_constant:
            return value.data
        if value in self._layout.placed:
            whole, index = self._layout.placed[value]
            return self[whole][index]
        if node is None or node not in self._layout.views or node.op.name == "concat":
            return np.empty(value.type.static_shape, value.dtype)
        x = self[node.inputs[0]]
        return x if node.op.name == "reinterpret" else np.asarray(node.op.evaluate(x))
