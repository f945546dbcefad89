"""Graphs that other quantizers made."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import QD, assert_close, check, codes, module, reload
from support.model_cases import Case, all_ops, assert_within_steps, file_size, run_case
from torch import nn, randn

import delegate_sdk
from delegate_sdk.frontend.quantization.registration import register_ops

INT8 = (-128, 127, torch.int8)
# Halves are exact ties at a scale of 1, so an odd zero point shows whether it is added before rounding.
TIES = torch.arange(-16, 16).reshape(4, 8) / 2


def exact(forward, *args, **parts):
    return check(module(forward, **parts), *args, rtol=0, atol=0)


def test_each_quantize_op_breaks_ties_as_pytorch_does():
    def forward(m, x):
        return (
            QD.quantize_per_tensor(x, 1.0, 3, *INT8),
            QD.quantize_per_channel(x, m.s[:, 0], m.z[:, 0], 0, *INT8),
            QD.quantize_per_token(x, m.s[:, :1], m.z[:, :1], *INT8),
            QD.quantize_per_channel_group(x, m.s, m.z, -8, 7, torch.int8, 4),
        )

    exact(forward, TIES, s=torch.ones(4, 2), z=torch.arange(8).reshape(4, 2) - 3)


@pytest.mark.parametrize(
    "zero_points", [None, torch.arange(8).reshape(4, 2) - 3, torch.rand(4, 2)], ids=["none", "int", "float"]
)
def test_grouped_weights(zero_points):
    def forward(m, x):
        return F.linear(x, QD.dequantize_per_channel_group(m.w, m.s, m.z, -8, 7, torch.int8, 4, torch.float32))

    check(module(forward, w=codes(4, 8) >> 4, s=torch.rand(4, 2), z=zero_points), randn(3, 8))


@pytest.mark.parametrize("choose", ["choose_qparams_per_token", "choose_qparams_per_token_asymmetric"])
def test_per_token_activations_fold_into_the_linear(choose):
    def forward(m, x):
        s, z = getattr(QD, choose)(x, torch.int8)
        x = QD.dequantize_per_token(QD.quantize_per_token(x, s, z, *INT8), s, z, *INT8, torch.float32)
        return F.linear(x, QD.dequantize_per_channel_group(m.w, m.s, None, -8, 7, torch.int8, 4, torch.float32))

    program = check(module(forward, w=codes(4, 8) >> 4, s=torch.rand(4, 2)), randn(2, 3, 8) + 0.5)
    assert "dequantize" not in all_ops(program)


@pytest.mark.parametrize("limits", [INT8, (0, 255, torch.uint8)], ids=["int8", "uint8"])
def test_symmetric_run_time_parameters(limits):
    check(module(lambda m, x: QD.choose_qparams_symmetric.tensor(x, *limits[:2], 1e-6, limits[2])), randn(3, 5))


def test_fake_quantize_ops():
    def forward(m, x, scale):
        return (
            torch.fake_quantize_per_tensor_affine(x, 1.0, 3, 0, 15),
            torch.fake_quantize_per_tensor_affine(x, 0.037, -300, -1000, 1000),
            torch.fake_quantize_per_tensor_affine(x, scale, m.z[:1], -128, 127),
            torch.fake_quantize_per_channel_affine(x, m.s, m.z, 0, -8, 7),
        )

    exact(forward, TIES, torch.tensor([0.3]), s=torch.tensor([1, 0.3, 2, 1]), z=torch.arange(4, dtype=torch.int32))


@pytest.mark.parametrize("recipe", ["8da4w", "4-bit groups", "4-bit rows", "asymmetric", "8-bit"])
def test_torchao_recipes_keep_their_weights_small(recipe, tmp_path):
    register_ops()
    from torchao import quantization as ao

    config, bytes_each = {
        "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(64)), 0.5),
        "4-bit groups": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64)), 0.5),
        "4-bit rows": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)), 0.5),
        "asymmetric": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0), ao.MappingType.ASYMMETRIC), 0.5),
        "8-bit": (ao.Int8WeightOnlyConfig(), 1),
    }[recipe]
    net = nn.Sequential(nn.Embedding(512, 256), nn.Linear(256, 512)).eval()
    ao.quantize_(net, config)
    table_bytes = 4
    if isinstance(config, ao.IntxWeightOnlyConfig):
        ao.quantize_(net, config, lambda layer, name: isinstance(layer, nn.Embedding))
        table_bytes = bytes_each
    ids = torch.randint(512, (2, 3))
    program = delegate_sdk.lower(torch.export.export(net, (ids,)))
    assert_close(reload(program).run(ids), net(ids))
    assert "linear" in all_ops(program)
    assert not {"dequantize", "convert"} & set(all_ops(program))
    assert file_size(program, tmp_path) < 512 * 256 * (bytes_each + table_bytes) + 30_000


def test_torchao_on_16_bit_activations():
    register_ops()

    def forward(m, x):
        s, z = torch.ops.torchao.choose_qparams_affine(x, "ASYMMETRIC", [1, 4], torch.int8)
        return torch.ops.torchao.quantize_affine(x, [1, 4], s, z, torch.int8)

    run_case(lambda: Case(module(forward), (randn(3, 8).bfloat16(),), steps=1), [])


HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


@HALVES
@pytest.mark.parametrize("narrow_input", [False, True], ids=["float32", "16-bit"])
@pytest.mark.parametrize("held", [True, False], ids=["constant", "run-time"])
def test_16_bit_scales_give_pytorchs_codes(half, narrow_input, held):
    register_ops()
    torch.manual_seed(0)

    def forward(m, x, s):
        s, z, affine = m.s if held else s, m.z, torch.ops.torchao.quantize_affine
        return (
            affine(x, [1, 128], s, z, torch.int8),
            affine(x, [8, 256], s[0, 0], z[0, 0], torch.int8),
            QD.quantize_per_channel(x, s[:, 0], z[:, 0], 0, *INT8),
            QD.quantize_per_channel(x, s[:, 0], z[:, 0].to(half) / 4, 0, *INT8),
            QD.quantize_per_tensor.tensor(x, s[0, 0], z[0, 0], *INT8),
            QD.quantize_per_token(x, s[:, :1], z[:, :1], *INT8),
            QD.quantize_per_channel_group(x, s, z, *INT8, 128),
        )

    x, s = randn(8, 256), (torch.rand(8, 2) / 50 + 0.01).to(half)
    exact(forward, x.to(half) if narrow_input else x, s, s=s.clone(), z=torch.randint(-9, 9, (8, 2)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("choose", ["choose_qparams_per_token", "choose_qparams_per_token_asymmetric"])
def test_per_token_parameters_and_codes_are_pytorchs(choose, dtype):
    def forward(m, x):
        s, z = getattr(QD, choose)(x, torch.int8)
        return s, z, s * 3, QD.quantize_per_token(x, s, z, *INT8)

    torch.manual_seed(0)
    x, other = (randn(rows, 256).to(dtype) for rows in (16, 1))
    check(module(forward), x, dynamic_shapes=({0: torch.export.Dim.AUTO},), more=[(other,)], rtol=0, atol=0)


@HALVES
@pytest.mark.parametrize("choose", [QD.choose_qparams.tensor, QD.choose_qparams_symmetric.tensor], ids=str)
def test_parameters_of_a_16_bit_tensor_are_pytorchs(choose, half):
    torch.manual_seed(0)
    x, *more = ((randn(64).to(half) + shift,) for shift in range(-3, 4))
    check(module(lambda m, x: choose(x, -128, 127, 1e-6, torch.int8)), *x, more=more, rtol=0, atol=0)


def test_quantization_aware_training():
    register_ops()
    from torchao.quantization.pt2e import move_exported_model_to_eval
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    net, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)), randn(2, 3, 7, 7)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    trained = prepare_qat_pt2e(torch.export.export(net, (x,)).module(), quantizer)
    trained(x)
    converted = move_exported_model_to_eval(convert_pt2e(trained))
    program = delegate_sdk.lower(torch.export.export(converted, (x,)))
    assert all_ops(program) == ["quantize", "conv", "relu", "conv"]
    assert_within_steps(reload(program).run(x), converted(x))
