"""`make fuzz`: atheris over the reader and the plugins' loaders, with their native code under AddressSanitizer.

Arguments go to libFuzzer. An input that fails is kept in build/fuzz; give its path to try it again.
"""

import collections
import hashlib
import importlib.util
import os
import random
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "fuzz"
PLUGINS = ("xnnpack_like", "nnpi_like", "cuda_dq")


def build(name):
    plugin = ROOT / "plugins" / name
    files = sorted([*plugin.glob("native/**/*.[ch]"), *plugin.glob("delegate_*/*.c")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
    if not (library := BUILD / f"{name}-{digest}.so").exists():
        flags = runpy.run_path(str(ROOT / "plugins/xnnpack_like/native/flags.py"))["FLAGS"]
        flags += ["-O0", "-g1", "-DCOMPACT", "-fsanitize=address", "-shared", "-fPIC", "-pthread"]
        flags += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
        subprocess.run(["gcc", *flags, *(f for f in files if f.suffix == ".c"), "-lm", "-o", library], check=True)
    return library


def restart_under_sanitizer():
    BUILD.mkdir(parents=True, exist_ok=True)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:abort_on_error=1:malloc_context_size=0",
        "SANITIZED_LIBRARIES": os.pathsep.join(str(build(name)) for name in PLUGINS),
        "PYTHONPATH": str(ROOT / "tests"),
        "OMP_NUM_THREADS": "1",
    }
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | environment)


def allocate_separately(buffers):
    """Inside one arena, the sanitizer could not see a kernel overrun its buffer."""
    for buffer in buffers:
        buffer.array = np.zeros(buffer.nbytes, np.uint8)
    return 0


def main():
    import atheris

    for name, library in zip(PLUGINS, os.environ["SANITIZED_LIBRARIES"].split(os.pathsep), strict=True):
        spec = importlib.util.spec_from_file_location(f"delegate_{name}._native", library)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    with atheris.instrument_imports(include=["delegate_sdk", *(f"delegate_{name}" for name in PLUGINS)]):
        import format_fuzzing
    sys.modules["delegate_xnnpack_like.arena"].place = allocate_separately
    corpus, stages = Path(tempfile.mkdtemp(prefix="corpus-", dir=BUILD)), collections.Counter()
    seeds = format_fuzzing.seeds(corpus)

    def try_one(file):
        stages[format_fuzzing.attempt(file, corpus.with_suffix(".dlg"))] += 1
        if stages.total() % 5000 == 0:
            print(f"{stages.total()} inputs: {dict(stages)}", flush=True)

    def mutate(file, max_size, seed):
        chance = random.Random(seed)
        if chance.random() < 0.15:
            return atheris.Mutate(file, max_size)
        # Most of what the corpus gains is refused early; starting again from a sound file reaches the plugins.
        return format_fuzzing.mutate(chance.choice(seeds) if chance.random() < 0.5 else file, chance)[:max_size]

    inputs = [] if any(not argument.startswith("-") for argument in sys.argv[1:]) else [str(corpus)]
    flags = ["-timeout=20", "-max_len=16384", "-len_control=0", f"-artifact_prefix={BUILD}/"]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[1:], *inputs], try_one, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main() if "SANITIZED_LIBRARIES" in os.environ else restart_under_sanitizer()
