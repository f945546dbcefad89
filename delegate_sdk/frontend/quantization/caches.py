"""Keeps attention's float32 caches in float16, which halves what a step reads."""

from collections.abc import Callable
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import Draft, drop_checks, dtype_of
from delegate_sdk.frontend.quantization.layers import arguments

# What repeating heads is made of.
_REPEATS = ("unsqueeze", "slice", "expand", "repeat", "repeat_interleave", "clone", "contiguous", "alias")
_RESHAPES = ("reshape", "view", "_unsafe_view", "flatten")


def narrow_caches(draft: Draft, skipped: Callable[[Any], bool]) -> None:
    """attention(q, index_copy(cache, rows)) -> attention(q, index_copy(cache.half(), rows.half()).float())"""
    output = draft.graph.output_node()
    for cache, update in draft.updates().items():
        if dtype_of(cache) != torch.float32 or op_name(update) != "index_copy" or skipped(update):
            continue
        if update.meta.get("custom", {}).get("keep_dtype"):  # text.export was given this dtype
            continue
        if _readers(cache) != [update] or update.args[0] is not cache or output.args[0].count(update) > 1:
            continue
        readers = [user for user in _readers(update) if user is not output]
        if not readers or not all(_only_attends(user, update, skipped) for user in readers):
            continue
        narrow = draft.tensors[draft.inputs[cache.name].target].detach().half()
        if not narrow.isfinite().all():
            continue
        drop_checks(cache)
        draft.set_tensor(cache, narrow)
        rows = arguments(update)["source"]
        update.replace_input_with(rows, draft.cast(update, rows, torch.float16))
        output.replace_input_with(draft.retype(update), update)


def _readers(value: Any) -> list[Any]:
    return [user for user in value.users if op_name(user) != "_assert_tensor_metadata"]


def _only_attends(user: Any, value: Any, skipped: Callable[[Any], bool]) -> bool:
    if op_name(user) == "scaled_dot_product_attention":
        roles = {name for name, operand in arguments(user).items() if operand is value}
        return roles <= {"key", "value"} and not skipped(user)
    return op_name(user) in (*_REPEATS, *_RESHAPES) and all(_only_attends(x, user, skipped) for x in _readers(user))
