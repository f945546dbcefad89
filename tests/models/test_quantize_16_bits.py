"""delegate_sdk.quantize on float16 and bfloat16 models."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, module, reload
from support.model_cases import all_ops
from torch import nn, randn
from torch.export import export

import delegate_sdk

SCHEMES = ["static", "static_uint8", "dynamic", "8da4w", "weight_int8", "weight_int4", "text_int8", "text_int4"]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantized(net, scheme, *args, **options):
    return delegate_sdk.quantize(export(net, args), scheme, [args], **options)


@every_scheme
@both_dtypes
def test_layers_compute_in_float32_and_the_program_keeps_its_dtypes(scheme, dtype):
    def forward(m, x):
        return torch.addmm(m.b, m.fc(x), m.w)

    net, x = module(forward, fc=nn.Linear(64, 32), w=randn(32, 8), b=randn(8)).to(dtype), randn(16, 64).to(dtype)
    want = quantized(copy.deepcopy(net).float(), scheme, x.float()).module()(x.float()).to(dtype)
    program, stream = quantized(net, scheme, x), io.BytesIO()
    torch.export.save(program, stream)
    for form in (program, torch.export.load(io.BytesIO(stream.getvalue()))):
        torch.testing.assert_close(form.module()(x), want, rtol=0, atol=0)
    # A tie may go the other way, in 8 bits and then in 16.
    assert_close(
        reload(delegate_sdk.lower(program)).run(x), want, torch.finfo(dtype).eps, want.abs().max().item() / 127
    )


@every_scheme
@pytest.mark.parametrize("functional", [False, True])
def test_weights_that_are_read_through_a_cast(scheme, functional):
    def forward(m, ids):
        x = F.embedding(ids, m.table.float())
        return F.linear(x @ m.w.float().to(x.dtype) + F.linear(x, m.w.t().float(), m.b.float()), m.table.float())

    net, ids = module(forward, table=randn(48, 32), w=randn(32, 32), b=randn(32)).bfloat16(), torch.arange(9)
    exported = export(net, (ids,)).run_decompositions({}) if functional else export(net, (ids,))
    program = delegate_sdk.quantize(exported, scheme, [ids])
    assert torch.equal(program.module()(ids), quantized(copy.deepcopy(net).float(), scheme, ids).module()(ids))
    matrices = [t.dtype for name, t in program.state_dict.items() if t.ndim == 2 and not name.startswith("scales")]
    table = [] if scheme.startswith(("weight", "text")) else [torch.bfloat16]
    assert matrices == [*table, torch.int8, torch.int8]


def test_a_weight_that_the_model_narrows_is_left():
    net = module(lambda m, x: F.linear(x, m.w.bfloat16()), w=randn(4, 32))
    with pytest.raises(delegate_sdk.UnsupportedError, match="nothing to quantize"):
        quantized(net, "dynamic", randn(2, 32).bfloat16())


def test_a_table_that_is_widened_after_the_lookup_is_not_rounded_to_16_bits():
    net, ids = module(lambda m, ids: m.table(ids).float(), table=nn.Embedding(9, 32)).bfloat16(), torch.arange(9)
    assert all_ops(delegate_sdk.lower(quantized(net, "weight_int8", ids))) == ["take"]


@both_dtypes
def test_a_residual_network_is_all_integer(dtype):
    def forward(m, x):
        y = m.stem(x)
        return m.head((m.body(y) + y).relu())

    net = module(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        body=nn.Conv2d(8, 8, 3, padding=1),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)),
    )
    net.stem[1].running_var.uniform_(0.3, 3)
    net, x = net.to(dtype), randn(4, 3, 12, 12).to(dtype)
    program = quantized(net, "static", x)
    ops = " ".join(all_ops(delegate_sdk.lower(program)))
    assert ops == "quantize conv relu max_pool conv add relu mean reshape linear dequantize"
    want = net.float()(x.float())
    assert (program.module()(x) - want).norm() < 0.03 * want.norm()  # as for a float32 model


@both_dtypes
def test_skipped_layers_and_state_keep_16_bits(dtype):
    def forward(m, x):
        m.last.copy_(m.a(x + m.last))
        return m.b(m.last)

    net = module(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 4), last=torch.zeros(2, 32)).to(dtype)
    x = randn(2, 32).to(dtype)
    program = quantized(copy.deepcopy(net), "text_int8", x, skip=["b"])
    assert program.state_dict["b.weight"].dtype == program.state_dict["last"].dtype == dtype
    session = reload(delegate_sdk.lower(program))
    for _ in range(2):
        assert_close(session.run(x), net(x), 0, 0.02)  # results near 1, in 8 bits
