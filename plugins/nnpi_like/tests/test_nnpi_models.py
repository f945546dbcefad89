"""From torch.export to the chip's results."""

import numpy as np
import pytest
import torch
from helpers import QD, assert_close, check, codes, dequantize, module, quantize, reload, rounded, steps
from torch import nn

import delegate_sdk


def test_the_exported_six_ops_are_chunked_and_keep_their_bits():
    def forward(self, x):
        weight = QD.dequantize_per_channel(self.weight, self.scales, None, 0, -128, 127, torch.int8)
        y = rounded(nn.functional.linear(rounded(x, 0.2), weight, self.bias).relu(), 0.2)
        y = quantize(rounded(y, 0.15, -1).sigmoid(), 1 / 256, -128)
        return dequantize(y, 1 / 256, -128).half()

    net = module(forward, weight=codes(1024, 1024), scales=torch.rand(1024) / 2000 + 1e-4, bias=torch.randn(1024))
    x = (torch.randn(32, 1024) * 4).half()
    exported, results = torch.export.export(net, (x,)), []
    for chunks in (1, 2, 3, 5, 12):
        program = delegate_sdk.lower(exported, ["nnpi_like"], {"nnpi_like": {"chunks": chunks}}, strict=True)
        ((_, found),) = steps(program)
        work = [name for name in found if name not in ("slice", "concat")]
        assert sorted(work) == sorted(["quantize", "linear", "relu", "rescale", "sigmoid", "dequantize"] * chunks)
        results.append(reload(program, threads=2).run(x))
        assert results[-1].tobytes() == results[0].tobytes()
    # PyTorch sums in float32, so a few sums round to the next code.
    assert np.mean(results[0] != net(x).numpy()) < 1e-3


def test_buckets_by_dim_name():
    net, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).eval(), torch.randn(4, 16)
    exported = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
    program = delegate_sdk.lower(exported, ["nnpi_like"], buckets={"batch": [1, 4]})
    assert [backend for backend, _ in steps(program)] == ["nnpi_like", "nnpi_like", None]
    session = reload(program)
    assert_close(session.run(x[:1]), net(x[:1]))
    with pytest.warns(RuntimeWarning, match="the host"):
        assert_close(session.run(x[:3]), net(x[:3]))


def test_it_shares_a_model_with_xnnpack_like():
    pytest.importorskip("delegate_xnnpack_like")
    net = module(lambda m, x: m.up(m.conv(x).relu()), conv=nn.Conv2d(3, 8, 3), up=nn.ConvTranspose2d(8, 4, 2, 2))
    program = check(net, torch.randn(2, 3, 8, 8), backends=["nnpi_like", "xnnpack_like"], strict=True)
    assert [backend for backend, _ in steps(program)] == ["nnpi_like", "xnnpack_like"]


def test_attention_runs_on_the_chip_alone():
    net = module(
        lambda m, x: nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=m.mask), mask=torch.rand(6, 6) > 0.3
    )
    check(net, torch.randn(1, 4, 6, 8), backends=["nnpi_like"], options={"nnpi_like": {"chunks": 2}}, strict=True)
