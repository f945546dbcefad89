"""`make fuzz`: atheris over the reader and the plugins' loaders, with their native code under AddressSanitizer.

Arguments go to libFuzzer. An input that fails is kept in build/fuzz; give its path to try it again.
"""

import collections
import hashlib
import importlib.util
import os
import random
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import atheris
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "fuzz"
PLUGINS = ("xnnpack_like", "nnpi_like", "cuda_dq")


def build(name):
    plugin = ROOT / "plugins" / name
    files = sorted([*plugin.glob("native/**/*.[ch]"), *plugin.glob("delegate_*/*.c")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    if not (library := BUILD / f"{name}-{digest}.so").exists():
        flags = shlex.split((ROOT / "plugins/xnnpack_like/native/flags.txt").read_text(), comments=True)
        flags += ["-O0", "-g1", "-DCOMPACT", "-fsanitize=address", "-shared", "-fPIC", "-pthread"]
        flags += ["-static-libasan"]  # a shared library then links no runtime, and uses the one that is preloaded
        flags += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
        subprocess.run(["gcc", *flags, *(f for f in files if f.suffix == ".c"), "-lm", "-o", library], check=True)
    return library


def restart_under_sanitizer():
    BUILD.mkdir(parents=True, exist_ok=True)
    # gcc's own runtime would take the coverage callbacks away from libFuzzer.
    runtime = Path(atheris.path()) / "asan_with_fuzzer.so"
    environment = {
        "LD_PRELOAD": str(runtime),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16:malloc_context_size=0",
        "SANITIZED_LIBRARIES": os.pathsep.join(str(build(name)) for name in PLUGINS),
        "PYTHONPATH": str(ROOT / "tests"),
        "OMP_NUM_THREADS": "1",
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def main():
    libraries = dict(zip(PLUGINS, os.environ["SANITIZED_LIBRARIES"].split(os.pathsep), strict=True))
    plain = libraries.pop("xnnpack_like")  # the others are extension modules
    for name, library in libraries.items():
        spec = importlib.util.spec_from_file_location(f"delegate_{name}._native", library)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    with atheris.instrument_imports(include=["delegate_sdk", *(f"delegate_{name}" for name in PLUGINS)]):
        from support import (
            format_fuzzing,
            format_oddities,  # it imports every op, which sessions would otherwise do later, uninstrumented
        )
    sys.modules["delegate_xnnpack_like"].LIBRARY = plain
    corpus, stages = Path(tempfile.mkdtemp(prefix="corpus-", dir=BUILD)), collections.Counter()
    seeds = format_fuzzing.seeds(corpus)

    for index in range(len(seeds)):
        (corpus / f"recipe-{index}").write_bytes(bytes([index, index]))

    def try_one(file):
        # libFuzzer's own changes mostly break offsets, and a preloaded one takes no custom mutator. So a short
        # input is a recipe: it picks a sound file, and seeds one or two rounds of changes that keep its layout.
        # One recipe in four makes a file that is well typed but absurd instead, to reach the kernels.
        if 0 < len(file) < 1000 and sum(file) % 4 == 3:
            chance, path = random.Random(file), corpus.with_suffix(".odd")
            while not (file := format_oddities.odd_file(chance, path)):
                pass
        elif 0 < len(file) < 1000:
            recipe, file = file, seeds[file[0] % len(seeds)]
            for part in filter(None, (recipe[:8], recipe[8:])):
                file = format_fuzzing.mutate(file, random.Random(part))
        stages[format_fuzzing.attempt(file, corpus.with_suffix(".dlg"))] += 1
        if stages.total() % 1000 == 0:
            print(f"{stages.total()} inputs: {dict(stages)}", flush=True)

    inputs = [] if any(not argument.startswith("-") for argument in sys.argv[1:]) else [str(corpus)]
    flags = ["-timeout=20", "-max_len=16384", f"-artifact_prefix={BUILD}/"]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[1:], *inputs], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main() if "SANITIZED_LIBRARIES" in os.environ else restart_under_sanitizer()
