"""The module that is exported: a transformers model with its cache in buffers."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import Cache

from delegate_sdk.text.caches import LayerState

_NARROW = (torch.float16, torch.bfloat16)
CANNOT_GO_BACK = "this_model_cannot_go_back_to_an_earlier_cache_position_other_than_0"


class _Widen(torch.nn.Module):  # type: ignore[misc]
    def forward(self, weight: Any) -> Any:
        return weight.float()


def float32_view(model: Any) -> Any:
    """A copy in eval mode that shares the model's weights, and widens each 16-bit one only while it is used."""
    aliases = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
    view = copy.deepcopy(model, aliases).eval()
    for module in list(view.modules()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.dtype in _NARROW:
                setattr(module, name, buffer.float())
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype in _NARROW:
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
    return view


def last_logits(model: Any, input_ids: Any, positions: Any, cache: Any) -> Any:
    given = {"input_ids": input_ids, "position_ids": positions[None], "cache": cache}
    logits = model.forward(**given, use_cache=True, logits_to_keep=1, return_dict=True).logits
    return logits if logits.shape[1] == 1 else logits[:, -1:]


class Rule(torch.nn.Module):  # type: ignore[misc]
    """A lookup that fails if a call breaks a rule: backends take no assertions, but they all check indices."""

    def forward(self, table: Any, indices: Any) -> Any:
        return table.index_select(0, indices)


class Positions(torch.nn.Module):  # type: ignore[misc]
    """Counts the tokens so far, and refuses positions at which the cache would give a wrong answer."""

    def __init__(self, context: int, can_go_back: bool) -> None:
        super().__init__()
        self.context, self.can_go_back = context, can_go_back
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))
        self.cache_position_must_be_within_the_context = Rule()
        self.cache_position_must_be_consecutive = Rule()
        self.cache_position_must_not_skip_ahead_of_the_tokens_so_far = Rule()
        self.add_module(CANNOT_GO_BACK, Rule())

    def forward(self, positions: Any) -> None:
        # Each lookup passes the last position on to the new length, which keeps it from being pruned.
        first = positions[:1]
        last = self.cache_position_must_be_within_the_context(torch.arange(self.context), positions)[-1:]
        gaps = positions != first + torch.arange(positions.shape[0])
        last = self.cache_position_must_be_consecutive(last, gaps.long())[-1:]
        last = self.cache_position_must_not_skip_ahead_of_the_tokens_so_far(last, (first > self.length).long())
        if not self.can_go_back:
            last = getattr(self, CANNOT_GO_BACK)(last, ((first > 0) & (first < self.length)).long())
        self.length.copy_(last + 1)


def name_rules(exported: Any) -> None:
    """An error at run time starts with its node's name, so each rule's lookup takes the name of the rule."""
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.index_select.default):
        path, kind = list(node.meta["nn_module_stack"].values())[-1]
        if kind == f"{Rule.__module__}.{Rule.__qualname__}":
            node._rename(path.rpartition(".")[2])
    exported.graph_module.recompile()


class Decoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, states: Sequence[LayerState], context: int) -> None:
        super().__init__()
        # The model's parts become ours, so that its layers keep the names that `quantize(skip=...)` takes.
        for table in ("_modules", "_parameters", "_buffers"):
            self.__dict__[table] = vars(model)[table]
        self.__dict__["_model"] = model
        self.text_positions = Positions(context, all(state.can_go_back for state in states))
        self.text_cache = torch.nn.ModuleList(states)

    def forget(self) -> None:
        for buffer in (*self.text_positions.buffers(), *self.text_cache.buffers()):
            buffer[(buffer != 0).nonzero(as_tuple=True)] = 0  # not zero_, which would make every page take memory

    def forward(self, input_ids: Any, cache_position: Any) -> Any:
        self.text_positions(cache_position)
        start = cache_position[0]
        layers = [state.open(cache_position, start) for state in self.text_cache]
        logits = last_logits(self._model, input_ids, cache_position, Cache(layers))
        for state, layer in zip(self.text_cache, layers, strict=True):
            state.close(layer)
        return logits
