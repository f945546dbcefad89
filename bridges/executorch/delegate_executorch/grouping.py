"""Groups the nodes that are not left to ExecuTorch into regions, and decides what crosses their edges."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from delegate_executorch.programs import Region, op_name, weights_of, writes_of

# Views may lie between a layer and its dequantize or its quantize, and clamps before the quantize.
_VIEWS = ("view_copy", "permute_copy", "expand_copy", "squeeze_copy", "unsqueeze_copy")
_CLAMPS = ("relu", "hardtanh", "clamp")


def is_dequantize(node: Any) -> bool:
    return op_name(node).startswith("dequantize_")


def _is_dequantized(node: Any) -> bool:
    return is_dequantize(node) or (op_name(node) in _VIEWS and _is_dequantized(node.args[0]))


def _is_quantize(node: Any) -> bool:
    return op_name(node).startswith("quantize_")


def _is_number(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def _can_be_input(node: Any) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) or (isinstance(value, torch.SymInt) and not value.node.expr.is_number)


def _objection(node: Any) -> str | None:
    """Why no region can hold the node, whatever the backends take. It is "" if there is nothing to tell."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "" if node.target.name() == "executorch_call_delegate" else "branches and loops are not delegated"
    if node.meta.get("val") is None and op_name(node) != "_assert_tensor_metadata" and not node.users:
        return ""
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if free_unbacked_symbols([x for x in values if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat)]):
        return "it has a size or a number that depends on the data"
    return None


class Grouping:
    """`taken` only shrinks. `reasons` says why nodes left it, unless they only went along with another."""

    def __init__(self, program: Any, shared: Collection[str], own_state: bool) -> None:
        """`shared` names the buffers that must stay with ExecuTorch."""
        self.graph, self.own_state, self.writes = program.graph, own_state, writes_of(program)
        buffers = program.graph_signature.inputs_to_buffers
        self.weights = {node: x for node, x in weights_of(program).items() if buffers.get(node.name) not in shared}
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        self.taken, self.reasons = set(calls), dict[Any, str]()

        fixed = self.weights.keys() - self.writes.keys()  # by the weights and the sizes
        for node in calls:
            if _is_number(node) or fixed.issuperset(node.all_input_nodes):
                fixed.add(node)
        # These belong with their users: a weight must be a constant there, and a dequantize is then implicit.
        self.followers = {node for node in calls if node.users and (node in fixed or _is_dequantized(node))}
        for node in calls:
            if (reason := _objection(node)) is not None:
                self.leave(node, reason)

    def leave(self, node: Any, reason: str = "") -> None:
        """Leaves a node to ExecuTorch, with what cannot be parted from it."""
        if node not in self.taken:
            return
        self.taken.remove(node)
        if reason:
            self.reasons[node] = reason
        items = [user for user in node.users if user.target is operator.getitem]
        for other in [node.args[0]] if node.target is operator.getitem else items:
            self.leave(other)
        if any(map(_is_dequantized, node.all_input_nodes)):
            for other in [other for result in items or [node] for other in _up_to_quantize(result)]:
                self.leave(other)

    def regions(self) -> list[Region]:
        """As few as dependencies allow."""
        while True:
            count, levels = len(self.taken), self._levels()
            for node in [node for node in reversed(self.graph.nodes) if node in self.taken]:
                self._check_edges(node, levels)
            if len(self.taken) == count:
                break
        groups: dict[int, list[Any]] = {}
        for node in self.graph.nodes:
            if node in self.taken:
                groups.setdefault(levels[node], []).append(node)
        return [self._region(groups[level]) for level in sorted(groups)]

    def _levels(self) -> dict[Any, int]:
        """Region 0 runs, then ExecuTorch's nodes of level 0, then region 1, and so on. Those of level -1 run first."""
        levels: dict[Any, int] = {}
        for node in self.graph.nodes:
            is_ours = node in self.taken
            after = (levels[x] + (is_ours and x not in self.taken) for x in node.all_input_nodes)
            levels[node] = max(after, default=0 if is_ours else -1)
        for node in reversed(self.graph.nodes):
            if node in self.taken and node in self.followers:
                levels[node] = min(levels[user] for user in node.users)
        for node in self.graph.nodes:
            if node in self.taken and node.target is operator.getitem:
                levels[node] = levels[node.args[0]]
        return levels

    def _check_edges(self, node: Any, levels: dict[Any, int]) -> None:
        def is_beside(other: Any) -> bool:
            return other in self.taken and levels[other] == levels[node]

        is_needless = node in self.followers and not any(x in self.taken or x.op == "output" for x in node.users)
        if _is_quantize(node) or is_dequantize(node):  # alone, it is better off with its layer
            is_needless |= not any(map(is_beside, (node.args[0], *node.users)))
        if is_needless or (_is_number(node) and not all(map(is_beside, node.users))):
            self.leave(node)
        elif operand := next((x for x in node.all_input_nodes if x not in self.taken and not _can_be_input(x)), None):
            self.leave(node, f"it reads {operand.name}, which is neither a tensor nor a size that varies")

    def _region(self, nodes: list[Any]) -> Region:
        inside = set(nodes)
        read = [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)]
        writes = {x: self.writes[x] for x in read if self._can_hold_state(x, inside)}
        weights = {x: self.weights[x] for x in read if x in writes or self._can_hold_weight(x, inside)}
        outputs = [node for node in nodes if not inside.issuperset(node.users) and node not in writes.values()]
        return Region(nodes, [x for x in read if x not in weights], outputs, weights, writes)

    def _can_hold_weight(self, node: Any, inside: set[Any]) -> bool:
        if node not in self.weights or node in self.writes:
            return False
        # ExecuTorch copies a weight that others read too, but misses a use within a list.
        return inside.issuperset(node.users) or all(
            user.op != "output" and any(x is node for x in (*user.args, *user.kwargs.values())) for user in node.users
        )

    def _can_hold_state(self, node: Any, inside: set[Any]) -> bool:
        """If nothing outside sees the buffer, or its new value."""
        if not self.own_state or node not in self.weights or self.writes.get(node) not in inside:
            return False
        new, output = self.writes[node], self.graph.output_node()
        return inside.issuperset({*node.users, *(new.users.keys() - {output})}) and output.args[0].count(new) == 1


def _up_to_quantize(node: Any) -> Iterator[Any]:
    """The quantize of a node's result, and the clamps and views before it."""
    for user in node.users:
        if _is_quantize(user):
            yield user
        elif op_name(user) in (*_CLAMPS, *_VIEWS) and len(node.users) == 1 and (rest := [*_up_to_quantize(user)]):
            yield from (user, *rest)
