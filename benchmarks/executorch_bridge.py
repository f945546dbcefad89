"""What ExecuTorch adds to a model's time on xnnpack_like, beside our runtime alone and ExecuTorch's XNNPACK backend.

The three take turns in one process, with equal thread counts. The goal is our runtime's time plus 5% and 30
microseconds, with equal results. Models are downloaded.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from functools import partial
from importlib import metadata
from pathlib import Path

import delegate_executorch
import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from static_accuracy import MODELS
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from turns import medians

import delegate_sdk


def resnet50():
    """Each case is our program, XNNPACK's, and the calls by name. Each int8 program is from its backend's quantizer."""
    model, calibration, scored, _ = MODELS["resnet50"]()
    exported = torch.export.export(model.eval(), calibration[0])
    yield exported, exported, {"ResNet-50 float32": scored[0]}
    ours = delegate_sdk.quantize(exported, "static", calibration[:4], backend="xnnpack_like")
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    prepared = prepare_pt2e(exported.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    for call in calibration[:4]:
        prepared(*call)
    yield ours, torch.export.export(convert_pt2e(prepared), calibration[0]), {"ResNet-50 int8": scored[0]}


def minilm():
    model, calibration, _, _ = MODELS["minilm"]()
    lengths = [{1: torch.export.Dim("length", max=512)}] * 2
    ids = torch.cat([ids for ids, _ in calibration], 1)
    calls = {f"MiniLM, {n} tokens": (ids[:, :n].clone(), torch.ones_like(ids[:, :n])) for n in (16, 128)}
    # ExecuTorch takes the constants out of a program that it lowers, so each partitioner needs its own.
    yield *(torch.export.export(model.eval(), calibration[0], dynamic_shapes=lengths) for _ in range(2)), calls


def pte(exported, partitioner):
    return to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch().buffer


def measure(path, files, calls, threads, rounds):
    """Prints a row for each call, and says whether all results were equal."""
    delegate_executorch.register(threads)
    portable_lib._unsafe_reset_threadpool(threads)
    programs, all_equal = [Runtime.get().load_program(file) for file in files], True
    methods = [program.load_method("forward") for program in programs]
    with delegate_sdk.load(path, threads=threads) as alone:
        for name, tensors in calls.items():
            ready = [partial(alone.run, *(x.numpy() for x in tensors)), *(partial(m.execute, tensors) for m in methods)]
            wanted, got = ready[0](), ready[1]()[0].numpy()
            all_equal &= (equal := np.array_equal(got, wanted))
            ours, inside, xnnpack = medians(ready, rounds)
            row = [
                name,
                threads,
                f"{ours * 1e3:.2f}",
                f"{inside * 1e3:.2f} ({inside / ours:.3f}, {'met' if inside <= 1.05 * ours + 30e-6 else 'MISSED'})",
                f"{xnnpack * 1e3:.2f} ({xnnpack / ours:.2f})",
                "equal" if equal else f"DIFFERENT, by {np.abs(got - wanted).max():.3g}",
            ]
            print("|", " | ".join(map(str, row)), "|", flush=True)
    return all_equal


def main():
    models = {model.__name__: model for model in (resnet50, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"ExecuTorch {metadata.version('executorch')}; median milliseconds (the ratio to ours, and the goal)\n")
    print("| Model | Threads | Our runtime | Inside ExecuTorch | ExecuTorch's XNNPACK | Our two results |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    all_equal = True
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.dlg")
        for ours, theirs, calls in (case for name in options.models for case in models[name]()):
            delegate_sdk.lower(ours, ["xnnpack_like"], strict=True).save(path)
            partitioner = delegate_executorch.DelegatePartitioner(["xnnpack_like"])
            files = pte(ours, partitioner), pte(theirs, XnnpackPartitioner())
            for threads in options.threads:
                all_equal &= measure(path, files, calls, threads, options.rounds)
    sys.exit(not all_equal)


if __name__ == "__main__":
    main()
