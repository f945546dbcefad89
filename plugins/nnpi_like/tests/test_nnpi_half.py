"""With fp16, whatever PyTorch gets right in half precision is right, though the sums inside an op pass 65504."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from .samples import on_chip, opened


def hand_written_rms_norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


LAYERS = {
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda x: F.layer_norm(x, (16,)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "causal_attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "cubic_norm": lambda x: torch.linalg.vector_norm(x, 3, -1),  # its powers are on the host, and its sum is not
    "std": lambda x: x.std(-1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x + 100, -1),
    "pairwise_distance": lambda x: F.pairwise_distance(x, -x),
    "hand_written_rms_norm": hand_written_rms_norm,
}


class Sandwich(nn.Module):
    """Two exact steps on each side, so that the layer's own operand and result are float16."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return -self.layer(-x.abs() * 2).neg() * 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_inner_sums_stay_wide(name, dtype):
    torch.manual_seed(0)
    net = Sandwich(LAYERS[name]).eval()
    x = (torch.randn(2, 4, 3, 16) * 200).half().to(dtype)
    program = on_chip(torch.export.export(net, (x,)), strict=False, fp16=True)
    want = net(x.double()).numpy()
    assert np.isfinite(net(x.half()).numpy()).all() and "nnpi_like" in str(program.describe()["steps"])
    # A few roundings to float16's 11 bits.
    np.testing.assert_allclose(opened(program).run(x), want, rtol=0, atol=2e-3 * np.abs(want).max())


def test_the_layers_around_a_norm_are_still_half(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(64, 64, 3), nn.GroupNorm(4, 64), nn.Linear(126, 128), nn.ReLU()).eval()
    x, sizes = torch.randn(2, 64, 128) * 1000, []
    for fp16 in (False, True):
        program = on_chip(torch.export.export(net, (x,)), strict=False, fp16=fp16, chunks=1)
        program.save(tmp_path / "m.dlg")
        sizes.append((tmp_path / "m.dlg").stat().st_size)
    want = net.double()(x.double()).detach().numpy()
    assert 1e-5 < np.abs(opened(program).run(x) - want).max() / want.max() < 2e-3 and sizes[1] < 0.6 * sizes[0]
