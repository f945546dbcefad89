"""llama.cpp as a peer for chat.py: its files, from a Hugging Face checkpoint, and calls through its C interface."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

# Reads tokens at a position, forgetting any from there on, and gives the logits after the last.
Reader = Callable[[np.ndarray, int], np.ndarray]

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama_cpp.llama_backend_init()


def interleaved(weight: np.ndarray, head_width: int) -> np.ndarray:
    """In each head, transformers' rotary embedding pairs row i with i + half, and llama.cpp's 2i with 2i + 1."""
    order = np.arange(head_width).reshape(2, -1).T.ravel()
    return weight[(np.arange(0, len(weight), head_width)[:, None] + order).ravel()]


def write_float16(model: Any, path: Path) -> None:
    """With no tokenizer, since the engines are given token ids."""
    config, keys = model.config, gguf.Keys
    counts = {
        keys.LLM.VOCAB_SIZE: config.vocab_size,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
    }
    with contextlib.closing(gguf.GGUFWriter(path, "llama")) as file:
        for key, count in counts.items():
            file.add_uint32(key.format(arch="llama"), count)
        file.add_rope_freq_base(config.rope_parameters["rope_theta"])
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        file.add_tokenizer_model("none")
        renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, parameter in model.named_parameters():
            layer = renamed[name.removesuffix(".weight")]
            values = parameter.numpy(force=True).astype(np.float16 if parameter.ndim == 2 else np.float32)
            rotated = layer.endswith(("attn_q", "attn_k"))
            file.add_tensor(f"{layer}.weight", interleaved(values, config.head_dim) if rotated else values)
        for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file):
            write()


def gguf_file(model: Any, kind: str, folder: Path) -> Path:
    """Made once. `kind` is F16, or a quantization such as Q4_0."""
    path, unfinished = folder / f"{kind}.gguf", folder / f"{kind}.part"
    if path.exists():
        return path
    if kind == "F16":
        write_float16(model, unfinished)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
        if llama_cpp.llama_model_quantize(bytes(gguf_file(model, "F16", folder)), bytes(unfinished), settings):
            raise RuntimeError(f"llama.cpp could not quantize {folder / 'F16.gguf'}; delete it to have it made again")
    return unfinished.rename(path)


@contextlib.contextmanager
def opened(path: Path, context_length: int, threads: int, flash_attention: bool) -> Iterator[Reader]:
    with contextlib.ExitStack() as stack:
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())):
            raise RuntimeError(f"llama.cpp could not load {path}; delete it to have it made again")
        stack.callback(llama_cpp.llama_model_free, model)
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_ctx, settings.flash_attn_type = context_length, int(flash_attention)
        if not (context := llama_cpp.llama_init_from_model(model, settings)):
            raise RuntimeError(f"llama.cpp could not make a context of {context_length} tokens for {path}")
        stack.callback(llama_cpp.llama_free, context)
        cache = llama_cpp.llama_get_memory(context)
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

        def read(tokens: np.ndarray, position: int) -> np.ndarray:
            llama_cpp.llama_memory_seq_rm(cache, 0, position, -1)
            ids = np.ctypeslib.as_ctypes(tokens.astype(np.int32))
            if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, len(ids))):
                raise RuntimeError(f"llama_decode gave {status} for {len(ids)} tokens at position {position}")
            return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), [vocabulary]).copy()

        yield read
