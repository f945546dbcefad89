"""The `isa` fixture: this CPU's paths, plain and under sanitizers; AVX-512 through SIMDe; NEON under qemu."""

import fcntl
import hashlib
import os
import platform
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import _native, arena, engine

PLUGIN = Path(__file__).parent.parent
NATIVE, FOREIGN = PLUGIN / "native", PLUGIN / "tests" / "foreign"
OWN = [facts[0] for facts in _native.isas()]
SANITIZE = ["-O0", "-DCOMPACT", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# name: (what it needs, compiler and flags, emulator)
BUILDS = {
    "sanitized": ([], ["cc", *SANITIZE, "-fsanitize=float-cast-overflow"], []),
    "simde": (["/usr/include/simde"], ["cc", *SANITIZE, "-w", '-DEMULATE_AVX512="simde_avx512.h"'], []),
    "qemu": (
        ["aarch64-linux-gnu-gcc", "qemu-aarch64"],
        ["aarch64-linux-gnu-gcc", "-O1", "-DCOMPACT", "-static"],
        ["qemu-aarch64", "-cpu", "max"],
    ),
}
PATHS = [*OWN, *(f"{name}-sanitized" for name in OWN)]
if platform.machine() == "x86_64":
    PATHS += ["avx512-simde", "avx512bw-simde", "neon-qemu"]


def build(name):
    needs, command, emulator = BUILDS[name]
    if missing := [need for need in needs if not (shutil.which(need) or Path(need).exists())]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {missing}; see .ci/apt-packages/kernels")
    sources = [FOREIGN / "driver.c", NATIVE / "engine.c", NATIVE / "pool.c", *sorted(NATIVE.glob("isa/*.c"))]
    if name == "simde":
        sources.remove(NATIVE / "isa" / "avx2.c")
    flags = runpy.run_path(str(PLUGIN / "native" / "flags.py"))["FLAGS"]
    command = [command[0], *flags, *command[1:], f"-I{NATIVE}", f"-I{FOREIGN}", *map(str, sources), "-lm", "-pthread"]
    contents = b"".join(path.read_bytes() for path in sorted([*NATIVE.rglob("*.[ch]"), *FOREIGN.iterdir()]))
    program = PLUGIN / "build" / f"{name}-{hashlib.sha256(contents + repr(command).encode()).hexdigest()[:12]}"
    program.parent.mkdir(exist_ok=True)
    with open(program.parent / f"{name}.lock", "w") as lock:  # test processes share one build
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            subprocess.run([*command, "-o", program], check=True)
    return [*emulator, program]


class Driver:
    """Stands in for the extension's `isas` and `Plan`, with a process of another build behind them."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        rows = (row.split() for row in self.process.stdout.readline().decode().strip("; \n").split(";"))
        self.facts = [(name, *map(int, numbers), codes) for name, *numbers, codes in rows]

    def plan(self, runtime, isa, code, constants, edges, inputs, arena_bytes, scratch_bytes):
        def run(arrays):
            buffers = [*arrays, *constants]
            header = [isa, len(code) // 8, inputs, len(edges), len(buffers), scratch_bytes]
            sizes = np.array([buffer.nbytes for buffer in buffers], np.int64)
            self.process.stdin.write(
                b"".join([np.array(header).tobytes(), code, sizes.tobytes(), *(b.tobytes() for b in buffers)])
            )
            self.process.stdin.flush()
            reply = self.process.stdout.read(32)
            assert len(reply) == 32, "the driver died; its report is on standard error"
            for array in arrays[inputs:]:
                array[...] = np.frombuffer(self.process.stdout.read(array.nbytes), array.dtype).reshape(array.shape)
            raised, *fault = np.frombuffer(reply, np.int64).tolist()
            if raised:
                raise _native.IndexFault(*fault)

        return type("Plan", (), {"run": staticmethod(run), "shortcut": staticmethod(lambda *_: None)})


@pytest.fixture(params=PATHS)
def isa(request, monkeypatch):
    name, _, kind = request.param.partition("-")
    monkeypatch.setenv(engine.ISA_VARIABLE, name)
    if not kind:
        yield request.param
        return
    driver = Driver(build(kind))
    monkeypatch.setattr(_native, "isas", lambda: driver.facts)
    monkeypatch.setattr(_native, "Plan", driver.plan)

    def allocate_separately(buffers):
        for buffer in buffers:
            buffer.array = np.full(buffer.nbytes, 0xFF, np.uint8)  # NaN, if it is read before it is written
        return 0

    monkeypatch.setattr(arena, "place", allocate_separately)
    assert engine.choose_isa().name == name
    yield request.param
    driver.process.communicate()
    assert driver.process.returncode == 0
