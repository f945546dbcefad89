"""Runs payloads on Arm's reference model, which is a simulator on the CPU."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from delegate_sdk import FormatError, PluginError
from delegate_sdk.hooks import Executable, Payload, Run
from delegate_sdk.ir import Array, Graph
from delegate_tosa.builder import edge_names
from delegate_tosa.vela import SCHEMA


class ReferenceModel(Executable):
    thread_safe = True

    def __init__(self, payload: Payload) -> None:
        if "tosa" not in payload.blobs:
            raise FormatError("a tosa payload lacks its graph; lower the model again")
        self._tosa = bytes(payload.blobs["tosa"])
        self._estimate_ns = SCHEMA.read(payload.data).estimated_ns if payload.data else None

    def plan(self, graph: Graph) -> Run:
        return self._run

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """In a process of its own: its Python binding prints on every call, and may abort."""
        given, wanted = edge_names(len(inputs), len(outputs))
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name)).joinpath("region.tosa").write_bytes(self._tosa)
            for stem, array in zip(given, inputs, strict=True):
                np.save(folder / stem, array)
            test = {"tosa_file": "region.tosa", "ifm_name": given, "ofm_name": wanted}
            test |= {f"{side}_file": [f"{stem}.npy" for stem in test[f"{side}_name"]] for side in ("ifm", "ofm")}
            (folder / "test.json").write_text(json.dumps(test))
            command = [str(files("tosa_tools") / "bin" / "tosa_reference_model"), "--tosa_level", "EIGHTK"]
            done = subprocess.run([*command, "--test_desc", folder / "test.json"], capture_output=True, text=True)
            if done.returncode:
                said = " ".join(done.stderr.split())[:400]
                raise PluginError(f"Arm's reference model failed ({said}); load with reference=True to do without it")
            for stem, output in zip(wanted, outputs, strict=True):
                output[...] = np.load(folder / f"{stem}.npy").reshape(output.shape)

    def device_ns(self, run: Run) -> int | None:
        """Vela's estimate, since there is no device."""
        return self._estimate_ns
