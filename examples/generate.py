"""Generates text with distilgpt2, whose KV cache is state that a prefill and a decode method share."""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import delegate_sdk

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to put a model on new hardware is"


class CachedBlock(torch.nn.Module):
    """One of GPT-2's blocks, with its keys and values in buffers."""

    def __init__(self, block, heads, width, context):
        super().__init__()
        self.block, self.heads = block, heads
        self.register_buffer("keys", torch.zeros(1, heads, context, width // heads))
        self.register_buffer("values", torch.zeros(1, heads, context, width // heads))

    def forward(self, x, positions, visible):
        block = self.block
        parts = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        self.keys.index_copy_(2, positions, key)
        self.values.index_copy_(2, positions, value)
        attended = F.scaled_dot_product_attention(query, self.keys, self.values, visible)
        x = x + block.attn.c_proj(attended.transpose(1, 2).flatten(2))
        return x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))


class CachedGpt2(torch.nn.Module):
    """(ids [1, n], positions [n]) -> the logits after the last token. Later positions in the cache are ignored."""

    def __init__(self, model, context):
        super().__init__()
        body, config = model.transformer, model.config
        self.tokens, self.places, self.norm, self.head = body.wte, body.wpe, body.ln_f, model.lm_head
        self.blocks = torch.nn.ModuleList(CachedBlock(b, config.n_head, config.n_embd, context) for b in body.h)
        self.context = context

    def forward(self, ids, positions):
        x = self.tokens(ids) + self.places(positions)
        visible = torch.arange(self.context) <= positions[:, None]
        for block in self.blocks:
            x = block(x, positions, visible)
        return self.head(self.norm(x[:, -1]))


def load_model(name=MODEL):
    """The Hugging Face model and its tokenizer."""
    import transformers

    transformers.logging.disable_progress_bar()
    # transformers imports torchao, which reports the GPU extensions that a CPU build cannot load.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).addFilter(lambda record: record.levelno >= logging.ERROR)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def export_methods(model, context=256, scheme=None, calibration_ids=(), backend=None):
    """What `lower` takes: prefill for any number of tokens, and decode for one. Static schemes need some ids."""
    cached, length = CachedGpt2(model, context).eval(), torch.export.Dim("tokens", min=1, max=context)
    methods = {
        "prefill": torch.export.export(cached, call([0, 0], 0), dynamic_shapes=({1: length}, {0: length})),
        "decode": torch.export.export(cached, call([0], 0)),
    }
    if scheme is None:
        return methods
    calls = {
        "prefill": [call(calibration_ids, 0)],
        "decode": [call([token], position) for position, token in enumerate(calibration_ids)],
    }
    return {name: delegate_sdk.quantize(methods[name], scheme, calls[name], backend=backend) for name in methods}


def call(ids, start):
    return torch.tensor([list(ids)]), torch.arange(start, start + len(ids))


def generate(session, prompt_ids, count):
    """Yields the `count` likeliest next tokens, one at a time."""
    method, ids, start = session.methods["prefill"], list(prompt_ids), 0
    for _ in range(count):
        logits = method(np.array([ids], np.int64), np.arange(start, start + len(ids), dtype=np.int64))
        method, ids, start = session.methods["decode"], [int(logits.argmax())], start + len(ids)
        yield ids[0]


def generate_with_pytorch(model, prompt_ids, count):
    """The same from the untouched model, which reads the whole text again for each token."""
    ids = list(prompt_ids)
    with torch.inference_mode():
        for _ in range(count):
            hidden = model.transformer(torch.tensor([ids]), use_cache=False).last_hidden_state
            ids.append(int(model.lm_head(hidden[0, -1]).argmax()))
    return ids[len(prompt_ids) :]


def run(options):
    print(f"Loading {options.model} ...", flush=True)
    try:
        model, tokenizer = load_model(options.model)
    except OSError as error:
        sys.exit(f"Cannot load {options.model}: {error}\nWith no network, name a local copy with --model FOLDER.")
    prompt = tokenizer.encode(options.prompt)
    context = len(prompt) + options.tokens
    if not prompt or options.tokens < 1 or context > model.config.n_positions:
        sys.exit(f"Give a prompt and at least one token to add, {model.config.n_positions} tokens at most in all.")
    backend = None if options.backend == "none" else options.backend
    print(f"Exporting, and lowering to {options.backend} ...", flush=True)
    methods = export_methods(model, context, options.scheme, prompt, backend)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    delegate_sdk.lower(methods, backends=[backend] if backend else []).save(options.output)
    print(f"Saved {options.output} ({options.output.stat().st_size / 1e6:.0f} MB)\n")
    with delegate_sdk.load(options.output, threads=options.threads) as session:
        ours = list(generate(session, prompt, options.tokens))
    print(tokenizer.decode(prompt + ours))
    theirs = generate_with_pytorch(model, prompt, options.tokens)
    same = next((i for i, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]), len(ours))
    print(f"\nThe first {same} of {len(ours)} tokens are those of PyTorch in float32.")
    if same < len(ours) and options.scheme is None:
        sys.exit(f"PyTorch wrote: {tokenizer.decode(prompt + theirs)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--backend", default="xnnpack_like", metavar="NAME|none")
    parser.add_argument("--scheme", help="of delegate_sdk.quantize, such as dynamic or 8da4w (default: float32)")
    parser.add_argument("--model", default=MODEL, metavar="FOLDER", help=f"a local copy of {MODEL}")
    parser.add_argument("--output", type=Path, default=Path("build/distilgpt2.dlg"), help="where to save the model")
    parser.add_argument("--threads", type=int)
    try:
        run(parser.parse_args())
    except delegate_sdk.DelegateError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
