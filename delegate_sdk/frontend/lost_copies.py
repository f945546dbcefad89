"""Finds the sizes at which an op such as contiguous or reshape stops copying, and a write shows that.

Removing mutation keeps what was a copy at the example's sizes. Eager PyTorch returns a view wherever the strides
allow one: mostly at a size of 1, and also where a slice takes its whole axis.
"""

import itertools
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.aliases import Aliases, Trial, op_name, written_by
from delegate_sdk.frontend.guards import Exclusion

_BLIND = re.compile(r"sym_.*|new_.*|.*_like|_assert_tensor_metadata")  # ops that read no element
_SPLITS = ("split", "chunk", "unbind")


def lost_copies(exported: Any, aliases: Aliases) -> Iterator[Exclusion]:
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    inputs = [placeholders.pop(spec.arg.name) for spec in _user_inputs(exported)]
    axes = list(_dynamic_axes(inputs))
    places = {symbol: (leaf, axis, size) for leaf, axis, symbol, size in reversed(axes)}
    # Later calls read weights and state, and the caller reads the inputs that the model is meant to change.
    lasting = {*placeholders.values(), *aliases.written.intersection(inputs)}
    found: list[Trial] = []
    for extreme in _extremes(exported, axes):
        suspects = {s for copy in _shown_copies(aliases, extreme, lasting) for s in _symbols(copy)} & extreme.keys()
        for count in range(1, len(suspects) + 1):
            for symbols in itertools.combinations([s for s in extreme if s in suspects], count):
                trial = {symbol: extreme[symbol] for symbol in symbols}
                if any(known.items() <= trial.items() for known in found):
                    continue
                if (copy := next(_shown_copies(aliases, trial, lasting), None)) is not None:
                    found.append(trial)
                    yield Exclusion(
                        [(*places[s][:2], int(places[s][2].subs(s, n))) for s, n in trial.items()],
                        f"otherwise {copy.name} makes no copy, and a write in place reaches a tensor that is read "
                        f"later; follow {op_name(copy)} with clone(), or export a method for that size",
                    )


def _user_inputs(exported: Any) -> list[Any]:
    return [spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]


def _dynamic_axes(inputs: list[Any]) -> Iterator[tuple[int, int, Any, Any]]:
    """(input, axis, symbol, size), for each size that one symbol fixes."""
    for leaf, node in enumerate(inputs):
        example = node.meta.get("val")
        for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else [example]):
            if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1:
                yield leaf, axis, next(iter(symbols)), size.node.expr


def _extremes(exported: Any, axes: list[tuple[int, int, Any, Any]]) -> list[Trial]:
    """All symbols at once, since each further size of 1 only turns more copies into views."""
    ones = {symbol: 1 for _, _, symbol, _ in axes}
    zeros = {symbol: 0 for _, _, symbol, size in axes if size.subs(symbol, 0) == 1}
    ranges = {str(symbol): bounds for symbol, bounds in exported.range_constraints.items()}
    bounds = {symbol: ranges[str(symbol)] for symbol in ones if str(symbol) in ranges}
    least = {symbol: max(int(b.lower), 2) for symbol, b in bounds.items() if isinstance(b.lower, sympy.Integer)}
    most = {symbol: int(b.upper) for symbol, b in bounds.items() if isinstance(b.upper, sympy.Integer)}
    return [trial for trial in (ones, zeros and ones | zeros, least, most) if trial]


def _symbols(copy: Any) -> set[Any]:
    """Those that decide whether the node copies. An operand's strides hold the sizes of what it was cut from."""
    examples = pytree.tree_leaves([node.meta.get("val") for node in (copy, *copy.all_input_nodes)])
    return set(free_symbols([x for x in examples if isinstance(x, torch.Tensor | torch.SymInt)]))


def _shown_copies(aliases: Aliases, trial: Trial, lasting: set[Any]) -> Iterator[Any]:
    """The copies that are views at these sizes, and that stand between a write and a later read."""
    there, order = aliases.at(trial), {node: index for index, node in enumerate(aliases.nodes)}
    sharers: dict[Any, list[Any]] = {}
    for node in there.shared():
        sharers.setdefault(there.chain(node)[-1], []).append(node)
    for (write, before), (_, chain) in zip(aliases.writes, there.writes, strict=True):
        for node in sharers[chain[-1]]:
            owner, other = aliases.chain(node)[-1], there.chain(node)
            if owner is before[-1] or order[owner] > order[write] or _apart(chain, other):
                continue
            if node in lasting or any(order.get(x, -1) > order[write] and _reads(aliases, x, node) for x in node.users):
                between = [x for x in (*chain, *other) if (x in chain) != (x in other)]
                yield from (_maker(x) for x in between if aliases.chain(x) == [x])


def _maker(node: Any) -> Any:
    return node.args[0] if node.target is operator.getitem else node


def _reads(aliases: Aliases, user: Any, node: Any) -> bool:
    if _BLIND.fullmatch(op_name(user)):
        return False
    if user.op == "output":
        return user is aliases.nodes[-1]  # a region's results are read by the nodes that stand for them
    return bool(written_by(user)) or node not in aliases.chain(user)  # a view's own readers are counted


def _apart(first: list[Any], second: list[Any]) -> bool:
    """Whether two chains of views go through different parts of one tensor, whatever its size."""
    parts = [_part(next((x for x in reversed(a) if x not in b), None)) for a, b in ((first, second), (second, first))]
    (cut, start, stop), (other_cut, other_start, other_stop) = parts
    return cut is not None and cut == other_cut and (stop <= other_start or other_stop <= start)


def _part(view: Any) -> tuple[Any, float, float]:
    """How the view cuts its operand, and from where to where."""
    match view and op_name(_maker(view)), view and list(view.args):
        case str(name), [whole, int(index)] if view.target is operator.getitem and any(s in name for s in _SPLITS):
            return whole, index, index + 1
        case "select", [_, int(axis), int(index)] if index >= 0:
            return axis, index, index + 1
        case "slice", [_, int(axis), int() | None as start, int(stop), *_] if min(start or 0, stop) >= 0:
            return axis, start or 0, stop
    return None, 0, math.inf
