"""Measures how far the text schemes move SmolLM2's predictions, and fails if they fall behind llama.cpp's formats.

The figure is the mean KL divergence of the next token's distribution from float32 PyTorch's, over the first 384 tokens
of a text, which the lowered program reads one at a time. The model is downloaded on first use.
"""

import argparse
import inspect
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import delegate_sdk
from delegate_sdk import text
from delegate_sdk.frontend.quantization.registration import register_ops

MODEL, SCORED, CALL = "HuggingFaceTB/SmolLM2-135M-Instruct", 384, 512
# Megabytes, and the divergence on each text, measured in the same way with Python 3.11's texts.
LLAMA_CPP = {"text_int4": (90.0, [0.2108, 0.2891, 0.1788]), "text_int8": (143.0, [0.0042, 0.0050, 0.0037])}


def manual(*names):
    return " ".join(" ".join(topics[name] for name in names).split())


def scored_texts():
    return {
        "manual": manual("objects", "exceptions"),
        "license": " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split()),
        "code": inspect.getsource(textwrap.TextWrapper._wrap_chunks),
    }


def divergence(session, tokens, expected):
    logits = np.stack([session.run(tokens[None, at : at + 1], np.array([at]))[0, -1] for at in range(len(tokens))])
    return float((expected.exp() * (expected - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean())


def measure(exported, scheme, calibration, cases, backend):
    """Seconds of processor time to quantize, the file's megabytes, and each text's divergence."""
    start = time.process_time()
    quantized = delegate_sdk.quantize(exported, scheme, calibration, backend=backend)
    seconds = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.dlg"
        delegate_sdk.lower(quantized, [backend]).save(path)
        with delegate_sdk.load(path, threads=1) as session:
            return seconds, path.stat().st_size / 1e6, [divergence(session, *case) for case in cases]


def prepare(calibration_tokens):
    """The exported model, the calibration's calls, and each text's tokens with PyTorch's log-probabilities."""
    register_ops()  # transformers would import torchao, noisily
    import transformers

    encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    scored = [torch.tensor(encode(words)[:SCORED]) for words in scored_texts().values()]
    with torch.no_grad():
        cases = [(tokens.numpy(), model(tokens[None]).logits[0].log_softmax(-1)) for tokens in scored]
    other = torch.tensor(encode(manual("formatstrings", "compound"), truncation=True, max_length=calibration_tokens))
    return text.export(model), [(ids[None], torch.arange(len(ids))) for ids in other.split(CALL)], cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="xnnpack_like")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    options = parser.parse_args()
    torch.set_num_threads(1)
    exported, calls, cases = prepare(options.calibration_tokens)
    print("scheme", "calibrated", "seconds", "MB", *scored_texts(), sep=" | ")
    passed = True
    for scheme, calibration in (("text_int8", None), ("text_int4", None), ("text_int4", calls)):
        seconds, size, errors = measure(exported, scheme, calibration, cases, options.backend)
        their_size, theirs = LLAMA_CPP[scheme]
        bounds = [0.7 * error if calibration else 1.1 * error + 0.001 for error in theirs]
        ok = size <= 1.1 * their_size and all(error <= bound for error, bound in zip(errors, bounds, strict=True))
        figures = f"{seconds:.0f}", f"{size:.1f}", *(f"{error:.4f}" for error in errors)
        print(scheme, "yes" if calibration else "no", *figures, "ok" if ok else "FAILED", sep=" | ", flush=True)
        passed &= ok
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
