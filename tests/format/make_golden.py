"""Writes the golden files of the current format, and the reference runtime's outputs for them.

Run it as `PYTHONPATH=tests python tests/format/make_golden.py`. A released file is never made again, so this skips
those that exist; delete one that no release has shipped to have it remade.
"""

from pathlib import Path

import format_samples
import numpy as np

import delegate_sdk
from delegate_sdk.format.container import FORMAT_VERSION

if __name__ == "__main__":
    for backend in format_samples.BACKENDS:
        path = Path(__file__).parent / "golden" / f"format{FORMAT_VERSION}-{backend}.dlg"
        if path.exists():
            continue
        path.parent.mkdir(exist_ok=True)
        program, random, arrays = format_samples.program(backend), np.random.default_rng(1), {}
        program.save(path)
        with delegate_sdk.load(path, reference=True) as session:
            for name, method in program.methods.items():
                for call, n in enumerate((3, 5)):  # the second call sees the state, and other sizes
                    inputs = format_samples.arguments(method, random, n)
                    for side, values in (("in", inputs), ("out", session.methods[name](*inputs))):
                        arrays |= {f"{name}.{call}.{side}.{i}": value for i, value in enumerate(values)}
        np.savez_compressed(path.with_suffix(".npz"), **arrays)
        print(f"wrote {path}")
