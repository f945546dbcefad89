"""NaN and infinity go through float paths as they do in PyTorch."""

import functools

import numpy as np
import pytest
import torch
from support.helpers import module, reload
from torch.nn import functional as F

import delegate_sdk

WEIGHTS = torch.Generator().manual_seed(0)
MATRIX, FILTERS, DEPTHWISE = (torch.randn(s, generator=WEIGHTS) for s in ((8, 20), (16, 16, 3, 3), (16, 1, 3, 3)))
UNARY = "relu relu6 leaky_relu elu sigmoid tanh silu hardsigmoid hardswish"
PATHS = {
    **{name: getattr(F, name) for name in UNARY.split()},
    **{
        name: getattr(torch, name)
        for name in ("exp", "log", "sqrt", "rsqrt", "reciprocal", "erf", "abs", "sin", "floor")
    },
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 1),
    "times zero": lambda x: x * 0,
    "minus itself": lambda x: x - x,
    "over itself": lambda x: x / x,
    "maximum": lambda x: torch.maximum(x, x.flip(-1)),
    "minimum": lambda x: torch.minimum(x, x.flip(-1)),
    "comparisons": lambda x: torch.stack([x == x, x != x, x <= 0, x > 0]),
    "where": lambda x: torch.where(x > 0, x, -1.0),
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-2),
    "amax": lambda x: x.amax(-1),
    "amin": lambda x: x.amin(-2),
    "argmax": lambda x: x.argmax(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, (20,)),
    "rms_norm": lambda x: F.rms_norm(x, (20,)),
    "linear and relu": lambda x: F.linear(x, MATRIX).relu(),
    "matmul": lambda x: x @ x.mT,
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(1), x.roll(8, 1)),
    "gelu": F.gelu,
    "conv and relu6": lambda x: F.relu6(F.conv2d(x, FILTERS, padding=1)),
    "depthwise": lambda x: F.conv2d(x, DEPTHWISE, padding=1, groups=16),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
}


@functools.cache
def case():
    x = torch.randn(1, 16, 20, 20, generator=torch.Generator().manual_seed(1))
    for place, value in {(0, 1, 0): "nan", (1, 5, 19): "inf", (2, 9, 7): "-inf", (3, 14, 19): "nan"}.items():
        x[0][place] = float(value)
    x[0, 4, 18, 2], x[0, 4, 18, 3], x[0, 5, 17] = float("inf"), float("-inf"), float("-inf")
    net = module(lambda self, x: {name: path(x) for name, path in PATHS.items()})
    # On AVX-512, oneDNN's gelu makes NaN of infinity, unlike PyTorch's own kernel.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        want = net(x)
    return x, torch.export.export(net, (x,)), want


@pytest.mark.parametrize("backends", [[], ["xnnpack_like"], ["nnpi_like"]], ids=str)
def test_nan_and_infinity_come_out_where_they_do_in_pytorch(backends):
    x, exported, want = case()
    got = reload(delegate_sdk.lower(exported, backends)).run(x)
    # Sums of 144 products, in another order.
    wrong = [name for name in PATHS if not np.allclose(got[name], want[name].numpy(), 1e-4, 1e-4, equal_nan=True)]
    assert wrong == []
