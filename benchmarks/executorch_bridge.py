"""What ExecuTorch adds to a model's time on xnnpack_like, beside our runtime alone and ExecuTorch's XNNPACK backend.

The three take turns in one process, with equal thread counts. The goal is our runtime's time plus 5% and 30
microseconds, with equal results. Models are downloaded.
"""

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
from bridge_cases import beside_goal, our_program, parse
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from turns import medians

import delegate_sdk


def their_program(exported, samples):
    """In int8, it is from XNNPACK's own quantizer."""
    if not samples:
        return exported
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    prepared = prepare_pt2e(exported.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    for call in samples:
        prepared(*call)
    return torch.export.export(convert_pt2e(prepared), samples[0])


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
                beside_goal(inside, ours),
                f"{xnnpack * 1e3:.2f} ({xnnpack / ours:.2f})",
                "equal" if equal else f"DIFFERENT, by {np.abs(got - wanted).max():.3g}",
            ]
            print("|", " | ".join(map(str, row)), "|", flush=True)
    return all_equal


def main():
    options, cases = parse(__doc__)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"ExecuTorch {metadata.version('executorch')}; median milliseconds (the ratio to ours, and the goal)\n")
    print("| Model | Threads | Our runtime | Inside ExecuTorch | ExecuTorch's XNNPACK | Our two results |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    all_equal = True
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "model.dlg")
        for export, samples, calls in cases:
            # ExecuTorch takes the constants out of a program that it lowers, so each partitioner needs its own.
            ours, theirs = our_program(export(), samples), their_program(export(), samples)
            delegate_sdk.lower(ours, ["xnnpack_like"], strict=True).save(path)
            partitioner = delegate_executorch.DelegatePartitioner(["xnnpack_like"])
            files = pte(ours, partitioner), pte(theirs, XnnpackPartitioner())
            for threads in options.threads:
                all_equal &= measure(path, files, calls, threads, options.rounds)
    sys.exit(not all_equal)


if __name__ == "__main__":
    main()
