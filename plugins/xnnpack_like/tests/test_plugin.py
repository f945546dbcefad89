"""xnnpack_like on models from PyTorch: what it fuses, what a call costs, and how it fails."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from delegate_xnnpack_like import builder, delegate_upgrade, format1
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import delegate_sdk
from delegate_sdk.hooks import Payload

from .models import assert_close, check, module
from .running import opened, stand_in, trace

BACKENDS, QD = ["xnnpack_like"], torch.ops.quantized_decomposed


def quantize(x, scale, zero_point=0):
    return QD.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def dequantize(x, scale, zero_point=0):
    return QD.dequantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def lowered(net, *args, scheme=None):
    exported = torch.export.export(net.eval(), args)
    if scheme:
        exported = delegate_sdk.quantize(exported, scheme, [args] if scheme == "static" else None)
    return delegate_sdk.lower(exported, BACKENDS, strict=True)


def steps(program):
    return [(step["backend"], step["ops"]) for step in program.describe()["steps"]]


def compiled(program):
    ((graph, payload),) = program.payloads("xnnpack_like")
    return graph, payload


def trace_on_zeros(program):
    inputs = program.describe()["methods"]["forward"]["inputs"]
    return trace(program, [np.zeros(x["shape"], x["dtype"]) for x in inputs])


def kernels(program):
    return trace_on_zeros(program).kernels


def residual_net():
    def forward(m, x):
        y = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        y = (m.norm(m.wide(y)) + y).relu()
        return m.head(F.adaptive_avg_pool2d(F.relu6(m.depthwise(y)), 1).flatten(1))

    return module(
        forward,
        stem=nn.Conv2d(3, 32, 5, 2, 2),
        wide=nn.Conv2d(32, 32, 3, padding=1),
        norm=nn.BatchNorm2d(32),
        depthwise=nn.Conv2d(32, 32, 3, groups=32),
        head=nn.Linear(32, 10),
    )


def test_a_float_network_is_one_step_with_one_layout_change():
    program = check(residual_net(), torch.randn(2, 3, 45, 38))
    assert len(steps(program)) == 1
    assert [name.rpartition("_")[2] for name in kernels(program)].count("copy") == 1
    assert len(kernels(program)) == 7  # the copy, four layers and two pools: adds and activations are fused


def test_an_int8_network_gives_the_reference_runtime_s_answer():
    x = torch.randn(2, 3, 45, 38)
    program = lowered(residual_net(), x, scheme="static")
    ((_, names),) = steps(program)
    assert (names.count("quantize"), names.count("dequantize")) == (1, 1)
    got, want = opened(program).run(x), opened(program, reference=True).run(x)
    np.testing.assert_allclose(got, want, atol=np.ptp(want) / 255 * 1.01)  # the mean may round the other way


def test_a_transformer_block_is_one_step_at_every_size():
    def forward(m, ids, mask):
        x = m.norm(m.embedding(ids))
        q, k, v = (t.unflatten(-1, (2, 8)).transpose(1, 2) for t in m.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, (mask > 0)[:, None, None]).transpose(1, 2).flatten(2)
        return F.gelu(m.out(y) + x)[:, 0]

    net = module(
        forward, embedding=nn.Embedding(50, 16), norm=nn.LayerNorm(16), qkv=nn.Linear(16, 48), out=nn.Linear(16, 16)
    )
    calls = [(torch.randint(50, shape), torch.randint(2, shape)) for shape in ((2, 9), (1, 2), (3, 40))]
    axes = {0: Dim("batch", min=1, max=4), 1: Dim("length", min=2, max=64)}
    program = check(net, *calls[0], more=calls[1:], dynamic_shapes=(axes, axes))
    assert len(steps(program)) == 1


def test_adaptive_max_pools_and_softplus_are_taken():
    def forward(m, x):
        return F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (2, 3)), F.softplus(x), F.mish(x), F.selu(x)

    assert len(steps(check(module(forward), 9 * torch.randn(2, 5, 8, 6)))) == 1


def test_codes_cross_the_edges_with_no_kernel_but_the_layer_s():
    def forward(m, x):
        return quantize(F.linear(dequantize(x, 0.02, 3), dequantize(m.weight, 0.003)).relu(), 0.05, -7)

    program = check(module(forward, weight=codes(20, 12)), codes(5, 12), rtol=0, atol=1)
    assert steps(program) == [("xnnpack_like", ["linear", "relu"])]
    assert kernels(program) == ["qs8_gemm"]


@pytest.mark.parametrize(("scheme", "kernel"), [("dynamic", "qs8_gemm"), ("8da4w", "qs4_gemm")])
def test_a_quantized_linear_call_is_two_kernels(scheme, kernel):
    program = lowered(nn.Sequential(nn.Linear(256, 128)), torch.randn(64, 256), scheme=scheme)
    assert kernels(program) == ["quantize_rows", kernel]


ACTIVATIONS = [F.relu, F.hardtanh, F.sigmoid, F.tanh, F.hardswish, F.hardsigmoid, F.elu, F.leaky_relu, F.gelu, F.silu]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: f.__name__)
def test_a_quantized_layer_s_activation_is_a_table_or_nothing(activation):
    net = module(lambda m, x: m.b(activation(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    inner = kernels(lowered(net, torch.randn(4, 8), scheme="static"))[1:-1]  # less the edges' conversions
    assert inner in (["qs8_gemm"] * 2, ["qs8_gemm", "lookup", "qs8_gemm"])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda f: f.__name__)
def test_a_quantized_activation_is_one_table_lookup(activation):
    net = module(lambda m, x: quantize(activation(dequantize(x, 0.04, 5)), 0.02, -90))
    program = check(net, torch.arange(-128, 128, dtype=torch.int8), rtol=0, atol=1)
    assert kernels(program) == ["lookup"]
    assert trace_on_zeros(program).workspace_bytes == 0


def test_quantized_activations_in_a_row_share_a_table():
    def forward(m, x):
        middle = quantize(dequantize(x, 0.04).tanh(), 0.01)
        return quantize(dequantize(middle, 0.01).sigmoid(), 0.004, -128)

    net = module(forward)
    assert kernels(check(net, codes(3, 70), rtol=0, atol=1)) == ["lookup"]


def test_the_direct_entry_point_still_checks_and_converts_inputs():
    net, x = nn.Sequential(nn.Linear(6, 3)), torch.randn(4, 6)
    session = opened(lowered(net, x))
    for same in (x, np.asfortranarray(x.numpy()), x.numpy().astype(">f4")):
        assert_close(session.run(same), net(x))
    for wrong, message in ((x.numpy()[:3], "shape"), (x.numpy().astype("int32"), "float32"), (x.numpy()[0], "rank")):
        with pytest.raises(delegate_sdk.InputError, match=message):
            session.run(wrong)
    run = session.run
    session.close()
    with pytest.raises(delegate_sdk.DelegateError, match="closed"):
        run(x.numpy())


def test_what_it_lacks_is_declined_with_a_reason():
    net = module(lambda m, x: (torch.linalg.det(x), x.reshape(3, *[1] * 7, 3).tanh()))
    program = check(net, torch.randn(3, 3), strict=False)
    reasons = {entry["op"]: entry["reason"] for entry in program.describe()["declined"]}
    assert "no kernel for det" in reasons["det"]
    assert "rank 9" in reasons["tanh"]


def test_a_named_isa_is_a_cap_on_any_cpu(monkeypatch):
    program, allowed = lowered(nn.Tanh(), torch.randn(2)), []
    for level in (["portable"], ["avx2", "neon"], ["avxvnni", "i8mm"], ["avx512bw"], ["avx512"], ["zen"]):
        allowed += level
        for cap in level:
            monkeypatch.setenv("DELEGATE_XNNPACK_ISA", cap)
            assert trace(program, [np.zeros(2, np.float32)]).isa in allowed


def test_an_unknown_isa_in_the_environment_is_refused(monkeypatch):
    program = lowered(nn.Tanh(), torch.randn(2))
    monkeypatch.setenv("DELEGATE_XNNPACK_ISA", " Portable ")
    assert opened(program).run(np.zeros(2, np.float32)).tolist() == [0, 0]
    monkeypatch.setenv("DELEGATE_XNNPACK_ISA", "sse9")
    with pytest.raises(delegate_sdk.DelegateError, match=r"DELEGATE_XNNPACK_ISA.*avx2"):
        opened(program)


def test_a_payload_that_is_cut_off_is_too_new_or_is_another_step_s_is_refused(monkeypatch, tmp_path):
    program, other = (lowered(net, torch.randn(2, 4)) for net in (nn.Linear(4, 4), nn.Linear(4, 3)))
    program.save(tmp_path / "model.dlg")
    _, whole = compiled(program)

    def load(given):
        """The core lets a plugin of another version replace the payload."""
        plugin = stand_in(version="another")
        plugin.delegate_upgrade = delegate_sdk.hookimpl(lambda: given)
        delegate_sdk.load(tmp_path / "model.dlg", 1, backends=[plugin]).close()

    load(whole)
    for size in range(len(whole.data.rstrip(b"\0"))):
        with pytest.raises(delegate_sdk.FormatError, match="payload is malformed"):
            load(dataclasses.replace(whole, data=whole.data[:size]))
    with pytest.raises(delegate_sdk.FormatError, match="sizes do not fit its payload"):
        load(compiled(other)[1])
    monkeypatch.setattr(builder, "VERSION", 2)
    with pytest.raises(delegate_sdk.FormatError, match="version 2; upgrade"):
        load(compiled(lowered(nn.Linear(4, 4), torch.randn(2, 4)))[1])


@pytest.mark.parametrize("winograd", [False, True])
def test_a_schedule_of_format_1_compiles_to_today_s_payload(winograd):
    exported = torch.export.export(nn.Conv2d(16, 16, 3), (torch.randn(1, 16, 9, 9),))
    graph, payload = compiled(delegate_sdk.lower(exported, BACKENDS, {"xnnpack_like": {"winograd": winograd}}))
    old = {"version": 1, "winograd": winograd, "rules": ["conv"]}
    assert delegate_upgrade(graph, Payload(format1.SCHEDULE.write(old))).data == payload.data
    assert delegate_upgrade(graph, payload) is None
    for rules in ([], ["tanh"], ["conv", "conv"]):
        with pytest.raises(delegate_sdk.FormatError, match="schedule does not match"):
            delegate_upgrade(graph, Payload(format1.SCHEDULE.write(old | {"rules": rules})))


def test_large_layers_on_16_bit_codes_are_said_to_be_slow():
    x = torch.randn(2, 512)
    quantized = delegate_sdk.quantize(torch.export.export(nn.Linear(512, 512), (x,)), "static_int16", [(x,)])
    with pytest.warns(UserWarning, match="no tuned kernels for 16-bit activations, so linear"):
        delegate_sdk.lower(quantized, BACKENDS, strict=True)
