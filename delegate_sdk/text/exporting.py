"""Exports a transformers language model, and checks the result against it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.functional import make_functional
from delegate_sdk.text.caches import BY_HAND, RoundingCache, state_like
from delegate_sdk.text.decoder import Decoder, float32_view, last_logits, name_rules

# How far a logit may be from the eager model's, as a share of their range. Both round their caches, but sums that
# are taken in another order can fall on either side of a rounding.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 1e-2, "int8": 1e-2}
_CHECKED_LENGTHS = (1, 5, 1)


def export_model(model: Any, context: int, cache_dtype: object) -> Any:
    dtype_name = _checked_arguments(model, context, cache_dtype)
    view, dtype = float32_view(model), getattr(torch, dtype_name)
    calls = _calls(view, context)
    with torch.no_grad():
        cache = RoundingCache(view.config, dtype)
        expected = [last_logits(view, *call, cache) for call in calls]
        states = [state_like(layer, context, dtype) for layer in cache.layers]
        _check_reach(view, context)
        _prefer_sdpa(view)
        decoder = Decoder(view, states, context).eval()
        exported = _traced(decoder, context)
        _check(exported, calls, expected, dtype_name)
        decoder.forget()
    # Removing mutation renames nodes, so it cannot be left to `lower`. After it, a call would copy the whole cache.
    exported = make_functional(exported)
    name_rules(exported)
    if cache_dtype is not None:
        for node in exported.graph.nodes:
            if op_name(node) == "index_copy":  # so that the text schemes leave the cache as it was asked for
                node.meta["custom"] = {**node.meta.get("custom", {}), "keep_dtype": True}
    return exported


def _checked_arguments(model: Any, context: int, cache_dtype: object) -> str:
    """The name of the cache's dtype."""
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        raise DelegateError(
            f"text.export takes a causal language model, as AutoModelForCausalLM gives, not {type(model).__name__}"
        )
    if type(context) is not int or context < 3:
        raise DelegateError(f"context must be a number of tokens, 3 or more, not {context!r}")
    if devices := {str(weight.device) for weight in model.parameters()} - {"cpu"}:
        raise UnsupportedError(f"the model has weights on {min(devices)}; load it on the CPU")
    own = str(model.dtype).removeprefix("torch.")
    if own not in _TOLERANCES:
        raise UnsupportedError(f"the model is in {own}; load it in float32, float16 or bfloat16")
    name = own if cache_dtype is None else str(cache_dtype).removeprefix("torch.")
    if name not in _TOLERANCES:
        raise DelegateError(f"cache_dtype must be one of {', '.join(_TOLERANCES)}, not {cache_dtype!r}")
    return name


def _calls(model: Any, context: int) -> list[tuple[Any, Any]]:
    """Consecutive calls on arbitrary tokens."""
    lengths = [min(length, context - 2) for length in _CHECKED_LENGTHS]
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (1, sum(lengths)), generator=generator)
    return list(zip(ids.split(lengths, 1), torch.arange(sum(lengths)).split(lengths), strict=True))


def _probe(model: Any, position: int) -> None:
    cache = transformers.DynamicCache(config=model.config)
    last_logits(model, torch.zeros(1, 1, dtype=torch.int64), torch.tensor([position]), cache)


def position_limit(model: Any) -> int | None:
    """How many positions the model was made for, if it says."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _check_reach(model: Any, context: int) -> None:
    """A model that looks its positions up in a table has only so many."""
    limit = position_limit(model) or context
    try:
        if context > limit:
            _probe(model, context - 1)
    except (IndexError, RuntimeError) as error:
        raise UnsupportedError(
            f"the model has {limit} positions, too few for a context of {context}; give a context of {limit} or less"
        ) from error


def _prefer_sdpa(model: Any) -> None:
    """Backends know scaled_dot_product_attention, and skip the cache's empty slots in it."""
    if (own := model.config._attn_implementation) == "sdpa":
        return
    try:
        model.set_attn_implementation("sdpa")
        _probe(model, 0)
    except ValueError:
        model.set_attn_implementation(own)
    if model.config._attn_implementation != "sdpa":
        warnings.warn(
            "this model cannot use scaled_dot_product_attention, so each step may read the whole context; "
            "a smaller context is faster",
            stacklevel=4,
        )


def _traced(decoder: Any, context: int) -> Any:
    tokens = torch.export.Dim("tokens", min=1, max=context)
    example = torch.zeros(1, 2, dtype=torch.int64), torch.arange(2)
    try:
        return torch.export.export(decoder, example, dynamic_shapes=({1: tokens}, {0: tokens}))
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"torch.export cannot trace this model for any number of tokens ({type(error).__name__}: {cause:.300}); "
            f"{BY_HAND}"
        ) from error


def _check(exported: Any, calls: Sequence[tuple[Any, Any]], expected: Sequence[Any], dtype_name: str) -> None:
    tensors = {**exported.state_dict, **exported.constants}
    held = [tensors[spec.target] for spec in exported.graph_signature.input_specs if spec.target]
    for (ids, positions), theirs in zip(calls, expected, strict=True):
        if not theirs.isfinite().all():
            raise UnsupportedError(
                f"the model's logits are not finite with a {dtype_name} cache; "
                "check its weights, or use the cache dtype float32"
            )
        (ours,) = exported.graph_module(*held, ids, positions)
        error = float((ours - theirs).abs().max() / (theirs.max() - theirs.min()).clamp(min=1e-30))
        if not error <= _TOLERANCES[dtype_name]:
            raise UnsupportedError(
                f"on a call with {ids.shape[1]} token(s), the exported model's logits are off by {error:.2g} of "
                f"their range, so the model does something that tracing does not record; {BY_HAND}"
            )
