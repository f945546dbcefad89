"""Tiny random language models, and their lowered programs."""

import functools
import subprocess
from pathlib import Path

import numpy as np
import torch

import delegate_sdk
from delegate_sdk import text
from delegate_sdk.runtime import c_files

CONTEXT, WINDOW, VOCABULARY = 24, 4, 97
_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
ARCHITECTURES = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gemma3_text": {
        **_GROUPED,
        "head_dim": 16,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3": {**_GROUPED, "sliding_window": WINDOW},
    "gpt2": {"max_position_embeddings": 128},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def tiny(kind, dtype=torch.float32, **changes):
    import transformers

    tokens = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **tokens, **ARCHITECTURES.get(kind, {}), **changes})
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@functools.cache
def lowered(kind):
    """The model, and its program on xnnpack_like."""
    model = tiny(kind)
    return model, delegate_sdk.lower(text.export(model, CONTEXT), ["xnnpack_like"], strict=True)


def call(ids, start):
    return np.array([ids], np.int64), np.arange(start, start + len(ids))


def pytorch_logits(model, ids):
    """After each token, with no cache."""
    with torch.no_grad():
        return model(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def pytorch_tokens(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(pytorch_logits(model, ids)[-1].argmax()))
    return ids[len(prompt) :]


def generate_from_c(path, *arguments):
    """Builds examples/generate.c beside the .dlg file, and runs it."""
    source, program = Path(__file__).parents[2] / "examples/generate.c", path.with_name("generate")
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{c_files.INCLUDE}", f"-Wl,-rpath,{Path(c_files.LIBRARY).parent}"]
    if not program.exists():
        subprocess.run(["cc", source, c_files.LIBRARY, *flags, "-o", program], check=True)
    return subprocess.run([program, path, *map(str, arguments)], capture_output=True, text=True)


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    """Like Llama's: a space is a mark that starts a word, and the text starts with one. It has ASCII letters only."""
    import transformers
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

    letters = ["<s>", "▁", "\n", "\x1b", *map(chr, range(33, 127)), "▁a", "hi"]
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, [("▁", "a"), ("h", "i")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    roles = [AddedToken(f"<|{role}|>", rstrip=True, normalized=False) for role in ("system", "user", "assistant")]
    backend.add_special_tokens(["<s>", "<|end|>", *roles])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|end|>", chat_template=template
    )
