"""Writes the golden files of the current format, and the reference runtime's outputs for them.

Run it as `PYTHONPATH=tests python tests/format/make_golden.py`. A released file is never made again, so this skips
those that exist; delete one that no release has shipped to have it remade.
"""

from pathlib import Path

import numpy as np
from support import control_samples, format_samples

from delegate_sdk.format.container import FORMAT_VERSION
from delegate_sdk.runtime.session import open_program


def write(name, program, plain, sizes=(3, 5), attachments=None):
    """`plain` means the same, and the reference runtime can run it."""
    path = Path(__file__).parent / "golden" / f"format{FORMAT_VERSION}-{name}.dlg"
    if path.exists():
        return
    path.parent.mkdir(exist_ok=True)
    random, arrays = np.random.default_rng(1), {}
    with open_program(plain, reference=True) as session:
        for name, method in plain.methods.items():
            for call, n in enumerate(sizes):  # a later call sees the state, and other sizes
                inputs = format_samples.arguments(method, random, n)
                given = [array.copy() for array in inputs]
                outputs = (*session.methods[name](*given), *(given[index] for index in method.signature.mutates))
                for side, values in (("in", inputs), ("out", outputs)):
                    arrays |= {f"{name}.{call}.{side}.{i}": value for i, value in enumerate(values)}
    program.save(path, attachments=attachments)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    print(f"wrote {path}")


if __name__ == "__main__":
    for backend in format_samples.BACKENDS:
        write(backend, program := format_samples.program(backend), program)
    flow, plain = (control_samples.golden(backends) for backends in (["xnnpack_like"], []))
    write("flow", flow, plain, (3, 5, 16, 1), control_samples.ATTACHMENTS)
    write("vendor", format_samples.opaque(), format_samples.opaque(backends=()))
