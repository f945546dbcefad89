"""What a deployer pays besides latency, on xnnpack_like and on the peers that are installed.

    deployment.py [peak] [load] [shapes] [start] [--folder DIR]

peak: one core's register-only rates. load: time and memory to load ResNet-50. shapes: MiniLM on mixed shapes,
against repeated ones. start: a C process's first result.
Files are made once, in the folder; each load is a fresh process.
"""

import argparse
import ctypes
import importlib.util
import json
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

BACKENDS = ["xnnpack_like"]


def opener(engine, threads=1):
    """Imports an engine, and gives a function that loads a file and returns the function that runs it."""
    if engine == "ours":
        import delegate_xnnpack_like  # noqa: F401

        import delegate_sdk

        return lambda path: delegate_sdk.load(path, threads=threads).run
    if engine == "openvino":
        import openvino

        core, config = openvino.Core(), {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        return lambda path: (lambda r: lambda *x: r.infer(x))(
            core.compile_model(path, "CPU", config).create_infer_request()
        )
    import onnxruntime

    def load(path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options)
        names = [given.name for given in session.get_inputs()]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))

    return load


def peers():
    return [
        name
        for name in ("onnxruntime", "openvino")
        if importlib.util.find_spec(name) and importlib.util.find_spec("onnx")
    ]


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def measure_load(engine, path):
    load, image = opener(engine), np.zeros((1, 3, 224, 224), np.float32)
    before, start = resident_mb(), time.perf_counter()
    run = load(path)
    elapsed = time.perf_counter() - start
    run(image)
    print(json.dumps([elapsed, resident_mb() - before]))


def first_output(model, names):
    import torch

    forward = lambda self, *inputs: self.model(**dict(zip(names, inputs, strict=True)), return_dict=False)[0]  # noqa: E731
    wrapper = type("FirstOutput", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = model
    return wrapper.eval()


def make_resnet(folder):
    import torch
    import transformers

    import delegate_sdk

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model, image = first_output(model, ["pixel_values"]), torch.randn(1, 3, 224, 224)
    exported = torch.export.export(model, (image,))
    for scheme, program in (("fp32", exported), ("int8", delegate_sdk.quantize(exported, "static", [(image,)]))):
        for suffix, winograd in (("", True), ("-direct", False)):
            lowered = delegate_sdk.lower(program, BACKENDS, {BACKENDS[0]: {"winograd": winograd}}, strict=True)
            lowered.save(folder / f"resnet-{scheme}{suffix}.dlg")
    if "onnxruntime" in peers():
        from onnxruntime import quantization

        plain, prepared = folder / "resnet-fp32.onnx", folder / "prepared.onnx"
        torch.onnx.export(model, (image,), plain, input_names=["x"], dynamo=False, opset_version=17)
        quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
        batches = iter([{"x": image.numpy()}])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared, folder / "resnet-int8.onnx", reader, per_channel=True, activation_type=unsigned
        )


def load(folder):
    if not (folder / "resnet-int8-direct.dlg").exists():
        make_resnet(folder)
    for scheme in ("int8", "fp32"):
        files = [("ours", f"resnet-{scheme}.dlg"), ("ours", f"resnet-{scheme}-direct.dlg")]
        files += [(engine, f"resnet-{scheme}.onnx") for engine in peers()]
        samples = {entry: [] for entry in files}
        for engine, name in files * 5:
            command = [sys.executable, __file__, "--child", engine, folder / name]
            samples[engine, name].append(json.loads(subprocess.check_output(command)))
        for (engine, name), rows in samples.items():
            elapsed, grown = np.median(rows, 0)
            size = (folder / name).stat().st_size / 1e6
            print(f"{engine:12} {name:24} file {size:6.1f} MB  load {elapsed * 1e3:6.0f} ms  memory {grown:6.1f} MB")


def tokens_of(batch, length):
    return np.full((batch, length), 1000), np.ones((batch, length), np.int64)


def make_minilm(folder):
    import torch
    import transformers

    import delegate_sdk

    names, example = ["input_ids", "attention_mask"], tuple(map(torch.from_numpy, tokens_of(2, 32)))
    model = first_output(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), names)
    axes = {0: torch.export.Dim("batch", min=1, max=16), 1: torch.export.Dim("length", min=2, max=512)}
    exported = torch.export.export(model, example, dynamic_shapes={"inputs": (axes, axes)})
    if "onnxruntime" in peers():
        from onnxruntime import quantization

        plain, dynamic = folder / "minilm.onnx", {name: {0: "batch", 1: "length"} for name in names}
        torch.onnx.export(model, example, plain, input_names=names, dynamic_axes=dynamic, dynamo=False)
        quantization.quantize_dynamic(plain, folder / "minilm-int8.onnx", op_types_to_quantize=["MatMul"])
    delegate_sdk.lower(delegate_sdk.quantize(exported, "dynamic"), BACKENDS, strict=True).save(
        folder / "minilm-int8.dlg"
    )


def shapes(folder):
    """Each shape is timed twice in a row: the first time is among mixed shapes, and the second is repeated."""
    if not (folder / "minilm-int8.dlg").exists():
        make_minilm(folder)
    calls = [tokens_of(*shape) for shape in np.random.default_rng(0).integers((1, 8), (5, 96), (300, 2))]
    for engine in ("ours", *peers()):
        run = opener(engine)(folder / f"minilm-int8.{'dlg' if engine == 'ours' else 'onnx'}")
        mixed, repeated = np.mean([[seconds(run, *call) for _ in range(2)] for call in calls], 0) * 1e3
        print(
            f"{engine:12} int8 MiniLM: mixed {mixed:.2f} ms, repeated {repeated:.2f} ms, ratio {mixed / repeated:.2f}"
        )


def start(folder):
    """The whole of a delegate-run process, which writes its result and exits."""
    import footprint
    from delegate_xnnpack_like import LIBRARY

    model, x = footprint.small_model(folder)
    command = [
        Path(sys.executable).with_name("delegate-run"),
        "model.dlg",
        "x.npy",
        "--backend",
        LIBRARY,
        "--output",
        "y",
    ]
    run = partial(subprocess.run, command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    times = [seconds(run) * 1e3 for _ in range(51)][1:]
    np.testing.assert_allclose(np.load(folder / "y0.npy"), model(x).detach(), rtol=1e-4, atol=1e-4)
    print(f"delegate-run, a small float32 CNN: median {np.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})")


def peak_rate(codes):
    """One core's operations a second, in float32 or on 8-bit codes."""
    from delegate_xnnpack_like import LIBRARY

    loop, rounds = ctypes.CDLL(LIBRARY).xnnpack_like_peak, ctypes.c_int64(20_000_000)
    loop.restype = ctypes.c_double
    return loop(codes, rounds) / min(seconds(loop, codes, rounds) for _ in range(7))


def peak(folder):
    for name, codes in (("fp32", False), ("int8", True)):
        print(f"{name}: {peak_rate(codes) / 1e9:.1f} billion operations a second")


def main():
    parts = {part.__name__: part for part in (peak, load, shapes, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return measure_load(*options.child)
    warnings.simplefilter("ignore")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.parts or parts:
        parts[name](options.folder)


if __name__ == "__main__":
    main()
