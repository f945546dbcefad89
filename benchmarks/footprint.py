"""Compares an environment of the runtime and xnnpack_like with one of ONNX Runtime: size, and time to a first result.

It installs the wheels of `make dist`. Environments and models are kept, and made again when the wheels change.
"""

import argparse
import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
# Each is a whole process, with the engine's default settings.
PROGRAMS = {
    "delegate_sdk": "import delegate_sdk; y = delegate_sdk.load('model.dlg').run(x)",
    "onnxruntime": "import onnxruntime; y, = onnxruntime.InferenceSession('model.onnx').run(None, {'x': x})",
    "numpy alone": "y = np.load('expected.npy')",
}


def pip_install(python: Path | str, *arguments: Path | str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *arguments], check=True)


def is_current(folder: Path, key: str) -> bool:
    return (folder / "key").exists() and (folder / "key").read_text() == key


def environment(folder: Path, requirements: list[str], key: str) -> Path:
    """The Python of an environment that holds only `requirements`: not even pip."""
    if not is_current(folder, key):
        venv.create(folder, clear=True, symlinks=True)
        pip_install(folder / "bin/python", *requirements)
        (folder / "key").write_text(key)
    return folder / "bin/python"


def small_model(folder: Path) -> tuple[Any, Any]:
    """A small CNN and its input, which are also written as model.dlg and x.npy."""
    import torch
    from torch import nn

    import delegate_sdk

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(i, o, 3), nn.ReLU(), nn.MaxPool2d(2)) for i, o in ((3, 16), (16, 32))]
    model, x = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 6 * 6, 10)).eval(), torch.randn(1, 3, 32, 32)
    delegate_sdk.lower(torch.export.export(model, (x,)), ["xnnpack_like"], strict=True).save(folder / "model.dlg")
    np.save(folder / "x.npy", x.numpy())
    return model, x


def write_models(folder: Path, onnx: Path) -> None:
    if not onnx.exists():  # only the export needs it, so it counts toward neither size
        pip_install(sys.executable, "--no-warn-conflicts", "--target", onnx, "onnx")
    sys.path.append(str(onnx))
    import torch

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    model, x = small_model(folder)
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], dynamo=False)
    np.save(folder / "expected.npy", model(x).detach().numpy())


def megabytes(python: Path) -> float:
    files = (python.parents[1] / "lib").rglob("*")
    return sum(path.stat().st_size for path in files if path.is_file()) / 1e6


def first_result(python: Path, program: str, folder: Path) -> float:
    """Milliseconds from starting the process to its result, which must be PyTorch's. Its exit is not counted."""
    code = f"import numpy as np; x = np.load('x.npy'); {program}; print(*y.ravel(), flush=True)"
    started = time.perf_counter()
    with subprocess.Popen([python, "-I", "-c", code], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        printed = process.stdout.readline()
        elapsed = time.perf_counter() - started
    expected = np.load(folder / "expected.npy").ravel()
    np.testing.assert_allclose(np.array(printed.split(), np.float32), expected, rtol=1e-4, atol=1e-4)
    return elapsed * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/footprint", help="where all is kept")
    parser.add_argument("--runs", type=int, default=15, help="timed processes of each engine; 0 gives sizes alone")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    wheels = [path for name in ("sdk", "xnnpack_like") for path in arguments.wheels.glob(f"delegate_{name}-*.whl")]
    if len(wheels) != 2:
        parser.error(f"{arguments.wheels} must hold one wheel each of the SDK and xnnpack_like; run make dist")
    key = hashlib.sha256(b"".join(map(Path.read_bytes, wheels))).hexdigest()
    ours = environment(folder / "ours", [*map(str, wheels)], key)
    theirs = environment(folder / "onnxruntime", ["onnxruntime"], "onnxruntime")
    pythons = {"delegate_sdk": ours, "onnxruntime": theirs, "numpy alone": ours}
    if not is_current(folder / "models", key):
        write_models(folder / "models", folder / "onnx")
        (folder / "models/key").write_text(key)

    # Engines take turns, so that a busy moment hurts all alike. The first round only warms the disk cache.
    rounds = [
        {name: first_result(pythons[name], program, folder / "models") for name, program in PROGRAMS.items()}
        for _ in range(1 + arguments.runs)
    ][1:]
    for python in (ours, theirs):
        packages = sorted(path.stem for path in python.parents[1].glob("lib/*/site-packages/*.dist-info"))
        print(f"{megabytes(python):6.1f} MB  {' '.join(packages)}")
    if rounds:
        print(f"\nprocess start to first result, a small float32 CNN, {os.cpu_count()} CPUs, {len(rounds)} runs")
        for name in PROGRAMS:
            times = [each[name] for each in rounds]
            print(f"{name:13} median {statistics.median(times):5.0f} ms ({min(times):.0f} to {max(times):.0f})")


if __name__ == "__main__":
    main()
