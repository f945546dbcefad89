"""Proves that an attention mask keeps a run of keys for each query, and finds the run's ends."""

from typing import NamedTuple

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Dim, Graph, Node, Value
from delegate_sdk.ir.types import BOOL, INT64

_DEPTH = 12
_FAR = 1 << 48  # past any key; terms are held within it, so that their sums cannot overflow
# For `j OP x`, where j is the key's position: whether x bounds the start, and what to add to it.
_BOUNDS = {"ge": (True, 0), "gt": (True, 1), "lt": (False, 0), "le": (False, 1)}
_MIRRORED = {"ge": "le", "gt": "lt", "lt": "gt", "le": "ge"}
_NEGATED = {"ge": "lt", "gt": "le", "lt": "ge", "le": "gt"}


class Terms(NamedTuple):
    """A mask keeps key j where j >= each of `starts`, j < each of `ends`, and each of `masks` keeps it."""

    starts: tuple[Value, ...] = ()
    ends: tuple[Value, ...] = ()
    masks: tuple[Value, ...] = ()

    def also(self, other: "Terms") -> "Terms":
        return Terms(self.starts + other.starts, self.ends + other.ends, self.masks + other.masks)


def _only_broadcasts(node: Node) -> bool:
    """Whether a reader that broadcasts could take the node's operand in place of its result."""
    old, new = node.inputs[0].shape if node.inputs else (), node.output.shape
    pads = node.op.name == "reshape" and (1,) * (len(new) - len(old)) + old == new
    return (pads or node.op.name == "expand") and not node.output.quant and not node.inputs[0].quant


class MaskReader:
    """It adds nodes to the graph as it goes; those that are left unused are the caller's to prune."""

    def __init__(self, graph: Graph, keys: Dim) -> None:
        self._graph, self._keys = graph, keys

    def terms(self, mask: Value) -> Terms:
        if mask.dtype == BOOL:
            return self._terms(mask, False, _DEPTH)
        if choice := _unbroadcast(mask).made_by("where"):  # only minus infinity blocks: a lesser fill leaves a weight
            condition, *fills = choice.inputs
            for negated, numbers in ((False, (0, -np.inf)), (True, (-np.inf, 0))):
                if all(map(_is_all, fills, numbers)):
                    return self._terms(condition, negated, _DEPTH)
        return Terms(masks=(mask,))

    def _terms(self, mask: Value, negated: bool, depth: int) -> Terms:
        """Of a bool mask, or of its negation."""
        mask = _unbroadcast(mask)
        node, found = mask.producer if depth else None, None
        if _is_all(mask, not negated):
            return Terms()
        if mask.is_constant:
            found = self._runs(mask, negated)
        elif node and node.op.name == "not":
            found = self._terms(node.inputs[0], not negated, depth - 1)
        elif node and node.op.name == ("or" if negated else "and"):
            first, second = (self._terms(operand, negated, depth - 1) for operand in node.inputs)
            found = first.also(second)
        elif node and node.op.name in _BOUNDS:
            found = self._compared(node, _NEGATED[node.op.name] if negated else node.op.name)
        elif node and _keeps_rows(node):
            found = self._moved(node, self._terms(node.inputs[0], negated, depth - 1))
        if found is None:
            return Terms(masks=(ops.elementwise(self._graph, "not", mask) if negated else mask,))
        return found

    def _runs(self, mask: Value, negated: bool) -> Terms | None:
        if mask.shape[-1:] != (self._keys,) or not mask.type.size:
            return None
        kept = mask.data != negated
        starts, counts = kept.argmax(-1, keepdims=True), kept.sum(-1, keepdims=True)
        ends = np.where(counts, kept.shape[-1] - kept[..., ::-1].argmax(-1, keepdims=True), 0)
        if (ends - starts != counts).any():
            return None
        return Terms((self._graph.constant(starts, INT64),), (self._graph.constant(ends, INT64),))

    def _moved(self, node: Node, inner: Terms) -> Terms | None:
        """Where a node picks or rearranges a mask's rows, the same of their bounds."""
        if inner.masks:
            return None
        op = ops.Reshape((*node.output.shape[:-1], 1)) if node.op.name == "reshape" else node.op

        def move(bound: Value) -> Value:
            rows = self._graph.add(ops.Expand((*node.inputs[0].shape[:-1], 1)), bound)
            return self._graph.add(op, rows, *node.inputs[1:])

        return Terms((*map(move, inner.starts),), (*map(move, inner.ends),))

    def _compared(self, node: Node, relation: str) -> Terms | None:
        left, right = (self._linear(operand, _DEPTH) for operand in node.inputs)
        if left is None or right is None or abs(slope := left[0] - right[0]) != 1:
            return None
        if slope < 0:
            left, right, relation = right, left, _MIRRORED[relation]
        is_start, past = _BOUNDS[relation]
        bound = self._sum("sub", right[1], self._sum("sub", left[1], self._graph.constant(past, INT64)))
        return Terms(starts=(bound,)) if is_start else Terms(ends=(bound,))

    def _linear(self, x: Value, depth: int) -> tuple[int, Value] | None:
        """(a, b) such that x is a * j + b, where b is the same for every key."""
        x = _unbroadcast(x)
        node = x.producer if depth else None
        if x.dtype != INT64 or x.quant:
            return None
        if x.shape[-1:] in ((), (1,)):
            return 0, self._near(x)
        if x.shape[-1] != self._keys or not x.type.size:
            return None
        if x.is_constant:
            offsets = x.data - np.arange(x.data.shape[-1])
            return (
                (1, self._near(self._graph.constant(offsets[..., :1]))) if (offsets == offsets[..., :1]).all() else None
            )
        if node and node.op.name == "arange":
            return 1, self._graph.constant(0, INT64)
        if node and node.op.name in ("add", "sub"):
            left, right = (self._linear(operand, depth - 1) for operand in node.inputs)
            if left and right:
                slope = left[0] + (right[0] if node.op.name == "add" else -right[0])
                return slope, self._sum(node.op.name, left[1], right[1])
        return None

    def _near(self, x: Value) -> Value:
        if x.is_constant:
            return self._graph.constant(np.clip(x.data, -_FAR, _FAR), INT64)
        return ops.elementwise(self._graph, "minimum", ops.elementwise(self._graph, "maximum", x, -_FAR), _FAR)

    def _sum(self, name: str, a: Value, b: Value) -> Value:
        return a if _is_all(b, 0) else ops.elementwise(self._graph, name, a, b)


def _unbroadcast(x: Value) -> Value:
    while x.producer and _only_broadcasts(x.producer):
        x = x.producer.inputs[0]
    return x


def _is_all(x: Value, number: float) -> bool:
    x = _unbroadcast(x)
    return x.is_constant and not x.quant and bool((x.data == number).all())


def _keeps_rows(node: Node) -> bool:
    """Whether each row of the result, along its last axis, is a whole row of the first operand."""
    if node.op.name not in ("reshape", "take", "slice", "index") or node.inputs[0].shape[-1:] != node.output.shape[-1:]:
        return False
    last_touched = len(node.inputs) - 2 if node.op.name == "index" else node.op.attributes.get("axis", -1)
    return bool(last_touched < node.inputs[0].type.rank - 1)
