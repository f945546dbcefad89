"""Runs a program on the installed library or on another build, and says which kernels that called."""

import dataclasses
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY, delegate_backend, delegate_partition

from delegate_sdk import InputError, hookimpl, load, lower, ops

from . import c_builds

LANES = {"zen": 16, "avx512": 16, "avx512bw": 16, "avxvnni": 8, "avx2": 8, "i8mm": 4, "neon": 4, "portable": 4}


def opened(program, **options):
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        return load(Path(folder) / "model.dlg", **options)


def stand_in(**changes):
    """For `load(backends=...)`: the plugin, with other fields in its `Backend`."""
    backend = dataclasses.replace(delegate_backend(), **changes)
    return SimpleNamespace(delegate_backend=hookimpl(lambda: backend), delegate_partition=delegate_partition)


class Trace(NamedTuple):
    results: object
    kernels: list[str]
    workspace_bytes: int
    isa: str


def trace(program, inputs, threads=1, build=""):
    """Calls a program of one step: in this process or, for another build, through its delegate-run."""
    assert len(program.describe()["steps"]) == 1
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        program.save(path := Path(folder) / "model.dlg")
        patch.setenv("TRACE_FILE", str(log := path.with_name("trace")))
        if build:
            results = _run_build(build, path, inputs, threads)
        else:
            with load(path, threads, backends=[stand_in(library=c_builds.traced(LIBRARY))]) as session:
                results = session.run(*inputs)
        notes = [line.split() for line in log.read_text().splitlines()]
    workspace_bytes = max(int(value) for what, value in notes if what == "workspace")
    (isa,) = {value for what, value in notes if what == "isa"}
    return Trace(results, [value for what, value in notes if what == "kernel"], workspace_bytes, isa)


def _run_build(build, path, inputs, threads):
    folder = path.parent
    files = [folder / f"in{index}.npy" for index in range(len(inputs))]
    list(map(np.save, files, inputs))
    arguments = [path, *files, "--threads", str(threads), "--output", folder / "out"]
    done = subprocess.run([*c_builds.delegate_run(build), *arguments], capture_output=True, text=True)
    if done.returncode == 1 and done.stderr.startswith("delegate-run: ") and "out of range" in done.stderr:
        raise InputError(done.stderr)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    outputs = [np.load(folder / f"out{index}.npy") for index, _ in enumerate(folder.glob("out*.npy"))]
    return [y.view(ml_dtypes.bfloat16) if y.dtype.kind == "V" else y for y in outputs]


class Isa:
    """An instruction set and perhaps a build, as in "avx2" or "neon-qemu"."""

    def __init__(self, path):
        self.name, _, self.build = path.partition("-")
        self.lanes = LANES[self.name]

    def compare(self, graph, *inputs, threads=2, **options):
        """The native results, the reference's, and the kernels that were called."""
        program = lower(graph, ["xnnpack_like"], {"xnnpack_like": options}, strict=True)
        results, kernels, _, isa = trace(program, inputs, threads, self.build)
        assert isa == self.name  # a build that lacks a path would quietly take the next
        return results, ops.interpreter(graph)(*inputs), kernels
