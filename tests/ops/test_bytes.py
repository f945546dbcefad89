"""Views as another dtype, float8, and products of integers."""

import numpy as np
import pytest
import torch
from support.helpers import check, codes, module
from support.model_cases import all_ops
from support.runners import agrees, in_both_runtimes, lowered_for, opened
from torch import nn, randn
from torch.export import Dim, export

from delegate_sdk.frontend.tensors import FLOAT8

FORMATS = sorted(FLOAT8, key=str)


def views():
    def forward(m, x, flags):
        words = x.view(torch.int32)
        same = (words & 0x7FFFFFFF).view(x.dtype), x[0, 0].view(torch.int32), flags.view(torch.int8)
        return (
            same,
            x.view(torch.uint8),
            words.view(torch.int64),
            flags.byte().view(torch.bool),
            flags.view(torch.int16),
        )

    rows = {0: Dim("rows")}
    return module(forward), [(randn(n, 4), randn(n, 4) > 0) for n in (3, 5)], (rows, rows)


def float8_cache():
    def forward(m, x, i):
        m.cache[i] = x.to(m.cache.dtype)
        both = torch.cat([m.cache, m.table.T])
        return both.float(), m.table[i].bfloat16().float(), both.view(torch.uint8), m.table.to(m.other).float()

    cache, table = torch.zeros(4, 3, dtype=torch.float8_e4m3fn), randn(3, 5).to(torch.float8_e4m3fn)
    net = module(forward, cache=cache, table=table, other=torch.float8_e5m2)
    return net, [(randn(1, 3), torch.tensor([i])) for i in (2, 0)]


def products():
    def forward(m, x, y, codes):
        scaled = torch._scaled_mm(x.to(m.w.dtype), m.w.T, y, y * 2, out_dtype=torch.float32)
        return scaled, torch._int_mm(codes, m.codes), torch._int_mm(codes, codes.T)

    net = module(forward, w=randn(16, 16).to(torch.float8_e4m3fn), codes=codes(8, 8))
    return net, [(randn(4, 16), torch.tensor(0.5), codes(3, 8))]


@in_both_runtimes
@pytest.mark.parametrize("build", [views, float8_cache, products])
def test_agrees_with_pytorch(build, runner):
    agrees(build, runner)


def test_a_view_of_a_weight_is_folded():
    program = check(
        module(lambda m, x: x * m.packed.view(torch.int8), packed=codes(1 << 18).view(torch.int32)), randn(1)
    )
    assert "bitcast" not in all_ops(program)


@in_both_runtimes
def test_float8_casts_are_pytorchs_to_the_bit(runner):
    # Every number of 16 bits holds each tie of every format; its neighbours lie just past those.
    ties = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    args = torch.cat([ties, ties + 1, ties - 1]).view(torch.float32), torch.arange(256, dtype=torch.uint8)
    net = module(lambda m, x, c: [y for f in FORMATS for y in (x.to(f).view(torch.uint8), c.view(f).float())])
    with opened(runner, lowered_for(runner, export(net, args))) as run:
        for ours, theirs in zip(run(*args), net(*args), strict=True):
            np.testing.assert_array_equal(ours, theirs.numpy())


def torchao_layer(config, width):
    import torchao.quantization as ao

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(width, width))
    ao.quantize_(net, getattr(ao, config)())
    return net


@pytest.fixture(params=["signed", "shifted to unsigned"])
def either_spelling(request, monkeypatch):
    """torchao chooses how to write an integer product by the CPU that exports it."""
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: request.param != "signed")


@pytest.mark.usefixtures("either_spelling")
@pytest.mark.parametrize("width", [32, 512])
@pytest.mark.parametrize(
    "config, left",
    [("Int8DynamicActivationInt8WeightConfig", {"mul", "add", "matmul"}), ("Int8WeightOnlyConfig", {"mul", "matmul"})],
)
def test_torchaos_int8_layers_become_quantized_linears(config, left, width, tmp_path):
    program = check(torchao_layer(config, width), randn(2, 3, width), backends=["xnnpack_like"], strict=True)
    program.save(tmp_path / "model.dlg")
    assert "linear" in all_ops(program) and left.isdisjoint(all_ops(program))
    assert (tmp_path / "model.dlg").stat().st_size < 1.1 * width**2 + 16_000


@pytest.mark.parametrize("added, taken", [(128, 128), (127, 127), (128, 127)])
def test_a_product_of_shifted_codes_keeps_its_value(added, taken):
    def forward(m, codes):
        return torch._int_mm((codes.int() + added).to(torch.uint8), m.w) - m.w.sum(0, dtype=torch.int32) * taken

    codes = torch.arange(-128, 128, dtype=torch.int8)
    check(module(forward, w=codes.view(16, 16) // 2), codes.view(16, 16))


@pytest.mark.usefixtures("either_spelling")
def test_torchaos_asymmetric_int8_layer_becomes_a_quantized_linear():
    import torchao.quantization as ao

    net = torch.nn.Sequential(torch.nn.Linear(512, 512))
    ao.quantize_(net, ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC))
    program = check(net, randn(2, 3, 512) + 1, backends=["xnnpack_like"], strict=True)
    assert "linear" in all_ops(program) and {"matmul", "sub", "mul"}.isdisjoint(all_ops(program))


@pytest.mark.parametrize("backends", [[], ["xnnpack_like"]])
def test_a_float8_weight_takes_one_byte(backends, tmp_path):
    check(torchao_layer("Float8WeightOnlyConfig", 512), randn(3, 512), backends=backends).save(tmp_path / "model.dlg")
    assert (tmp_path / "model.dlg").stat().st_size < 1.1 * 512**2
