"""What the core allocates for a call to a backend's library."""

import tracemalloc

import pytest
import torch
from support.helpers import reload
from torch import nn

import delegate_sdk
from delegate_sdk import _native


@pytest.mark.parametrize("scheme", ["dynamic", "8da4w"])
def test_a_quantized_linear_call_allocates_only_its_result(scheme):
    x = torch.randn(64, 256)
    exported = delegate_sdk.quantize(torch.export.export(nn.Sequential(nn.Linear(256, 128)).eval(), (x,)), scheme)
    run, x = reload(delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)).run, x.numpy()
    run(x)
    workspaces = _native.allocations()
    tracemalloc.start()
    result = run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert _native.allocations() == workspaces
    assert result.nbytes <= peak < result.nbytes + 512  # the array's header
