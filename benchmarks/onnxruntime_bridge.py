"""What ONNX Runtime adds to a model's time on xnnpack_like, beside our runtime alone. Models are downloaded.

The three take turns in one process: our runtime, the provider on ONNX Runtime's threads (its default), and the provider
on its own. The goal is our runtime's time plus 5% and 30 microseconds, with equal results.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import delegate_onnxruntime
import numpy as np
import onnxruntime
from bridge_cases import beside_goal, our_program, parse
from turns import medians

import delegate_sdk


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
            cells = [beside_goal(seconds, ours) for seconds in others]
            row = [name, threads, f"{ours * 1e3:.2f}", *cells, "equal" if equal else "DIFFERENT"]
            print("|", " | ".join(map(str, row)), "|", flush=True)
    return all_equal


def main():
    options, cases = parse(__doc__)
    provider, all_equal = delegate_onnxruntime.register(), True
    print(f"ONNX Runtime {onnxruntime.__version__}; median milliseconds (the ratio to ours, and the goal)\n")
    print("| Model | Threads | Our runtime | Inside, on its threads | Inside, on ours | Results |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.dlg")
        for export, samples, calls in cases:
            delegate_sdk.lower(our_program(export(), samples), ["xnnpack_like"], strict=True).save(path)
            delegate_onnxruntime.wrap(path, path.with_suffix(".onnx"))
            for threads in options.threads:
                all_equal &= measure(path, calls, threads, provider, options.rounds)
    sys.exit(not all_equal)


if __name__ == "__main__":
    main()
