"""What the quick seeded fuzz test and `make fuzz` share: seeds, a mutator, and the trial of one input."""

import contextlib
import importlib
import struct
import warnings

import numpy as np
import xxhash

import delegate_sdk
from delegate_sdk.format import container
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.reader import read_program
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.session import Session
from support import format_samples

LIMITS = LoadLimits(arena_bytes=1 << 20)
_PLUGINS = [
    importlib.import_module(name)
    for name in ("delegate_xnnpack_like", "delegate_nnpi_like.backend", "delegate_cuda_dq.backend")
]
_EDGES = [0, 1, 2, 3, 4, 7, 8, 9, 16, 64, 65, 255, 256, 1 << 16, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 62, -1, -2]
_FLOATS = [struct.unpack("<I", struct.pack("<f", x))[0] for x in (np.nan, np.inf, -1.0, 1e-45, 3e38)]


def seeds(folder):
    """One small file for each method that a backend takes a part of."""
    found = []
    for backend in format_samples.BACKENDS:
        for name in format_samples.METHODS:
            program = format_samples.program(backend, [name])
            if backend == "host" or any(step["backend"] for step in program.describe()["steps"]):
                program.save(folder / f"{backend}-{name}.dlg")
                found.append((folder / f"{backend}-{name}.dlg").read_bytes())
    return found


def split(file):
    end = container.HEADER_SIZE + int.from_bytes(file[16:24], "little")
    return file[container.HEADER_SIZE : end], file[end:]


def sealed(table, data, version=container.FORMAT_VERSION):
    """A file with true sizes and checksums, so that damage reaches the checks behind them."""
    table = table.ljust(container.aligned(len(table)), b"\0")
    return container.header(table, len(data), xxhash.xxh3_64_intdigest(data), version) + table + data


def mutate(file, random):
    """Changes a few numbers in place: moving bytes would break every offset, and stop at the first check."""
    table, data = split(file)
    changed = bytearray(table.ljust(8, b"\0"))
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        width = random.choice((1, 2, 4, 4, 4, 8))
        at = random.randrange(len(changed) // width) * width
        old = int.from_bytes(changed[at : at + width], "little")
        if width == 8 and old < 256 and random.random() < 0.5:  # a size, wherever it occurs, so that types agree
            new = struct.pack("<q", random.choice(_EDGES))
            for place in range(0, len(changed) - 7, 8):
                if old and changed[place : place + 8] == old.to_bytes(8, "little"):
                    changed[place : place + 8] = new
            continue
        flipped = old ^ 1 << random.randrange(8 * width)
        new = random.choice((old + 1, old - 1, old + 4, flipped, random.choice(_EDGES), random.choice(_FLOATS)))
        changed[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return sealed(bytes(changed), data)


@contextlib.contextmanager
def _refusals():
    """A session wraps a foreign exception from a plugin or the reference runtime, and that is still a fault."""
    try:
        yield
    except delegate_sdk.DelegateError as error:
        cause = error
        while isinstance(cause, delegate_sdk.PluginError):
            cause = cause.__cause__
        if cause is not None and not isinstance(cause, delegate_sdk.DelegateError):
            raise


def attempt(file, path):
    """Reads, loads and runs `file`, and says how far it got. Any foreign exception is a fault."""
    path.unlink(missing_ok=True)  # the last input may still be mapped
    path.write_bytes(sealed(*split(file)))
    stage = "refused"
    with _refusals(), warnings.catch_warnings(action="ignore"):
        program = read_program(path, limits=LIMITS)
        stage = "read"
        program.describe()
        on_cpu = any(s.backend == "cuda_dq" for m in program.methods.values() for v in m.variants for s in v.steps)
        options = {"cuda_dq": {"device": "cpu"}} if on_cpu else None
        with Session(
            program, StepLoader(program, threads=1, options=options, backends=_PLUGINS, limits=LIMITS), LIMITS
        ) as session:
            stage = "loaded"
            for name, method in program.methods.items():
                try:
                    inputs = format_samples.arguments(method, np.random.default_rng(0))
                except (ValueError, MemoryError):  # no array has such a shape
                    return stage
                session.methods[name](*inputs)
            stage = "ran"
    return stage
