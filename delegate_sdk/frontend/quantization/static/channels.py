"""Finds the values whose channels can be scaled freely, because the layers around them can undo it."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.core_ops import NOTHING
from delegate_sdk.frontend.quantization.draft import Draft, dtype_of
from delegate_sdk.frontend.quantization.layers import arguments, is_transposed
from delegate_sdk.frontend.quantization.static.steps import Placement

_GATES = ("sigmoid", "hardsigmoid", "silu", "gelu", "gelu_tanh", "tanh", "hardswish", "softmax")
_NORMS = ("layer_norm", "rms_norm")
# The ATen ops that keep their first operand's numbers in order. Others become the same core ops but do not: a
# channel_shuffle ends in a reshape, and a copy gives its second operand.
_IN_ORDER = (
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as", "expand", "expand_as", "slice"),
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
)


@dataclasses.dataclass
class Group:
    """Dividing the channels of all `values` by any positive numbers, and undoing that in `readers`, changes no result.

    The `writers` do the dividing. If there are none, a multiplication must be added.
    """

    values: dict[Any, int]  # with the axis of channels, counted from the end
    writers: list[Any]
    readers: list[Any]

    @property
    def channels(self) -> int:
        """From a weight, since the values' own sizes may be symbols."""
        given = arguments(self.readers[0])
        shape = _shape(given["weight"])
        return int(shape[0] if is_transposed(self.readers[0]) else shape[1] * given.get("groups", 1))


def _shape(node: Any) -> Any:
    return node.meta["val"].shape


def _same(first: Any, second: Any) -> bool:
    return bool(statically_known_true(first == second))


def _in_place(node: Any, x: Any, axis: int) -> int | None:
    return axis


def _unchanged(node: Any, x: Any, axis: int) -> int | None:
    """Pooling or resizing to the same size, and the like, become no op either."""
    return axis if op_name(node) in _IN_ORDER or len(node.all_input_nodes) == 1 else None


def _in_window(node: Any, x: Any, axis: int) -> int | None:
    """The op's name ends as in max_pool2d."""
    spatial = [int(digit) for digit in op_name(node) if digit.isdigit()]
    return axis if spatial and axis < -spatial[0] else None


def _padded(node: Any, x: Any, axis: int) -> int | None:
    if "pad" not in op_name(node):
        return None
    given = arguments(node)
    return axis if not given.get("value") and len(given.get("pad") or given.get("padding", ())) < -2 * axis else None


def _reshaped(node: Any, x: Any, axis: int) -> int | None:
    if op_name(node) == "select":  # as of a class token
        dropped = node.args[1] % len(_shape(x)) - len(_shape(x))
        return None if dropped == axis else axis + int(dropped > axis)
    if op_name(node) not in _IN_ORDER:
        return None
    size, inner, shape = _shape(x)[axis], math.prod(_shape(x)[axis:]), _shape(node)
    return next(
        (a for a in range(-len(shape), 0) if _same(shape[a], size) and _same(math.prod(shape[a:]), inner)), None
    )


def _permuted(node: Any, x: Any, axis: int) -> int | None:
    rank = len(_shape(x))
    if op_name(node) == "permute":
        return [a % rank for a in node.args[1]].index(axis % rank) - rank
    if op_name(node) != "transpose":
        return None
    first, second = (a % rank - rank for a in node.args[1:])
    return int({first: second, second: first}.get(axis, axis))


def _reduced(node: Any, x: Any, axis: int) -> int | None:
    if op_name(node) != "mean":
        return _in_window(node, x, axis)
    given, rank = arguments(node), len(_shape(x))
    axes = [a % rank - rank for a in given.get("dim") or range(rank)]
    return None if axis in axes else axis + sum(a > axis for a in axes) * (not given["keepdim"])


# For each op with f(s * x) = s * f(x): where its result has the channels of an operand's axis, or None.
_PASSES: dict[str | None, Callable[[Any, Any, int], int | None]] = {
    **dict.fromkeys(("relu", "leaky_relu", "neg", "add", "sub", "mul"), _in_place),
    NOTHING: _unchanged,
    **dict.fromkeys(("max_pool", "avg_pool", "adaptive_avg_pool", "resize"), _in_window),
    "slice": lambda node, x, axis: axis if op_name(node) == "slice" else None,  # `_passed` sees if it drops channels
    "pad": _padded,
    "reshape": _reshaped,
    "permute": _permuted,
    "mean": _reduced,
}


def channel_axis(draft: Draft, layer: Any) -> int:
    """Of its input and of its result."""
    return 1 - int(arguments(layer)["weight"].meta["val"].ndim)


class Channels:
    def __init__(self, draft: Draft, placement: Placement, editable: Callable[[Any], bool]) -> None:
        self._draft, self._op, self._editable = draft, placement.op, editable

    def groups(self) -> Iterator[Group]:
        """Each editable layer is a reader in one."""
        done: set[Any] = set()
        for layer in [node for node in self._draft.graph.nodes if self._editable(node)]:
            if layer not in done:
                x, axis = layer.args[0], channel_axis(self._draft, layer)
                group = self._flood(x, axis) or Group({x: axis}, [], [u for u in x.users if self._reads(u, x, axis)])
                done.update(group.readers)
                yield group

    def _reads(self, node: Any, x: Any, axis: int) -> bool:
        return self._editable(node) and node.args[0] is x and channel_axis(self._draft, node) == axis

    def _writes(self, node: Any, axis: int) -> bool:
        if op_name(node) in _NORMS:
            parts = [arguments(node)["weight"], *filter(None, [arguments(node).get("bias")])]
            return axis == -1 and all(self._draft.stored(part) is not None for part in parts)
        return self._editable(node) and channel_axis(self._draft, node) == axis

    def _carriers(self, node: Any) -> list[Any]:
        """The operands whose scale the result has. Of a product that is one: not the gate."""
        op = self._op(node)
        if op not in _PASSES or not op_name(node):
            return []
        if op not in ("add", "sub", "mul"):
            return [x for x in node.args[:1] if dtype_of(x)]
        tensors = [x for x in node.args[:2] if dtype_of(x)]
        if op_name(node) != op or (op == "mul" and node.args[0] is node.args[1]):
            return []
        if op == "mul":
            return [x for x in tensors if self._op(x) not in _GATES][:1]
        return tensors if len(tensors) == 2 else []

    def _passed(self, node: Any, x: Any, axis: int) -> int | None:
        found = _PASSES[self._op(node)](node, x, axis)
        fits = found is not None and -found <= len(_shape(node)) and _same(_shape(node)[found], _shape(x)[axis])
        return found if fits else None

    def _flood(self, start: Any, axis: int) -> Group | None:
        group, pending = Group({start: axis}, [], []), [start]
        while pending:
            value = pending.pop()
            if (near := self._neighbours(value, group)) is None:
                return None
            for node, found in near:
                if found is None or group.values.get(node, found) != found:
                    return None
                pending += [node] * (node not in group.values)
                group.values[node] = found
        return group

    def _neighbours(self, value: Any, group: Group) -> list[tuple[Any, int | None]] | None:
        """Those to scale with `value`, or None if an op forbids it. Adds its writer and readers to the group."""
        axis, near = group.values[value], []
        if self._writes(value, axis):
            group.writers.append(value)
        elif carriers := self._carriers(value):
            for x in carriers:
                axes = [a for a in range(-len(_shape(x)), 0) if self._passed(value, x, a) == axis]
                near.append((x, axes[0] if axes else None))
        else:
            return None
        for user in value.users:
            if self._reads(user, value, axis):
                group.readers.append(user)
            elif value in self._carriers(user):
                near.append((user, self._passed(user, value, axis)))
            elif op_name(user) not in ("sym_size", "_assert_tensor_metadata"):
                return None
        return near
