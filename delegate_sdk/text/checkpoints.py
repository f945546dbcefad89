"""Reads a Hugging Face checkpoint, and takes from it what generating needs."""

import os
from typing import Any

import torch
import transformers

from delegate_sdk.errors import DelegateError, FormatError, UnsupportedError
from delegate_sdk.text import settings
from delegate_sdk.text.decoder import CANNOT_GO_BACK

_CALIBRATION_TOKENS = 512  # in each call


def load(name: str) -> tuple[Any, Any]:
    """The model, in the dtype that it was saved in, and its tokenizer. No code from the checkpoint runs."""
    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        source = "the folder must hold" if os.path.isdir(name) else "give a folder, or a name on the Hub, with"
        raise FormatError(
            f"transformers cannot load {name}: {cause:.400}\n"
            f"{source.capitalize()} a causal language model and its tokenizer, as save_pretrained writes them."
        ) from error
    if missing := report["missing_keys"]:  # transformers fills them with noise
        raise FormatError(
            f"{name} lacks {len(missing)} of the weights of a {type(model).__name__}, such as {min(missing)}; "
            "give a checkpoint of a causal language model"
        )
    _checked_tokenizer(tokenizer)
    # The weights lie in a mapped file. Vectors outlive quantizing, and would keep all of that file in memory.
    for weight in model.parameters():
        if weight.ndim < 2:
            weight.data = weight.data.clone()
    return model, tokenizer


def _checked_tokenizer(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise UnsupportedError(
            f"a {type(tokenizer).__name__} has no form in the tokenizers library; "
            "give what AutoTokenizer loads from a checkpoint with a tokenizer.json"
        )
    # For a folder with no tokenizer, transformers makes one up that knows only special tokens.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise FormatError("the tokenizer has no vocabulary; save it beside the model, with tokenizer.save_pretrained")
    return backend


def attachments(exported: Any, model: Any, tokenizer: Any) -> dict[str, bytes]:
    nodes = {node.name: node for node in exported.graph.nodes} if hasattr(exported, "range_constraints") else {}
    if "cache_position" not in nodes or not hasattr(model, "generation_config"):
        raise DelegateError("text.attachments takes the result of text.export, then the model, then its tokenizer")
    backend, tokens = _checked_tokenizer(tokenizer), nodes["cache_position"].meta["val"].shape[0]
    stops = model.generation_config.eos_token_id
    stops = {*(stops if isinstance(stops, list | tuple) else [stops]), tokenizer.eos_token_id} - {None}
    found = settings.Settings(
        context=int(exported.range_constraints[tokens.node.expr].upper),
        can_go_back=CANNOT_GO_BACK not in nodes,
        stop_tokens=sorted(stops),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else "",
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )
    return settings.write(found, backend.to_str())


def calibration_calls(tokenizer: Any, text: str, context: int) -> list[tuple[Any, Any]]:
    """The text in pieces, each from position 0."""
    ids = torch.tensor([tokenizer.encode(text, verbose=False)])
    return [(piece, torch.arange(piece.shape[1])) for piece in ids.split(min(context, _CALIBRATION_TOKENS), 1)]
