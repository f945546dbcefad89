"""`make fuzz-c`: libFuzzer on the C runtime and xnnpack_like's payloads. Arguments go to libFuzzer.

An input that fails is kept in build/fuzz-c; give its path to try it again.
"""

import dataclasses
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from support import c_builds, format_oddities, routine_samples
from support.small_graphs import F32, lowered

from delegate_sdk import DelegateError
from delegate_sdk.format.parts import ControlStep, interface
from delegate_sdk.testing.cases import families

from . import c_samples

MOST_BYTES = 1 << 15


def without_graphs(program):
    """C reads only their structure, so they would soak up most changes."""

    def step(old):
        if isinstance(old, ControlStep):
            return dataclasses.replace(old, bodies=(*map(variant, old.bodies),))
        payload = dataclasses.replace(old.payload, keep_graph=False)
        return dataclasses.replace(old, graph=interface(old.inputs, old.outputs), payload=payload)

    def variant(old):
        return dataclasses.replace(old, steps=(*map(step, old.steps),))

    methods = {
        name: dataclasses.replace(m, variants=(*map(variant, m.variants),)) for name, m in program.methods.items()
    }
    return dataclasses.replace(program, methods=methods)


def write_seeds(folder, draws):
    """The sample methods, the conformance kit's cases, and well-typed but absurd ones: `draws` of each family."""
    for name in c_samples.METHODS:
        c_samples.program([name]).save(folder / name, attachments={"note": b"seed"})
        without_graphs(c_samples.program([name])).save(folder / f"{name}-bare")
    plain = [family for family in families(finite=False, static=False) for _ in range(draws)]
    for seed, family in enumerate(plain):
        chance = random.Random(seed)
        if case := family.build(seed):
            for kind, graph in (("plain", case.graph), ("odd", format_oddities.made_odd(case.graph, chance))):
                try:
                    without_graphs(lowered(graph, ["xnnpack_like"], strict=True)).save(folder / f"{kind}-{seed}")
                except DelegateError:
                    break
    for number, call in enumerate(routine_samples.calls(F32)):
        graph, _ = routine_samples.routine_graph(*call)
        without_graphs(lowered(graph, ["xnnpack_like"], strict=True)).save(folder / f"routine-{number}")
    for path in [path for path in folder.iterdir() if path.stat().st_size > MOST_BYTES]:
        path.unlink()


def fuzz(arguments, draws, **how):
    command = c_builds.program("fuzzer", Path(__file__).with_name("fuzz.c"))
    (kept := c_builds.ROOT / "build" / "fuzz-c").mkdir(exist_ok=True)
    flags = ["-timeout=20", f"-max_len={MOST_BYTES}", "-len_control=0", f"-artifact_prefix={kept}/", *arguments]
    if not all(argument.startswith("-") for argument in arguments):
        return subprocess.run([*command, *flags], **how)
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(Path(corpus), draws)
        return subprocess.run([*command, *flags, corpus], **how)


if __name__ == "__main__":
    sys.exit(fuzz(sys.argv[1:], draws=4).returncode)
