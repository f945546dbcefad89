"""flex_attention, with the meaning that eager PyTorch gives it: a block mask is its rule, whatever its blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.node import map_arg

from delegate_sdk.frontend.builder import CONVERTERS, Builder
from delegate_sdk.frontend.encodings import Call

if TYPE_CHECKING:
    from delegate_sdk.frontend.importer import Importer

aten = torch.ops.aten
_AXES = 4  # batch, head, query and key


class _Rule(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs a score_mod or a mask_mod, in which export has wrapped each read of a captured tensor."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.flat_apply and str(args[2]).endswith(".ModIndex"):
            return aten.index(args[3], list(args[4:]))
        return super().call_function(target, args, kwargs)


def _everywhere(module: Any, scores: Sequence[Any], shape: Sequence[Any], captured: Sequence[Any]) -> Any:
    """The rule at each position. Without scores to read, an axis that it ignores keeps a size of 1."""
    places = module.graph.find_nodes(op="placeholder")[len(scores) : len(scores) + _AXES]
    is_dense = any(x.dim() for x in scores)
    function: Callable[..., Any] = lambda *args: _Rule(module).run(*args, *captured)  # noqa: E731
    for axis in reversed(range(_AXES)):
        mapped = [0 if other == axis else None for other in range(_AXES)]
        function = torch.vmap(function, (*[0 if is_dense else None] * len(scores), *mapped))
    steps = (torch.arange(n if is_dense or place.users else 1) for n, place in zip(shape, places, strict=True))
    return function(*scores, *steps)


def _additions(module: Any) -> int | None:
    """How many terms a score_mod adds to the score, if that is all it does."""
    node, count = module.graph.find_nodes(op="placeholder")[0], 0
    while len(node.users) == 1:
        (user,) = node.users
        if user.op == "output":
            return count
        adds = user.target is aten.add.Tensor or (user.target is aten.sub.Tensor and user.args[0] is node)
        if not adds or user.kwargs or user.args[0] is user.args[1]:
            break
        node, count = user, count + 1
    return None


def _keeps_all(mask_mod: Any) -> bool:
    ops = [node.target for node in mask_mod.graph.nodes if node.op == "call_function"]
    return ops in ([aten.new_ones.default], [aten.ones.default])


def flex_attention(
    importer: Importer, node: Any, query: Any, key: Any, value: Any, score_mod: Any, blocks: Any, scale: Any,
    _options: Any, for_scores: Any = (), for_mask: Any = (),
) -> Any:  # fmt: skip
    mask_mod, terms = blocks[-1], _additions(score_mod)
    if terms and query.dtype.itemsize < 4:  # our attention op would round the bias to 16 bits
        terms = None

    def meaning(q: Any, k: Any, v: Any, scale: Any, for_scores: Any, for_mask: Any) -> Any:
        dtype, repeats = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(repeats, 1) if repeats != 1 else x for x in (k, v))
        scores = (q.to(dtype) @ k.to(dtype).mT) * scale
        mask = None if _keeps_all(mask_mod) else _everywhere(mask_mod, [], scores.shape, for_mask)

        def modified(scores_or_zero: Any) -> Any:
            changed = _everywhere(score_mod, [scores_or_zero], scores.shape, for_scores).to(dtype)
            return changed if mask is None else torch.where(mask, changed, -math.inf)

        final = modified(scores)
        attended = aten._safe_softmax(final, -1).to(q.dtype) @ v
        bias = modified(torch.zeros((), dtype=dtype)) if terms else mask
        return attended, final.logsumexp(-1) / math.log(2), final.amax(-1) / math.log(2), bias

    examples = map_arg((*node.args[:3], node.args[5], *(*node.args[7:], (), ())[:2]), lambda x: x.meta["val"])
    call = Call(node.target, (query, key, value, scale, for_scores, for_mask), {}, (examples, {}), None)
    attended, *statistics, bias = importer.traced(call, meaning)
    if terms is not None:  # the scores are then computed apart only if a statistic is read
        b = Builder(importer.graph, [query.type], [])
        attend = CONVERTERS["aten::scaled_dot_product_attention"]
        attended = attend(b, query, key, value, bias, 0.0, False, scale, key.shape[1] != query.shape[1])
    return [attended, *statistics]
