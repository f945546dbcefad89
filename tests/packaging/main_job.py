"""What users install the SDK for. `installs.py` runs it in an empty folder, and reuses the files that it leaves."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import delegate_sdk

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(392, 10)).eval()
image = torch.randn(4, 3, 16, 16)
exported = torch.export.export(model, (image,))
quantized = delegate_sdk.quantize(exported, calibration=[(image,)], backend="xnnpack_like")
delegate_sdk.lower(quantized, ["xnnpack_like"], strict=True).save("model.dlg")
with delegate_sdk.load("model.dlg") as session:
    result = session.run(image.numpy())

# A sum that lands on a tie may round to the next of the result's 256 codes.
expected = quantized.module()(image).detach().numpy()
np.testing.assert_allclose(result, expected, rtol=0, atol=1.01 * np.ptp(expected) / 255)

ours = [Path(module.__file__) for name, module in sys.modules.items() if name.startswith("delegate_")]
assert [path for path in ours if not path.resolve().is_relative_to(Path(sys.prefix).resolve())] == []

torch.export.save(exported, "model.pt2")
np.save("image.npy", image.numpy())
np.save("result.npy", result)
