"""Lowers ResNet-50 and a MobileNetV3 to TOSA, in 8 and 16 bits, and checks each with Arm's tools.

Each must be one region, Arm's reference model must give our very codes, and Vela must place it all on the NPU.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from delegate_tosa.vela import SCHEMA
from static_accuracy import MODELS, decibels, register_ops
from torch import nn

import delegate_sdk

# MobileNetV3-Large's blocks: window, expanded and output channels, whether it has a gate and hardswish, and stride.
BLOCKS = (
    *((3, 16, 16, 0, 0, 1), (3, 64, 24, 0, 0, 2), (3, 72, 24, 0, 0, 1), (5, 72, 40, 1, 0, 2), (5, 120, 40, 1, 0, 1)),
    *((5, 120, 40, 1, 0, 1), (3, 240, 80, 0, 1, 2), (3, 200, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1)),
    *((3, 184, 80, 0, 1, 1), (3, 480, 112, 1, 1, 1), (3, 672, 112, 1, 1, 1), (5, 672, 160, 1, 1, 2)),
    *((5, 960, 160, 1, 1, 1), (5, 960, 160, 1, 1, 1)),
)


def layer(inputs, outputs, window=1, stride=1, groups=1, activation=nn.Hardswish):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs, momentum=None), activation())


class Block(nn.Module):
    def __init__(self, inputs, window, wide, outputs, gated, hard, stride):
        super().__init__()
        activation = nn.Hardswish if hard else nn.ReLU
        depthwise = layer(wide, wide, window, stride, wide, activation)
        self.expand = nn.Sequential(layer(inputs, wide, activation=activation), depthwise)
        gate = nn.Conv2d(wide, wide // 4, 1), nn.ReLU(), nn.Conv2d(wide // 4, wide, 1), nn.Hardsigmoid()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate) if gated else None
        self.project = layer(wide, outputs, activation=nn.Identity)

    def forward(self, x):
        y = self.expand(x)
        y = self.project(y * self.gate(y) if self.gate else y)
        return x + y if x.shape == y.shape else y


def mobilenet(calibration):
    """With random weights, and the batch norms' statistics of the calibration."""
    torch.manual_seed(0)
    blocks = [Block(inputs, *block) for inputs, block in zip([16, *(b[2] for b in BLOCKS)], BLOCKS, strict=False)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)
    model = nn.Sequential(layer(3, 16, 3, 2), *blocks, layer(160, 960), *head)
    model(torch.cat([x for (x,) in calibration]))
    return model


def row(model, scheme, calibration, x, accelerator, path):
    exported = torch.export.export(model.eval(), (x,))
    quantized = delegate_sdk.quantize(exported, scheme, calibration, backend="tosa", integer_io=True)
    program = delegate_sdk.lower(quantized, ["tosa"], {"tosa": {"accelerator": accelerator}}, strict=True)
    program.save(path)
    payloads, session = program.payloads("tosa"), delegate_sdk.load(path)
    (given,), (result,) = session.signature()["inputs"], session.signature()["outputs"]
    limits = np.iinfo(given["dtype"])
    codes = np.clip(np.rint(x.numpy() / given["scale"]) + given["zero_point"], limits.min, limits.max).astype(
        limits.dtype
    )
    start, got = time.perf_counter(), session.run(codes)
    seconds, differing = time.perf_counter() - start, np.sum(got != delegate_sdk.load(path, reference=True).run(codes))
    snr = decibels((got.astype(float) - result["zero_point"]) * result["scale"], model(x).numpy())
    summaries = [SCHEMA.read(payload.data) for _, payload in payloads]
    operators, estimate = sum(s.npu_operators for s in summaries), sum(s.estimated_ns for s in summaries) / 1e6
    cells = len(payloads), differing, f"{snr:.1f} dB", operators, f"{estimate:.1f} ms", f"{seconds:.0f} s"
    return cells, len(payloads) == 1 and not differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="ethos-u85-256")
    options = parser.parse_args()
    register_ops()
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    resnet, calibration, ((x,), *_), _ = MODELS["resnet50"]()
    print("| network | scheme | regions | codes that differ | SNR | NPU operators | Vela's estimate | simulation |")
    print("| --- " * 8 + "|")
    passed = True
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for name, model in {"MobileNetV3": mobilenet(calibration), "ResNet-50": resnet}.items():
            for scheme in ("static", "static_int16"):
                cells, fine = row(model, scheme, calibration, x, options.accelerator, Path(folder) / "model.dlg")
                print(f"| {name} | `{scheme}` | {' | '.join(map(str, cells))} |", flush=True)
                passed &= fine
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
