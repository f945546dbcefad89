"""Layers that a scheme takes only when `include` names them, and whose ops have several results or weights."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import Draft, dtype_of
from delegate_sdk.frontend.quantization.dynamic import rounded_rows
from delegate_sdk.frontend.quantization.layers import arguments, fold_computed_weight, is_weight, layer_kind
from delegate_sdk.frontend.quantization.weights import Weights

aten = torch.ops.aten
KINDS = ("embedding", "embedding_bag", "recurrent", "experts")
_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_BAGS = ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_INPUT_BITS = 7  # of a recurrent layer, as in PyTorch's own: x86 without VNNI sums such codes a third faster


def checked_kinds(include: Sequence[str]) -> tuple[str, ...]:
    listed = isinstance(include, Collection) and not isinstance(include, str)
    if not listed or not all(isinstance(kind, str) and kind in KINDS for kind in include):
        raise DelegateError(f"include must be a list of some of {', '.join(map(repr, KINDS))}, not {include!r}")
    return tuple(include)


def kind_and_weights(node: Any) -> tuple[str | None, Sequence[Any]]:
    name = op_name(node)
    if name in _BAGS:
        return "embedding_bag", node.args[:1]
    if name in _CELLS and node.target._overloadname == "input":
        return "recurrent", [x for x in arguments(node)["params"] if x.meta["val"].ndim == 2]
    if name.removesuffix("_cell") in _CELLS and name.endswith("_cell"):
        return "recurrent", node.args[2:4]
    if str(node.target) in _GROUPED and [x.meta["val"].ndim for x in node.args[:2]] == [2, 3]:
        return "experts", node.args[1:2]
    return None, ()


def optional_layers(draft: Draft, include: Sequence[str]) -> dict[Any, str]:
    """Each layer that `include` could name, with its kind."""
    found = {}
    for node in list(draft.graph.nodes):
        kind, weights = kind_and_weights(node)
        for weight in weights if kind in include else ():
            fold_computed_weight(draft, weight)
        if kind and all(is_weight(draft, weight) for weight in kind_and_weights(node)[1]):
            found[node] = kind
        elif layer_kind(draft, node) == "take":
            found[node] = "embedding"
    return found


class IncludedLayers:
    """Quantizes one layer at a time, to compute in float32. `rounds_inputs` is for those of recurrent layers."""

    def __init__(self, draft: Draft, weights: Weights, rounds_inputs: bool) -> None:
        self._draft, self._weights, self._rounds_inputs = draft, weights, rounds_inputs

    def quantize(self, node: Any, kind: str) -> None:
        ways: dict[str, Callable[[Any], None]] = {"embedding_bag": self._bags, "experts": self._experts}
        ways.get(kind, self._cell if op_name(node).endswith("_cell") else self._layers)(node)

    def _wide(self, user: Any, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [self._wide(user, item) for item in x]
        return x if dtype_of(x) in (None, torch.float32) else self._draft.cast(user, x, torch.float32)

    def _input(self, user: Any, x: Any, weight: Any) -> Any:
        x, width = self._wide(user, x), int(weight.meta["val"].shape[1])
        return rounded_rows(self._draft, user, x, width, bits=_INPUT_BITS) if self._rounds_inputs else x

    def _parameter(self, user: Any, x: Any) -> Any:
        is_matrix = x is not None and x.meta["val"].ndim == 2
        return self._weights.rounded(user, self._draft.stored(x)) if is_matrix else self._wide(user, x)

    def _parts(self, user: Any, call: Any) -> list[Any]:
        example = call.meta["val"]
        if isinstance(example, torch.Tensor):
            return [call]
        return [self._draft.call(user, operator.getitem, call, index) for index in range(len(example))]

    def _replace(self, node: Any, results: Sequence[Any]) -> None:
        single = isinstance(node.meta["val"], torch.Tensor)
        for old, new in [(node, results[0])] if single else [(user, results[user.args[1]]) for user in node.users]:
            old.replace_all_uses_with(
                new if dtype_of(new) == dtype_of(old) else self._draft.cast(node, new, dtype_of(old))
            )
        for old in [*node.users, node]:
            self._draft.graph.erase_node(old)

    def _bags(self, node: Any) -> None:
        given = arguments(node)
        given["weight"] = self._parameter(node, given["weight"])
        given["per_sample_weights"] = self._wide(node, given["per_sample_weights"])
        pooled, *others = node.meta["val"]
        call = self._draft.call_giving((_like(pooled), *others), node, node.target, *given.values())
        self._replace(node, self._parts(node, call))

    def _experts(self, node: Any) -> None:
        draft, (x, weight, ends, *_) = self._draft, arguments(node).values()
        rounded = self._weights.rounded(node, draft.stored(weight).transpose(1, 2), stacked=True)
        operands = self._wide(node, x), draft.call(node, aten.transpose.int, rounded, 1, 2), ends
        self._replace(node, [draft.call_giving(_like(node.meta["val"]), node, node.target, *operands)])

    def _cell(self, node: Any) -> None:
        x, states, *parameters = arguments(node).values()
        operands = self._input(node, x, parameters[0]), self._wide(node, states)
        call = self._draft.call(node, node.target, *operands, *(self._parameter(node, x) for x in parameters))
        self._replace(node, self._parts(node, call))

    def _layers(self, node: Any) -> None:
        """One op for each layer, so that each one's input can be rounded."""
        draft = self._draft
        x, states, parameters, biased, count, dropout, training, bidirectional, batch_first = arguments(node).values()
        if training and dropout and count > 1:
            raise DelegateError(f"{node.name} has dropout between its layers; call model.eval() before export")
        is_list = isinstance(states, list | tuple)
        states, sides, each = (
            self._wide(node, states if is_list else [states]),
            1 + bidirectional,
            len(parameters) // count,
        )
        lasts = []
        for layer in range(count):
            own = parameters[layer * each : (layer + 1) * each]
            firsts = [draft.call(node, aten.slice.Tensor, h, 0, layer * sides, (layer + 1) * sides) for h in states]
            example = _like(node.meta["val"][0]), *(_like(h.meta["val"]) for h in firsts)
            operands = (
                self._input(node, x, own[0]),
                firsts if is_list else firsts[0],
                [self._parameter(node, p) for p in own],
            )
            call = draft.call_giving(
                example, node, node.target, *operands, biased, 1, 0.0, False, bidirectional, batch_first
            )
            x, *last = self._parts(node, call)
            lasts.append(last)
        self._replace(
            node, [x, *(draft.call(node, aten.cat.default, list(parts)) for parts in zip(*lasts, strict=True))]
        )


def _like(example: Any) -> Any:
    return torch.empty_like(example, dtype=torch.float32)
