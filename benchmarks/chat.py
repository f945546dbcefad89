"""Tokens a second for SmolLM2-135M on xnnpack_like, beside llama.cpp: a prompt, and decoding early and late in a text.

The engines read the same tokens and take turns in one process. llama.cpp's figure is the better of flash attention on
and off. Accuracy is the mean KL divergence of the next token's distribution from float32 PyTorch's.
llama.cpp's files are kept in the folder, and ours are lowered every time. The exit status is 1 if a file of ours is
over a tenth larger, or less accurate, than llama.cpp's.
"""

import argparse
import contextlib
import importlib.util
import json
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from deployment import BACKENDS, seconds
from text import CONTEXT, FAR, MODEL, NEAR, PROMPT
from turns import OURS, machine, markdown, positive, take_turns, threads_named

import delegate_sdk
from delegate_sdk.text import export

PEER, STEPS, SCORED = "llama.cpp", 24, 384
# By bits: the dtype that we export, our scheme, and llama.cpp's.
WEIGHTS = {4: ("float32", "text_int4", "Q4_0"), 8: ("float32", "text_int8", "Q8_0"), 16: ("bfloat16", None, "F16")}
# A turn's calls, as position and count. The latest comes first, since a call forgets the tokens after it.
WORK = {
    f"at {FAR:,}": [(FAR + step, 1) for step in range(STEPS)],
    f"at {NEAR}": [(NEAR + step, 1) for step in range(STEPS)],
    "prompt": [(0, PROMPT)],
}
Reader = Callable[[np.ndarray, int], np.ndarray]
Record = dict[str, Any]


def checkpoint(name: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()


def lowered(name: str, bits: int, folder: Path) -> Path:
    dtype, scheme, _ = WEIGHTS[bits]
    exported, path = export(checkpoint(name, dtype), CONTEXT), folder / f"{bits}-bits.dlg"
    if scheme:
        exported = delegate_sdk.quantize(exported, scheme, backend=BACKENDS[0])
    delegate_sdk.lower(exported, BACKENDS, strict=True).save(path)
    return path


def read_on(session: Any, tokens: np.ndarray, position: int) -> np.ndarray:
    return session.run(tokens[None], position + np.arange(len(tokens)))[0, -1]


def divergence(read: Reader, tokens: np.ndarray, expected: torch.Tensor) -> float:
    got = torch.tensor(np.array([read(token[None], at) for at, token in enumerate(tokens[:SCORED])])).log_softmax(-1)
    return torch.nn.functional.kl_div(got, expected, reduction="batchmean", log_target=True).item()


def turn(read: Reader, tokens: np.ndarray, calls: list[tuple[int, int]]) -> list[float]:
    """Seconds a token."""
    return [seconds(read, tokens[at : at + count], at) / count for at, count in calls]


def rates(readers: dict[str, Reader], tokens: np.ndarray, rounds: int) -> dict[str, dict[str, float]]:
    """Tokens a second, by work and then by engine."""
    for read in readers.values():
        read(tokens[:FAR], 0)
    found = {}
    for work, calls in WORK.items():
        times = take_turns({name: partial(turn, read, tokens, calls) for name, read in readers.items()}, rounds)
        found[work] = {name: 1 / time for name, time in times.items()}
    return found


def measure(options: argparse.Namespace) -> list[Record]:
    import chat_llama

    model = checkpoint(options.model, "float32")
    if model.config.model_type != "llama":
        sys.exit(f"{options.model} is a {model.config.model_type} model, and only Llama checkpoints can be converted")
    folder = options.folder / re.sub(r"\W+", "-", options.model).strip("-")
    folder.mkdir(parents=True, exist_ok=True)
    prose = " ".join(" ".join(topics[name] for name in ("objects", "exceptions", "naming", "types")).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer.encode(prose, truncation=True, max_length=CONTEXT))
    expected, records = model(torch.tensor(tokens[None, :SCORED])).logits[0].log_softmax(-1), []
    for bits in options.bits:
        print(f"{bits} bits: lowering and timing", file=sys.stderr)
        ours, theirs = lowered(options.model, bits, folder), chat_llama.gguf_file(model, WEIGHTS[bits][2], folder)
        record = {"bits": bits, "bytes": {OURS: ours.stat().st_size, PEER: theirs.stat().st_size}, "rates": {}}
        for threads in options.threads:
            with contextlib.ExitStack() as stack:
                readers = {OURS: partial(read_on, stack.enter_context(delegate_sdk.load(ours, threads=threads)))}
                for name, flash in ((PEER, True), (f"{PEER}, no flash attention", False)):
                    readers[name] = stack.enter_context(chat_llama.opened(theirs, CONTEXT, threads, flash))
                if "divergence" not in record:
                    record["divergence"] = {name: divergence(readers[name], tokens, expected) for name in (OURS, PEER)}
                record["rates"][threads] = rates(readers, tokens, options.rounds)
        records.append(record)
    return records


def is_comparable(record: Record) -> bool:
    """The 0.001 is for 16 bits, where both divergences are rounding noise."""
    size, error = record["bytes"], record["divergence"]
    return size[OURS] <= 1.1 * size[PEER] and error[OURS] <= 1.1 * error[PEER] + 0.001


def report(records: list[Record]) -> str:
    header, lines, ratios = ["Weights", "Work"], [], {threads: [] for threads in records[0]["rates"]}
    for threads in ratios:
        header += [f"{OURS}, {threads_named(threads)}", PEER, "ratio"]
    for record in records:
        for number, work in enumerate(reversed(WORK)):
            lines.append(["" if number else f"{record['bits']} bits", work])
            for threads, found in record["rates"].items():
                ours, theirs = found[work][OURS], max(rate for name, rate in found[work].items() if name != OURS)
                ratios[threads].append(ours / theirs)
                lines[-1] += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
    means = ", ".join(f"{statistics.geometric_mean(found):.2f} on {threads_named(n)}" for n, found in ratios.items())
    files = [
        [f"{record['bits']} bits"]
        + [f"{size / 1e6:.1f}" for size in record["bytes"].values()]
        + [f"{error:.4f}" for error in record["divergence"].values()]
        for record in records
    ]
    parts = [markdown(header, lines), f"Geometric mean of the ratios: {means}."]
    parts += [markdown(["Weights", f"{OURS}, MB", PEER, f"{OURS}, KL divergence", PEER], files)]
    void = [f"{r['bits']} bits: OURS IS LARGER OR LESS ACCURATE." for r in records if not is_comparable(r)]
    return "\n\n".join(parts + void)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=int, nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each engine gets")
    parser.add_argument("--model", default=MODEL, help="a Llama checkpoint's name or folder")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/chat"))
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks/chat.json"))
    options = parser.parse_args()
    if missing := [name for name in ("llama_cpp", "gguf") if not importlib.util.find_spec(name)]:
        parser.error(f"this needs {', '.join(missing)}; `make bench-chat` installs the peer and runs it")
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with torch.no_grad():
        records = measure(options)
    about = {"machine": machine(), "model": options.model, "llama-cpp-python": version("llama-cpp-python")}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps({**about, "records": records}, indent=1))
    print("; ".join(f"{key}: {value}" for key, value in about.items()), report(records), sep="\n\n")
    return int(not all(map(is_comparable, records)))


if __name__ == "__main__":
    sys.exit(main())
