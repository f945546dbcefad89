"""Classifies a photograph with ResNet-50: exported, quantized to int8, lowered, saved, and run from Python and C."""

import argparse
import collections
import json
import logging
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import delegate_sdk

MODEL = "microsoft/resnet-50"
# These ship inside scikit-image. The default photograph is not among those that calibrate.
CALIBRATION = ("astronaut", "coffee", "rocket", "immunohistochemistry")
DEFAULT_PHOTOGRAPH = "chelsea"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's


def progress(text):
    print(f"{text} ...", flush=True)


def sample(name):
    import skimage.data

    return Image.fromarray(getattr(skimage.data, name)())


def pixels(image):
    """The middle 224 x 224 of the image at a height or width of 256, as a normalized batch of one."""
    square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (256, 256), Image.Resampling.BICUBIC)
    rgb = np.asarray(square.crop((16, 16, 240, 240)), np.float32) / 255
    return np.ascontiguousarray(((rgb - MEAN) / DEVIATION).transpose(2, 0, 1)[None])


def load_model(name):
    import huggingface_hub
    import transformers

    # transformers imports torchao, which reports the GPU extensions that a CPU build cannot load.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).addFilter(lambda record: record.levelno >= logging.ERROR)
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    except Exception as error:  # the hub's client raises many kinds
        reason = str(error).strip().partition("\n")[0]
        if name != MODEL:
            sys.exit(f"Cannot load {name}: {reason}\n--model takes a folder with config.json and the weights.")
        remedy = "Unset HF_HUB_OFFLINE" if huggingface_hub.is_offline_mode() else "Check the network and the disk"
        sys.exit(
            f"Cannot download {MODEL}: {reason}\n"
            f"{remedy}, or copy the model's folder (config.json and model.safetensors) to this machine and run\n"
            '    make demo ARGS="--model path/to/resnet-50"'
        )


def median_milliseconds(call, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def top_five(logits, labels):
    odds = np.exp(logits - logits.max())
    best = np.argsort(-logits, kind="stable")[:5]
    return [f"{odds[i] / odds.sum():6.1%}  {labels[int(i)].partition(',')[0]}" for i in best]


def print_partition(program):
    description = program.describe()
    print("\nPartition")
    for step in description["steps"]:
        counts = ", ".join(f"{count} {op}" for op, count in collections.Counter(step["ops"]).items())
        print(f"  {step['backend'] or 'host'}: {counts}")
    for (op, reason), count in collections.Counter((d["op"], d["reason"]) for d in description["declined"]).items():
        print(f"  declined {count} {op}: {reason}")


def classify_from_c(options, program, x, logits):
    """Builds classify.c, and gives it the same file and pixels."""
    config = json.loads(subprocess.check_output([sys.executable, "-m", "delegate_sdk.cli", "config", "--json"]))
    if not all(step["backend"] in config["backends"] for step in program.describe()["steps"]):
        print(f"\nThis file does not run from C; `delegate inspect {options.output}` says why.")
        return
    executable, pixel_file, logit_file = (
        options.output.absolute().with_suffix(end) for end in (".c.out", ".in", ".out")
    )
    build = [*shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c"), "-o", executable]
    build += [f"-I{config['include']}", config["library"], f"-Wl,-rpath,{Path(config['library']).parent}"]
    subprocess.run(build, check=True)
    x.tofile(pixel_file)
    command = [executable, options.output, config["backends"][options.backend], pixel_file, logit_file]
    label = subprocess.check_output(command, text=True).strip()
    if logit_file.read_bytes() != logits.tobytes():
        sys.exit(f"\nFrom C, examples/classify.c says {label}, but its logits are not Python's.")
    print(f"\nFrom C, examples/classify.c says {label}, with Python's logits bit for bit.")


def classify(options):
    try:
        x = pixels(Image.open(options.photograph) if options.photograph else sample(DEFAULT_PHOTOGRAPH))
    except OSError as error:
        sys.exit(f"Cannot read the photograph: {error}")
    progress(f"Loading {options.model}" + (" (100 MB to download, the first time)" if options.model == MODEL else ""))
    import torch

    model = load_model(options.model)
    backends = [] if options.backend == "none" else [options.backend]
    progress("Exporting")
    exported = torch.export.export(model, (torch.from_numpy(x),))
    progress(f"Quantizing to int8 on {len(CALIBRATION)} photographs")
    calibration = [(pixels(sample(name)),) for name in CALIBRATION]
    quantized = delegate_sdk.quantize(exported, "static", calibration, backend=backends[0] if backends else None)
    progress(f"Lowering to {options.backend}")
    program = delegate_sdk.lower(quantized, backends=backends)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    labels = "\n".join(label.partition(",")[0] for _, label in sorted(model.config.id2label.items()))
    program.save(options.output, attachments={"labels": labels.encode()})
    print(f"Saved {options.output} ({options.output.stat().st_size / 1e6:.1f} MB)")
    print_partition(program)

    with delegate_sdk.load(options.output, threads=options.threads) as session:
        ours = session.run(x)["logits"][0]
        our_time = median_milliseconds(lambda: session.run(x), options.runs)
    torch.set_num_threads(options.threads)
    with torch.inference_mode():
        theirs = model(torch.from_numpy(x)).logits[0].numpy()
        their_time = median_milliseconds(lambda: model(torch.from_numpy(x)), options.runs)

    print(f"\n{options.photograph or f'{DEFAULT_PHOTOGRAPH}, a cat from scikit-image'}")
    rows = [
        (f"{options.backend}, int8", "PyTorch, float32"),
        *zip(top_five(ours, model.config.id2label), top_five(theirs, model.config.id2label), strict=True),
        (f"{our_time:6.1f} ms", f"{their_time:6.1f} ms"),
    ]
    for left, right in rows:
        print(f"  {left:<36}{right}")
    print(f"  (median of {options.runs} runs; threads: {options.threads})")
    classify_from_c(options, program, x, ours)


def main():
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="an image file (default: a cat)")
    parser.add_argument("--model", default=MODEL, metavar="FOLDER", help=f"a local copy of {MODEL}")
    parser.add_argument("--backend", default="xnnpack_like", metavar="NAME|none")
    parser.add_argument("--output", type=Path, default=Path("build/resnet50.dlg"), help="where to save the model")
    parser.add_argument("--threads", type=int, default=min(cpus, 8))
    parser.add_argument("--runs", type=int, default=10, help="timed runs of each engine")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    try:
        classify(options)
    except delegate_sdk.DelegateError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
