"""Compiles a TOSA graph for an Ethos-U with Vela, Arm's compiler."""

import csv
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from delegate_sdk.hooks import Decline, Payload, Schema

SCHEMA = Schema("""
table Summary {
  npu_operators: uint;
  estimated_ns: ulong;  // for one call, in Vela's default system
}
root_type Summary;
file_identifier "VELA";
""")
_SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_ACCELERATORS = [f"ethos-{family}-{size}" for family, sizes in _SIZES.items() for size in sizes]


def check(accelerator: str) -> None:
    if accelerator not in _ACCELERATORS:
        raise ValueError(f"the accelerator is one of {', '.join(_ACCELERATORS)}, not {accelerator!r}")
    if importlib.util.find_spec("ethosu") is None:
        raise ValueError("compiling for an accelerator needs Vela; install delegate-tosa[vela]")


def compile_payload(tosa: bytes, accelerator: str) -> Payload | Decline:
    """It declines unless every operator lands on the NPU. Vela gets a process of its own, since it may abort."""
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("region.tosa").write_bytes(tosa)
        command = [sys.executable, "-m", "ethosu.vela", "region.tosa", "--accelerator-config", accelerator]
        command += ["--output-format", "raw", "--output-dir", "."]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        placed = dict(re.findall(r"^(CPU|NPU) operators = (\d+)", done.stdout, re.M))
        if done.returncode or placed.get("CPU") != "0":
            said = done.stdout.strip().splitlines()[-1:] if done.returncode else ["an operator needs the CPU"]
            return Decline(f"Vela cannot compile it for the {accelerator}: {''.join(said) or 'it crashed'}")
        (row,) = csv.DictReader(next(folder.glob("*summary*.csv")).read_text().splitlines())
        summary = {"npu_operators": int(placed["NPU"]), "estimated_ns": round(float(row["inference_time"]) * 1e9)}
        blobs = {"tosa": tosa, "vela": (folder / "region_vela.npz").read_bytes()}
    return Payload(SCHEMA.write(summary), blobs=blobs, target=accelerator)
