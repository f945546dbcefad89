"""Finds the layers whose weights can be quantized, and brings them into one form."""

import operator
from typing import Any

import torch
from torch.fx.node import map_arg

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import HALVES, Draft, dtype_of

aten = torch.ops.aten
KINDS = {
    "linear": "linear",
    "embedding": "take",
    **{f"conv{n}d": "conv" for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": "conv_transpose" for n in (1, 2, 3)},
}
_PRODUCTS = ("addmm", "mm", "matmul")


def arguments(node: Any) -> dict[str, Any]:
    schema = node.target._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in schema}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def layer_kind(draft: Draft, node: Any) -> str | None:
    """The core op that the node becomes, if it is a layer with a constant weight of 16 or 32 bits."""
    kind = KINDS.get(op_name(node))
    if op_name(node) == "convolution":
        kind = "conv_transpose" if arguments(node)["transposed"] else "conv"
    return kind if kind and is_weight(draft, arguments(node)["weight"]) else None


def is_transposed(layer: Any) -> bool:
    return bool("transpose" in op_name(layer) or arguments(layer).get("transposed"))


def is_weight(draft: Draft, node: Any) -> bool:
    weight = draft.stored(node)
    return weight is not None and weight.dtype in (torch.float32, *HALVES) and weight.ndim >= 2 and weight.numel() > 0


def fold_computed_weights(draft: Draft) -> None:
    """linear(x, f(v, ...)) -> linear(x, w), where w replaces a weight v of its size, as under weight_norm."""
    for node in list(draft.graph.nodes):
        if op_name(node) in _PRODUCTS:
            fold_computed_weight(draft, node.args[-1])
        elif op_name(node) in (*KINDS, "convolution"):
            fold_computed_weight(draft, arguments(node)["weight"])


def fold_computed_weight(draft: Draft, weight: Any) -> None:
    if draft.stored(weight) is not None or (steps := _computation(draft, weight)) is None:
        return
    held = {x: t for step in steps for x in step.all_input_nodes if (t := draft.constant(x)) is not None}
    example = weight.meta["val"]
    dtypes = (example.dtype, *HALVES)
    if any(tensor.dtype in dtypes and tensor.numel() == example.numel() for tensor in held.values()):
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), held.__getitem__)
            held[step] = step.target(*args, **kwargs)
        weight.replace_all_uses_with(draft.add_buffer("computed_weight", held[weight]))


def _computation(draft: Draft, result: Any) -> list[Any] | None:
    """The nodes that compute `result` from constants, in order, if it is the same on every call."""
    steps, pending = set(), [result]
    while pending:
        node = pending.pop()
        if node in steps or draft.constant(node) is not None:
            continue
        is_plain = op_name(node) and "quantize" not in op_name(node)  # a weight that is rounded already stays so
        if node.target is not operator.getitem and (not is_plain or _is_random(node)):
            return None
        steps.add(node)
        pending += node.all_input_nodes
    return sorted(steps)


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in node.target.tags and bool(arguments(node).get("train", True))


def spell_products_as_linear(draft: Draft) -> None:
    """addmm(b, x, w), as in GPT-2, and x @ w -> linear(x, w^T, b)"""
    for node in list(draft.graph.nodes):
        if op_name(node) not in _PRODUCTS:
            continue
        bias, x, matrix = (None, *node.args)[-3:]
        weight = draft.stored(matrix)
        if weight is None or weight.ndim != 2 or any(factor != 1 for factor in node.kwargs.values()):
            continue
        if bias is None or bias.meta["val"].shape == weight.shape[1:]:
            node.target, node.kwargs = aten.linear.default, {}
            node.args = (x, draft.call(node, aten.t.default, matrix), bias)


def fold_batch_norms(draft: Draft) -> None:
    """batch_norm(conv(x, w, b)) -> conv(x, w', b'), with new tensors, so that other users of w and b are safe."""
    for norm in list(draft.graph.nodes):
        if op_name(norm) not in ("batch_norm", "_native_batch_norm_legit_no_training"):
            continue
        given = arguments(norm)
        layer, results = given["input"], [norm] if op_name(norm) == "batch_norm" else list(norm.users)
        kind = layer_kind(draft, layer)
        if kind in (None, "take") or given.get("training") or len(layer.users) > 1:
            continue
        own = arguments(layer)
        weight = draft.stored(own["weight"])
        parts = [own["bias"], *(given[name] for name in ("weight", "bias", "running_mean", "running_var"))]
        if (
            layer.meta["val"].ndim != weight.ndim  # then the norm's channels are not the layer's
            or any(part is not None and draft.stored(part) is None for part in parts)
            or any(r is not norm and (r.target is not operator.getitem or r.args[1]) for r in results)
        ):
            continue
        bias, gain, shift, mean, variance = (
            default if part is None else draft.stored(part).float()
            for part, default in zip(parts, (0, 1, 0, 0, 1), strict=True)
        )
        scale = gain * torch.rsqrt(variance + given["eps"])
        if kind == "conv_transpose":
            factors = scale.reshape(own["groups"], -1).repeat_interleave(len(weight) // own["groups"], 0)
        else:
            factors = scale[:, None]
        folded = weight * factors.reshape(*factors.shape, *[1] * (weight.ndim - 2))
        own["weight"] = draft.add_buffer("folded_weight", folded.to(dtype_of(layer)))
        own["bias"] = draft.add_buffer("folded_bias", ((bias - mean) * scale + shift).to(dtype_of(layer)))
        layer.args, layer.kwargs = tuple(own.values()), {}
        for result in results:
            result.replace_all_uses_with(layer)
        for dead in dict.fromkeys((*results, norm)):
            draft.graph.erase_node(dead)
