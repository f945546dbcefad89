"""Transcribes a WAV file with Whisper.

One method makes the spectrogram, one listens and stores cross-attention's keys and values, and one decodes.
"""

import argparse
import copy
import itertools
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
import torch.nn.functional as F

import delegate_sdk

MODEL = "openai/whisper-tiny"


class CachedLayer(torch.nn.Module):
    """One of the decoder's layers, with the keys and values of both its attentions in buffers."""

    def __init__(self, layer, config, dtype):
        super().__init__()
        self.layer, self.heads = layer, config.decoder_attention_heads
        for prefix, length in (("", config.max_target_positions), ("cross_", config.max_source_positions)):
            for name in ("keys", "values"):
                shape = (1, self.heads, length, config.d_model // self.heads)
                self.register_buffer(prefix + name, torch.zeros(shape, dtype=dtype))

    def split_heads(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def listen(self, encoded):
        cross = self.layer.encoder_attn
        self.cross_keys.copy_(self.split_heads(cross.k_proj(encoded)).to(self.keys.dtype))
        self.cross_values.copy_(self.split_heads(cross.v_proj(encoded)).to(self.keys.dtype))

    def update(self, key, value, layer_index, kwargs):
        """What transformers' attention asks of a cache."""
        self.keys.index_copy_(2, kwargs["positions"], key.to(self.keys.dtype))
        self.values.index_copy_(2, kwargs["positions"], value.to(self.keys.dtype))
        return self.keys.float(), self.values.float()

    def forward(self, x, positions, visible):
        layer, cross = self.layer, self.layer.encoder_attn
        x = x + layer.self_attn(layer.self_attn_layer_norm(x), None, self, visible, positions=positions)[0]
        query = self.split_heads(cross.q_proj(layer.encoder_attn_layer_norm(x)))
        heard = F.scaled_dot_product_attention(query, self.cross_keys.float(), self.cross_values.float())
        x = x + cross.out_proj(heard.transpose(1, 2).flatten(2))
        return x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))


class Spectrogram(torch.nn.Module):
    """One window's samples, padded with silence -> Whisper's input, [1, mels, frames]."""

    def __init__(self, extractor):
        super().__init__()
        self.width, self.hop = extractor.n_fft, extractor.hop_length
        self.register_buffer("filters", torch.tensor(extractor.mel_filters, dtype=torch.float32))

    def forward(self, samples):
        frames = torch.stft(samples, self.width, self.hop, window=torch.hann_window(self.width), return_complex=True)
        levels = (frames.T[:-1].abs().square() @ self.filters).clamp(min=1e-10).log10()
        return levels.clamp(min=levels.max() - 8).T[None] / 4 + 1  # Whisper hears 80 dB below the loudest


class Encode(torch.nn.Module):
    """A spectrogram [1, mels, frames] -> nothing but the layers' new state."""

    def __init__(self, model, layers):
        super().__init__()
        self.encoder, self.layers = model.model.encoder, layers

    def forward(self, spectrogram):
        encoded = self.encoder(spectrogram).last_hidden_state
        for layer in self.layers:
            layer.listen(encoded)


class Decode(torch.nn.Module):
    """(ids [1, 1], positions [1]) -> the next token's logits. Later positions in the cache are ignored."""

    def __init__(self, model, layers):
        super().__init__()
        decoder = model.model.decoder
        self.tokens, self.places, self.norm = decoder.embed_tokens, decoder.embed_positions, decoder.layer_norm
        self.layers, self.head = layers, model.proj_out

    def forward(self, ids, positions):
        x = self.tokens(ids).float() + self.places(ids, position_ids=positions)
        visible = torch.arange(self.places.num_embeddings) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, positions, visible[None, None])
        return self.head(self.norm(x))[0, -1]


class HalfLinear(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.float(), self.bias)


def halve_weights(model):
    """A step is bound by the bytes that it reads. Whisper was trained in float16, so its weights lose nothing."""
    for module in (*model.model.decoder.modules(), model.proj_out):
        if type(module) is torch.nn.Linear and torch.equal(module.weight.half().float(), module.weight):
            module.weight.data = module.weight.data.half()  # in place, since the embedding shares the head's
            module.__class__ = HalfLinear


def export_methods(model, dtype=torch.float16, scheme=None, backend=None):
    """What `lower` takes. `dtype` is that of the caches, and of the decoder's weights if there is no scheme."""
    model, config = copy.deepcopy(model), model.config
    if dtype == torch.float16 and scheme is None:
        halve_weights(model)
    layers = torch.nn.ModuleList(CachedLayer(layer, config, dtype) for layer in model.model.decoder.layers)
    spectrogram = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    methods = {
        "encode": torch.export.export(Encode(model, layers).eval(), (spectrogram,)),
        "decode": torch.export.export(Decode(model, layers).eval(), (torch.tensor([[0]]), torch.tensor([0]))),
    }
    if scheme is None:
        return methods
    return {name: delegate_sdk.quantize(method, scheme, backend=backend) for name, method in methods.items()}


def listen(session, spectrogram):
    """Runs the encoder. Returns the step: a function from each token in turn to the logits of the next."""
    session.methods["encode"](spectrogram)
    decode, positions = session.methods["decode"], itertools.count()
    return lambda token: decode(np.array([[token]], np.int64), np.array([next(positions)], np.int64))


@torch.inference_mode()
def listen_with_pytorch(model, spectrogram):
    """The same from the untouched model, with its own cache."""
    encoded, cache = model.model.encoder(torch.from_numpy(spectrogram)), None

    @torch.inference_mode()
    def step(token):
        nonlocal cache
        result = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([[token]]), cache=cache, use_cache=True)
        cache = result.cache
        return result.logits[0, -1].numpy()

    return step


def generate(step, model):
    """Whisper's prompt, with the language that it hears, and then the likeliest tokens, up to the end of the text."""
    rules = model.generation_config
    tokens = [rules.decoder_start_token_id]
    if rules.is_multilingual:
        logits = step(tokens[0])
        tokens += [max(rules.lang_to_id.values(), key=logits.__getitem__), rules.task_to_id["transcribe"]]
        step(tokens[1])
    step(tokens[-1])
    tokens.append(rules.no_timestamps_token_id)
    banned = [*rules.suppress_tokens, *rules.begin_suppress_tokens]
    while tokens[-1] != rules.eos_token_id and len(tokens) < model.config.max_target_positions:
        logits = step(tokens[-1]).copy()
        logits[banned], banned = -np.inf, rules.suppress_tokens
        tokens.append(int(logits.argmax()))
    return tokens


def read_samples(path, rate):
    """Mono, from -1 to 1, at `rate` a second."""
    saved_rate, saved = scipy.io.wavfile.read(path)
    if not saved.size or not np.isfinite(saved).all():
        raise ValueError("it holds no samples, or some that are not numbers")
    samples = saved.reshape(len(saved), -1).mean(1, dtype=np.float32)
    if saved.dtype.kind != "f":
        samples = samples / 2 ** (8 * saved.itemsize - 1) - (saved.dtype.kind == "u")
    return scipy.signal.resample_poly(samples, rate, saved_rate)


def windows(samples, length):
    """Pieces of at most `length`. Each ends at the quietest moment of its last fifth, so as not to cut a word."""
    moment = length // 150
    while len(samples) > length:
        first = length - 30 * moment
        quietest = np.square(samples[first:length]).reshape(30, moment).sum(1).argmin()
        piece, samples = np.split(samples, [first + quietest * moment + moment // 2])
        yield piece
    yield samples


def time_steps(listeners, tokens, rounds=7):
    """Each one's median seconds for a step. They take turns to decode all of `tokens`."""
    seconds = [[] for _ in listeners]
    for _ in range(rounds):
        for listener, times in zip(listeners, seconds, strict=True):
            step = listener()
            for token in tokens:
                start = time.perf_counter()
                step(token)
                times.append(time.perf_counter() - start)
    return map(statistics.median, seconds)


def load_model(name):
    """The Hugging Face model, and its processor: the spectrogram and the tokenizer."""
    import transformers

    transformers.logging.disable_progress_bar()
    # transformers imports torchao, which reports the GPU extensions that a CPU build cannot load.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).addFilter(lambda record: record.levelno >= logging.ERROR)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()
    return model, transformers.WhisperProcessor.from_pretrained(name, clean_up_tokenization_spaces=False)


def run(options):
    print(f"Loading {options.model} ...", flush=True)
    try:
        model, processor = load_model(options.model)
    except OSError as error:
        sys.exit(f"Cannot load {options.model}: {error}\nWith no network, name a local copy with --model FOLDER.")
    extractor, rate = processor.feature_extractor, processor.feature_extractor.sampling_rate
    try:
        samples = read_samples(options.wav, rate)
    except Exception as error:  # scipy raises several kinds for a damaged header
        sys.exit(f"Cannot read {options.wav}: {error}\nGive a whole WAV file of integer or float samples.")

    print("Exporting, and lowering to xnnpack_like ...", flush=True)
    methods = export_methods(model, getattr(torch, options.dtype), options.scheme, "xnnpack_like")
    methods["spectrogram"] = torch.export.export(Spectrogram(extractor), (torch.zeros(extractor.n_samples),))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    delegate_sdk.lower(methods, backends=["xnnpack_like"], strict=True).save(options.output)
    print(f"Saved {options.output} ({options.output.stat().st_size / 1e6:.0f} MB)\n")

    with delegate_sdk.load(options.output, threads=options.threads) as session:
        torch.set_num_threads(options.threads)
        count, differences = 0, []
        for window in windows(samples, extractor.n_samples):
            spectrogram = session.methods["spectrogram"](np.pad(window, (0, extractor.n_samples - len(window))))
            ours = generate(listen(session, spectrogram), model)
            text = processor.decode(ours, skip_special_tokens=True).strip()
            print(text if ours[-1] == model.generation_config.eos_token_id else f"{text} [out of room]", flush=True)
            count += len(ours)
            features = extractor(window, sampling_rate=rate, return_tensors="np").input_features
            if ours != (theirs := generate(listen_with_pytorch(model, features), model)):
                differences.append(f"PyTorch wrote: {processor.decode(theirs, skip_special_tokens=True).strip()}")
        print("", *differences or [f"All {count} tokens are those of PyTorch in float32."], sep="\n")
        if options.time:
            listeners = (lambda: listen(session, spectrogram), lambda: listen_with_pytorch(model, spectrogram))
            here, eager = time_steps(listeners, ours)
            print(
                f"A decode step on {options.threads} threads: {here * 1e3:.2f} ms, "
                f"and {eager * 1e3:.2f} ms in eager PyTorch ({eager / here:.2f} times its speed)."
            )
    if differences and options.scheme is None:
        sys.exit("The tokens differ from PyTorch's. A float16 cache can turn a close choice; --dtype float32 has none.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path, help="speech, of any length, rate and number of channels")
    parser.add_argument("--scheme", help="of delegate_sdk.quantize, one without calibration, such as dynamic or 8da4w")
    parser.add_argument("--dtype", choices=["float16", "float32"], default="float16", help="of the caches and weights")
    parser.add_argument("--time", action="store_true", help="time a decode step beside eager PyTorch's")
    parser.add_argument("--model", default=MODEL, metavar="FOLDER", help=f"a local copy of {MODEL}")
    parser.add_argument("--output", type=Path, default=Path("build/whisper.dlg"), help="where to save the model")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    try:
        run(parser.parse_args())
    except delegate_sdk.DelegateError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
