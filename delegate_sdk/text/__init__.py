"""Language models from Hugging Face's transformers: exporting them, and generating text with no torch."""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any

from delegate_sdk.api import require_torch
from delegate_sdk.text.conversation import Conversation, Reply

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["Conversation", "Reply", "attachments", "export"]


def export(model: Any, context: int = 2048, *, cache_dtype: str | None = None) -> ExportedProgram:
    """Exports a causal language model with a cache of `context` tokens as its state, for `quantize` or `lower`.

    The result takes `input_ids` [1, n] and `cache_position` [n], and gives the last token's logits in float32,
    [1, 1, vocabulary]. A call at an earlier position forgets what came from there on. It is an error at run time
    if the positions have a gap or pass the context, or go back to any but 0 in a model with recurrent state.

    `cache_dtype` is "float32", "float16", "bfloat16" or "int8", and by default the model's dtype. 16-bit weights stay
    so, and arithmetic is float32. The result is checked against `model`, which is unchanged and shares its weights.
    """
    _import_quietly("exporting a language model")
    from delegate_sdk.text.exporting import export_model

    return export_model(model, context, cache_dtype)


def attachments(exported: ExportedProgram, model: Any, tokenizer: Any) -> dict[str, bytes]:
    """What `Program.save` must attach for a `Conversation`: the tokenizer, chat template, stop tokens and context.

    `exported` is what `export` made of `model`, quantized or not.
    """
    _import_quietly("storing a tokenizer")
    from delegate_sdk.text import checkpoints

    return checkpoints.attachments(exported, model, tokenizer)


def _import_quietly(purpose: str) -> None:
    """transformers imports torchao, which logs the GPU extensions that a CPU build cannot load."""
    require_torch(purpose, "transformers", extra="text")
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        importlib.import_module("transformers.modeling_utils")
    finally:
        logging.disable(before)
