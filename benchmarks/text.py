"""A chat model on xnnpack_like: tokens a second, as shares of what this machine can read and compute.

    text.py [rates] [room] [--threads N] [--folder DIR]

rates: SmolLM2 with 4-, 8- and 16-bit weights. room: a step with a small cache and a large one, as transformers
exports them. Files are made once, in the folder.
"""

import argparse
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from deployment import peak_rate, seconds
from threadpoolctl import threadpool_limits
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import delegate_sdk
from delegate_sdk import text

MODEL, CONTEXT, PROMPT, NEAR, FAR = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 512, 16, 1900
SCHEMES = ("text_int4", "text_int8", None)


def feeder(path, threads):
    session, ids = delegate_sdk.load(path, threads=threads), np.random.default_rng(0).integers(0, 999, (1, CONTEXT))
    return lambda at, count: session.run(input_ids=ids[:, at : at + count], cache_position=np.arange(at, at + count))


def bandwidth(threads):
    """Bytes a second, of dot products on arrays that are far larger than any cache."""
    arrays = [np.ones(1 << 26, np.float32) for _ in range(threads)]
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        best = min(seconds(lambda: list(pool.map(np.dot, arrays, arrays))) for _ in range(15))
    return threads * arrays[0].nbytes / best


def rates(folder, threads):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    config, exported = model.config, None
    slot_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    products = 2 * PROMPT * model.num_parameters(exclude_embeddings=True)
    attention = 2 * PROMPT**2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    for scheme in SCHEMES:
        if not (path := folder / f"smollm2-{scheme or 'bfloat16'}.dlg").exists():
            exported = exported or text.export(model, context=CONTEXT)
            chosen = delegate_sdk.quantize(exported, scheme) if scheme else exported
            delegate_sdk.lower(chosen, ["xnnpack_like"], strict=True).save(path)
        feed, size = feeder(path, threads), path.stat().st_size
        feed(0, FAR)
        for position in (FAR, NEAR):
            step, most = statistics.median(seconds(feed, position, 1) for _ in range(100)), bandwidth(threads)
            share = (size + position * slot_bytes) / step / most
            print(f"{path.stem} at {position}: {1 / step:.0f} tokens/s, {share:.0%} of {most / 1e9:.0f} GB/s")
        elapsed = statistics.median(seconds(feed, 0, PROMPT) for _ in range(5))
        least = (products / peak_rate(codes=bool(scheme)) + attention / peak_rate(codes=False)) / threads
        print(f"{path.stem} prompt: {PROMPT / elapsed:.0f} tokens/s, {least / elapsed:.0%} of peak")


def room(folder, threads):
    model, feeds = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval(), {}
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    for capacity in (64, 8192):
        if not (path := folder / f"smollm2-room-{capacity}.dlg").exists():
            tokens = torch.export.Dim("tokens", min=1, max=capacity)
            exported = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=capacity).export(
                input_ids=torch.tensor([[1, 2, 3]]),
                cache_position=torch.arange(3),
                dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
            )
            delegate_sdk.lower(delegate_sdk.quantize(exported, "8da4w"), ["xnnpack_like"], strict=True).save(path)
        feeds[capacity] = feeder(path, threads)
        feeds[capacity](0, 40)
    rounds = [[min(seconds(feed, 40, 1) for _ in range(10)) for feed in feeds.values()] for _ in range(15)]
    small, large = np.median(rounds, 0) * 1e3
    print(f"40 tokens cached: {small:.2f} ms with room for 64, {large:.2f} ms for 8,192; ratio {large / small:.2f}")


def main():
    parts = {part.__name__: part for part in (rates, room)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        parts[name](options.folder, options.threads)


if __name__ == "__main__":
    main()
