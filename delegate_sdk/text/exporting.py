"""Exports a transformers language model, and checks the result against it."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.export.graph_signature import InputKind, OutputKind

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.functional import make_functional
from delegate_sdk.text.caches import RoundingCache, state_like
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
        exported = _traced(Decoder(view, states, context).eval(), context)
        for (ids, _), ours, theirs in zip(calls, _results(exported, calls), expected, strict=True):
            error = float((ours - theirs).abs().max() / (theirs.max() - theirs.min()).clamp(min=1e-30))
            if not theirs.isfinite().all():
                raise UnsupportedError(
                    f"the model's logits are not finite with a {dtype_name} cache; "
                    "check its weights, or use the cache dtype float32"
                )
            if not error <= _TOLERANCES[dtype_name]:
                raise UnsupportedError(
                    f"on a call with {ids.shape[1]} token(s), the exported model's logits are off by {error:.2g} of "
                    "their range, so the model does something that tracing does not record; "
                    "write a module that holds its cache in buffers, and export it with torch.export"
                )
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


def _check_reach(model: Any, context: int) -> None:
    """A model that looks its positions up in a table has only so many."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or context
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
        exported = torch.export.export(decoder, example, dynamic_shapes=({1: tokens}, {0: tokens}))
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"torch.export cannot trace this model for any number of tokens ({type(error).__name__}: {cause:.300}); "
            "write a module that holds its cache in buffers, and export that"
        ) from error
    exported = make_functional(exported)  # now, since it renames the nodes
    name_rules(exported)
    return exported


def _results(exported: Any, calls: Sequence[tuple[Any, Any]]) -> Iterator[Any]:
    """Each call's logits. The program's own state stays empty."""
    tensors, signature = {**exported.state_dict, **exported.constants}, exported.graph_signature
    for call in calls:
        given = iter(call)
        results = exported.graph_module(
            *(next(given) if s.kind == InputKind.USER_INPUT else tensors[s.target] for s in signature.input_specs)
        )
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                yield result
            else:
                tensors[spec.target] = result
