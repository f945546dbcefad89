"""What ONNX Runtime adds to a model's time on xnnpack_like, beside our runtime alone. Models are downloaded.

The three take turns in one process: our runtime, the provider on ONNX Runtime's threads (its default), and the provider
on its own. The goal is our runtime's time plus 5% and 30 microseconds, with equal results.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import delegate_onnxruntime
import numpy as np
import onnxruntime
import torch
from static_accuracy import MODELS
from turns import medians

import delegate_sdk


def resnet50():
    model, calibration, scored, _ = MODELS["resnet50"]()
    exported = torch.export.export(model.eval(), calibration[0])
    yield exported, {"ResNet-50 float32": scored[0]}
    quantized = delegate_sdk.quantize(exported, "static", calibration[:4], backend="xnnpack_like")
    yield quantized, {"ResNet-50 int8": scored[0]}


def minilm():
    model, calibration, _, _ = MODELS["minilm"]()
    lengths = [{1: torch.export.Dim("length", max=512)}] * 2
    ids = torch.cat([ids for ids, _ in calibration], 1)
    calls = {f"MiniLM, {n} tokens": (ids[:, :n], torch.ones_like(ids[:, :n])) for n in (16, 128)}
    yield torch.export.export(model.eval(), calibration[0], dynamic_shapes=lengths), calls


def inside(path, provider, intra_op, own):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = intra_op
    # Else its idle threads would spin through the others' turns, and slow them.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings, providers=[(provider, {"threads": own})])
    names = [value.name for value in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def measure(path, calls, threads, provider, rounds):
    """Prints a row for each call, and says whether all results were equal."""
    wrapped, all_equal = path.with_suffix(".onnx"), True
    with delegate_sdk.load(path, threads=threads) as alone:
        runs = [alone.run, inside(wrapped, provider, threads, 0), inside(wrapped, provider, 1, threads)]
        for name, tensors in calls.items():
            ready = [partial(run, *(x.contiguous().numpy() for x in tensors)) for run in runs]
            all_equal &= (equal := all(np.array_equal(ready[0](), call()) for call in ready[1:]))
            ours, *others = medians(ready, rounds)
            cells = [
                f"{t * 1e3:.2f} ({t / ours:.3f}, {'met' if t <= 1.05 * ours + 30e-6 else 'MISSED'})" for t in others
            ]
            row = [name, threads, f"{ours * 1e3:.2f}", *cells, "equal" if equal else "DIFFERENT"]
            print("|", " | ".join(map(str, row)), "|", flush=True)
    return all_equal


def main():
    models = {model.__name__: model for model in (resnet50, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    provider, all_equal = delegate_onnxruntime.register(), True
    print(f"ONNX Runtime {onnxruntime.__version__}; median milliseconds (the ratio to ours, and the goal)\n")
    print("| Model | Threads | Our runtime | Inside, on its threads | Inside, on ours | Results |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.dlg")
        for exported, calls in (case for name in options.models for case in models[name]()):
            delegate_sdk.lower(exported, ["xnnpack_like"], strict=True).save(path)
            delegate_onnxruntime.wrap(path, path.with_suffix(".onnx"))
            for threads in options.threads:
                all_equal &= measure(path, calls, threads, provider, options.rounds)
    sys.exit(not all_equal)


if __name__ == "__main__":
    main()
