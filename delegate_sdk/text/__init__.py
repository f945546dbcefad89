"""Language models from Hugging Face's transformers. See docs/text.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from delegate_sdk.api import require_torch

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["export"]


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


def _import_quietly(purpose: str) -> None:
    require_torch(purpose, "torchao", "transformers", extra="text")
    from delegate_sdk.frontend.quantization.registration import register_ops

    register_ops()  # transformers would import torchao, noisily
