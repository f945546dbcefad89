"""From torch.export to the chip's results."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

import delegate_sdk

from .samples import on_chip, opened

QD = torch.ops.quantized_decomposed


def module(forward, **parts):
    """A module in eval mode with this forward(self, ...), these submodules, and these tensors as buffers."""
    built = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        (built.register_buffer if isinstance(part, torch.Tensor) else built.add_module)(name, part)
    return built.eval()


def rounded(x, scale, zero_point=0):
    codes = QD.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)
    return QD.dequantize_per_tensor(codes, scale, zero_point, -128, 127, torch.int8)


def backends(program):
    return [step["backend"] for step in program.describe()["steps"]]


def assert_matches(session, net, x):
    np.testing.assert_allclose(session.run(x), net(x).detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_the_exported_six_ops_are_chunked_and_keep_their_bits():
    def forward(self, x):
        weight = QD.dequantize_per_channel(self.weight, self.scales, None, 0, -128, 127, torch.int8)
        y = rounded(nn.functional.linear(rounded(x, 0.2), weight, self.bias).relu(), 0.2)
        return rounded(rounded(y, 0.15, -1).sigmoid(), 1 / 256, -128).half()

    codes = torch.randint(-128, 128, (1024, 1024), dtype=torch.int8)
    net = module(forward, weight=codes, scales=torch.rand(1024) / 2000 + 1e-4, bias=torch.randn(1024))
    x = (torch.randn(32, 1024) * 4).half()
    exported, results = torch.export.export(net, (x,)), []
    for chunks in (1, 2, 3, 5, 12):
        program = on_chip(exported, chunks=chunks)
        (step,) = program.describe()["steps"]
        work = [name for name in step["ops"] if name not in ("slice", "concat")]
        assert sorted(work) == sorted(["quantize", "linear", "relu", "rescale", "sigmoid", "dequantize"] * chunks)
        results.append(opened(program, threads=2).run(x))
        assert results[-1].tobytes() == results[0].tobytes()
    # PyTorch sums in float32, so a few sums round to the next code.
    assert np.mean(results[0] != net(x).numpy()) < 1e-3


def test_buckets_by_dim_name():
    net, x = nn.Sequential(nn.Linear(16, 8), nn.ReLU()).eval(), torch.randn(4, 16)
    exported = torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
    program = delegate_sdk.lower(exported, ["nnpi_like"], buckets={"batch": [1, 4]})
    assert backends(program) == ["nnpi_like", "nnpi_like", None]
    session = opened(program)
    assert_matches(session, net, x[:1])
    with pytest.warns(RuntimeWarning, match="the host"):
        assert_matches(session, net, x[:3])


def test_it_shares_a_model_with_xnnpack_like():
    pytest.importorskip("delegate_xnnpack_like", reason="needs xnnpack_like: pip install ./plugins/xnnpack_like")
    net = module(lambda m, x: m.up(m.conv(x).relu()), conv=nn.Conv2d(3, 8, 3), up=nn.ConvTranspose2d(8, 4, 2, 2))
    x = torch.randn(2, 3, 8, 8)
    program = delegate_sdk.lower(torch.export.export(net, (x,)), ["nnpi_like", "xnnpack_like"], strict=True)
    assert_matches(opened(program), net, x)
    assert backends(program) == ["nnpi_like", "xnnpack_like"]


def test_attention_runs_on_the_chip_alone():
    net = module(
        lambda m, x: nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=m.mask), mask=torch.rand(6, 6) > 0.3
    )
    x = torch.randn(1, 4, 6, 8)
    assert_matches(opened(on_chip(torch.export.export(net, (x,)), chunks=2)), net, x)
