"""The `isa` fixture: this CPU's paths, plain and under sanitizers; AVX-512 through SIMDe; NEON under qemu."""

import contextlib
import ctypes
import os
import platform
import subprocess
import tempfile
from pathlib import Path

import c_builds
import ml_dtypes
import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY

from delegate_sdk import InputError, ops
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.testing import trial

ISA_VARIABLE = "DELEGATE_XNNPACK_ISA"
LANES = {"avx512": 16, "avx512bw": 16, "avx2": 8, "neon": 4, "portable": 4}


def chosen_isa(cap):
    chosen = ctypes.CDLL(LIBRARY).xnnpack_like_isa
    chosen.restype = ctypes.c_char_p
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ISA_VARIABLE, cap)
        return chosen().decode()


OWN = [name for name in LANES if chosen_isa(name) == name]
PATHS = [*OWN, *(f"{name}-sanitized" for name in OWN)]
if platform.machine() == "x86_64":
    PATHS += ["avx512-simde", "avx512bw-simde", "neon-qemu"]


class Isa:
    """Runs a program of one step, in this process or, for another build, through its delegate-run."""

    def __init__(self, path):
        self.name, _, self.build = path.partition("-")
        self.lanes = LANES[self.name]

    def compare(self, graph, *inputs, threads=2, **options):
        """The native results, the reference's, and the kernels that were called."""
        targets = find_targets(["xnnpack_like"], {"xnnpack_like": options})
        program = lower_graphs({"forward": (graph.copy(), positional_signature(graph))}, {}, targets, strict=True)
        results, kernels = self.run(program, inputs, threads)
        return results, ops.interpreter(graph)(*inputs), kernels

    def run(self, program, inputs, threads):
        """The results, and the kernels that were called."""
        (variant,) = program.methods["forward"].variants
        (step,) = variant.steps
        if self.build:
            with tempfile.TemporaryDirectory() as folder:
                program.save(Path(folder) / "model.dlg")
                return self.run_file(Path(folder) / "model.dlg", inputs, threads)
        values = dict(zip(variant.inputs, map(np.asarray, inputs), strict=True))
        values |= {value: np.empty(value.shape, value.dtype) for value in step.outputs}
        with contextlib.closing(StepLoader(program, threads)(step)) as executable:
            marks = executable.plan(step.graph).marks(
                *([*map(values.get, side)] for side in (step.inputs, step.outputs))
            )
        return [values[value] for value in variant.outputs], [kernel for _, _, kernel, _ in marks]

    def run_file(self, path, inputs, threads):
        sources = c_builds.RUNTIME / "tools" / "run.c", c_builds.FOREIGN / "traced.c"
        command = c_builds.program(
            self.build, *sources, flags=("-DDLG_LINKED_BACKEND", "-Ddlg_backend_entry=traced_entry")
        )
        with tempfile.TemporaryDirectory() as folder:
            files = [f"{folder}/in{index}.npy" for index in range(len(inputs))]
            list(map(np.save, files, inputs))
            arguments = [path, *files, "--threads", str(threads), "--output", f"{folder}/out"]
            done = subprocess.run([*command, *arguments], capture_output=True, text=True)
            if done.returncode == 1 and done.stderr.startswith("delegate-run: ") and "out of range" in done.stderr:
                raise InputError(done.stderr)
            assert (done.returncode, done.stderr) == (0, "")
            outputs = [np.load(f"{folder}/out{index}.npy") for index in range(len(os.listdir(folder)) - len(files))]
        outputs = [y.view(ml_dtypes.bfloat16) if y.dtype.kind == "V" else y for y in outputs]
        return outputs, [line.split()[1] for line in done.stdout.splitlines() if line.startswith("kernel ")]

    def session(self, path, backends, threads):
        """Stands in for the conformance kit's CSession."""
        run = staticmethod(lambda *inputs: self.run_file(path, inputs, threads)[0])
        return contextlib.nullcontext(type("Session", (), {"run": run}))


@pytest.fixture(params=PATHS)
def isa(request, monkeypatch):
    chosen = Isa(request.param)
    monkeypatch.setenv(ISA_VARIABLE, chosen.name)
    if chosen.build:
        monkeypatch.setattr(trial, "CSession", chosen.session)
    return chosen


@pytest.fixture(params=[OWN[0], f"{OWN[0]}-sanitized"])
def build(request):
    """For plain kernels, which are the same on every path."""
    return Isa(request.param)


@pytest.fixture
def best_isa():
    return Isa(OWN[0])
