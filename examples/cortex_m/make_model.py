"""Writes an int8 MLP with random weights, some inputs for it, and the reference's outputs as main.c prints them."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import delegate_sdk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", help="an installed backend that takes int8 linear and relu")
    parser.add_argument("folder", type=Path, help="where model.dlg, inputs.bin and expected.txt go")
    arguments = parser.parse_args()
    backend, folder = arguments.backend, arguments.folder

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)).eval()
    calibration = [(torch.randn(1, 784),) for _ in range(32)]
    exported = torch.export.export(model, calibration[0])
    quantized = delegate_sdk.quantize(exported, "static", calibration, backend=backend, integer_io=True)
    delegate_sdk.lower(quantized, [backend], strict=True).save(folder / "model.dlg")

    with delegate_sdk.load(folder / "model.dlg", reference=True) as reference:
        (given,) = reference.signature()["inputs"]
        floats = torch.randn(16, 1, 784).numpy()
        inputs = np.clip(np.rint(floats / given["scale"]) + given["zero_point"], -128, 127).astype(np.int8)
        inputs.tofile(folder / "inputs.bin")
        np.savetxt(folder / "expected.txt", [reference.run(x).ravel() for x in inputs], "%d")


if __name__ == "__main__":
    main()
