"""`quantize(include=...)`: recurrent layers, embeddings, bags and experts."""

import io

import pytest
import torch
import torch.nn.functional as F
from support.any_length import any_length
from support.helpers import assert_close, module, reload
from torch import nn, randn
from torch.export import Dim

import delegate_sdk
from delegate_sdk.cli import main
from delegate_sdk.cli.quantizing import _KINDS
from delegate_sdk.frontend.quantization.included import KINDS
from delegate_sdk.frontend.quantization.schemes import SCHEMES

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def everything():
    import transformers.integrations.moe  # noqa: F401  (it defines the grouped product)

    def forward(m, ids, factors, ends):
        y, (h, c) = m.lstm(m.table(ids))
        bags = m.bags(ids, per_sample_weights=factors)
        mixed = torch.ops.transformers.grouped_mm_fallback(bags, m.experts.transpose(1, 2), ends)
        return y, h, c, m.cell(bags), mixed, m.head(bags)

    parts = {"table": nn.Embedding(20, 32), "bags": nn.EmbeddingBag(20, 32, mode="sum"), "cell": nn.GRUCell(32, 8)}
    lstm = nn.LSTM(32, 32, 2, batch_first=True, bidirectional=True, proj_size=16)
    net = module(forward, lstm=lstm, experts=randn(2, 8, 32) / 6, head=nn.Linear(32, 4), **parts)
    return net, (torch.randint(20, (3, 4)), torch.rand(3, 4), torch.tensor([1, 3], dtype=torch.int32))


def matrices(program):
    """For each op, the dtypes of its constant weights."""
    found = {}
    for step in program.methods["forward"].variants[0].steps:
        for node in step.graph.nodes:
            for value in node.inputs:
                if value.is_constant and value.type.rank >= 2 and value.data.any():
                    found.setdefault(node.op.labels[0], set()).add(value.dtype.name)
    return found


def assert_lowers(quantized, inputs, tolerance):
    for backends in ([], ["xnnpack_like"]):
        program = delegate_sdk.lower(quantized, backends, strict=bool(backends))
        assert_close(reload(program).run(*inputs), quantized.module()(*inputs), 0, tolerance)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "static_uint8"])
def test_every_scheme_takes_every_kind(scheme):
    net, inputs = everything()
    calibration = [inputs] if scheme.startswith("static") else None
    quantized = delegate_sdk.quantize(torch.export.export(net, inputs), scheme, calibration, include=KINDS)
    layers = ("take", "embedding_bag", "linear", "lstm", "gru", "expert_linear")
    assert matrices(delegate_sdk.lower(quantized)) == {name: {"int8"} for name in layers}
    for got, want in zip(quantized.module()(*inputs), net(*inputs), strict=True):
        assert (got - want).norm() < (0.25 if SCHEMES[scheme].precision == "int4" else 0.03) * want.norm()
    # Where activations are rounded, one at a tie may move by a step.
    assert_lowers(quantized, inputs, 1e-4 if scheme.startswith("weight") else 2e-3)


def test_a_scheme_leaves_them_alone_unless_they_are_included_and_not_skipped():
    net, inputs = everything()
    exported = torch.export.export(net, inputs)
    plain = matrices(delegate_sdk.lower(delegate_sdk.quantize(exported, "dynamic")))
    assert {name for name, dtypes in plain.items() if "int8" in dtypes} == {"linear"}
    some = matrices(
        delegate_sdk.lower(delegate_sdk.quantize(exported, "dynamic", include=["recurrent"], skip=["cell"]))
    )
    assert {name for name, dtypes in some.items() if "int8" in dtypes} == {"linear", "lstm"}


def test_a_16_bit_model_keeps_its_dtypes():
    net, (ids, factors, ends) = everything()
    inputs = ids, factors.half(), ends
    quantized = delegate_sdk.quantize(torch.export.export(net.half(), inputs), "weight_int8", include=KINDS)
    assert {result.dtype for result in quantized.module()(*inputs)} == {torch.float16}
    assert set(map(frozenset, matrices(delegate_sdk.lower(quantized)).values())) == {frozenset(["int8"])}
    assert_lowers(quantized, inputs, 4e-3)


def test_a_dynamic_length_stays_dynamic_and_the_program_can_be_saved():
    def forward(m, x):
        with any_length("lstm"):
            return m.layer(x)

    net, shapes = module(forward, layer=nn.LSTM(8, 8, 2)), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    exported = torch.export.export(net, (randn(4, 2, 8),), dynamic_shapes=shapes)
    file = io.BytesIO()
    torch.export.save(delegate_sdk.quantize(exported, "dynamic", include=["recurrent"]), file)
    assert_lowers(torch.export.load(io.BytesIO(file.getvalue())), (randn(9, 3, 8),), 2e-3)


def test_a_table_that_torchao_quantized_is_pooled_from_its_codes():
    def forward(m, ids):
        table = torch.ops.torchao.dequantize_affine(m.codes, [1, 8], m.scales, m.zeros, torch.int8, -8, 7)
        return F.embedding_bag(ids, table, mode="max")

    delegate_sdk.quantize(torch.export.export(nn.Linear(2, 2), (randn(1, 2),)), "dynamic")  # registers torchao's ops
    codes, zeros = (torch.randint(-8, 8, (30, width), dtype=torch.int8) for width in (24, 3))
    inputs = (torch.randint(30, (4, 5)),)
    exported = torch.export.export(module(forward, codes=codes, scales=torch.rand(30, 3), zeros=zeros), inputs)
    assert matrices(delegate_sdk.lower(exported)) == {"embedding_bag": {"int8"}}
    assert_lowers(exported, inputs, 1e-5)


def test_mistakes_are_named():
    exported = torch.export.export(nn.GRU(4, 4).eval(), (randn(2, 1, 4),))
    with pytest.raises(delegate_sdk.UnsupportedError, match=r"give include=\['recurrent'\]"):
        delegate_sdk.quantize(exported, "dynamic")
    for include in ("recurrent", ["lstm"], None):
        with pytest.raises(delegate_sdk.DelegateError, match="include must be a list of some of 'embedding'"):
            delegate_sdk.quantize(exported, "dynamic", include=include)


def test_the_command_line_includes_them_too(tmp_path, capsys):
    torch.export.save(torch.export.export(nn.GRU(128, 128).eval(), (randn(2, 1, 128),)), tmp_path / "model.pt2")
    assert main(["lower", str(tmp_path / "model.pt2"), "--quantize", "dynamic", "--include", "recurrent"]) == 0
    assert (tmp_path / "model.dlg").stat().st_size < 1.5 * 2 * 3 * 128 * 128
    assert _KINDS == KINDS
