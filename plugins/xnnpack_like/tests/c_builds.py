"""Builds test programs with the C runtime and xnnpack_like linked in: under sanitizers, or for another CPU.

The core's tests use these builds too, so this file imports nothing from its folder.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

PLUGIN = Path(__file__).parents[1]
RUNTIME, FOREIGN = PLUGIN.parent.parent / "runtime", PLUGIN / "tests" / "foreign"
KERNEL_FLAGS = shlex.split((PLUGIN / "native" / "flags.txt").read_text(), comments=True)
SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


class Build(NamedTuple):
    command: list[str]  # the compiler and its flags
    needs: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()


BUILDS = {
    "sanitized": Build(["cc", "-O0", *SANITIZE]),
    "simde": Build(["cc", "-O0", *SANITIZE, "-w", '-DEMULATE_AVX512="simde_avx512.h"'], ("/usr/include/simde",)),
    "qemu": Build(["aarch64-linux-gnu-gcc", "-O1", "-static"], ("qemu-aarch64",), ("qemu-aarch64", "-cpu", "max")),
    # Its shadow memory does not fit the wider address randomization of some kernels.
    "threads": Build(["cc", "-O0", "-g1", "-fsanitize=thread"], ("setarch",), ("setarch", "-R")),
    "bare": Build(["cc", "-O0", "-DDLG_BARE"]),
    "fuzzer": Build(["clang", "-O1", "-g1", *SANITIZE, "-fsanitize=fuzzer"], ("setarch",), ("setarch", "-R")),
}


def require(*needs):
    if missing := [need for need in needs if not (shutil.which(need) or Path(need).exists())]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {missing}: install .ci/apt-packages/*")


@functools.cache
def _headers(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.h")))


def _made(name, command, *inputs):
    """The file that the command makes. Test processes share it, and it lasts until an input changes."""
    headers = _headers(RUNTIME, PLUGIN / "native", FOREIGN, *(path.parent for path in inputs))
    digest = hashlib.sha256(repr(command).encode() + headers + b"".join(map(Path.read_bytes, inputs)))
    target = PLUGIN / "build" / "c" / f"{digest.hexdigest()[:16]}-{name}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            done = subprocess.run([*command, "-o", f"{target}.new"], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            os.replace(f"{target}.new", target)
    return target


@functools.cache
def program(name, *sources, flags=()):
    """The command that runs the program of these sources, which alone get `flags`."""
    (compiler, *own), needs, launcher = BUILDS[name]
    if not (RUNTIME / "include" / "delegate.h").exists():
        pytest.skip(f"the {name} build needs the C runtime's sources: run it in a clone of delegate_sdk")
    require(compiler, *needs)
    common = [compiler, *KERNEL_FLAGS, *own, "-DCOMPACT", f"-I{RUNTIME / 'include'}", f"-I{FOREIGN}"]
    objects = []
    for source in (*sorted(RUNTIME.glob("src/*.c")), *sorted(PLUGIN.glob("native/**/*.c"))):
        # Tracing the kernels' own branches would slow a fuzzer, and teach it nothing.
        plain = ["-fno-sanitize=fuzzer"] * (name == "fuzzer" and source.parent.name == "isa")
        if (name, source.name) != ("simde", "avx2.c"):
            objects.append(_made(f"{source.stem}.o", [*common, *plain, "-c", source], source))
    return (*launcher, _made(name, [*common, *flags, *sources, *objects, "-lm", "-pthread", "-ldl"], *sources))


def delegate_run(name):
    """The command that runs this build's delegate-run, with its backend behind traced.c."""
    flags = "-DDLG_LINKED_BACKEND", "-Ddlg_backend_entry=traced_entry"
    return program(name, RUNTIME / "tools" / "run.c", FOREIGN / "traced.c", flags=flags)


@contextlib.contextmanager
def target(name):
    """A `target` for the conformance kit, which alone would not see a leak that is reported at exit."""
    with tempfile.NamedTemporaryFile("r") as reports:
        try:
            yield ["sh", "-c", 'exec "$@" 2>>"$0"', reports.name, *delegate_run(name), "--threads", "2"]
        finally:
            assert not (text := reports.read()), text


@functools.cache
def traced(library):
    """A library that puts traced.c in front of an installed one."""
    require("cc")
    source, path = FOREIGN / "traced.c", json.dumps(str(library), ensure_ascii=False)
    flags = ["-shared", "-fPIC", f"-I{PLUGIN / 'native'}", f"-DPLAIN_LIBRARY={path}"]
    return _made("traced.so", ["cc", *flags, source, "-ldl"], source)
