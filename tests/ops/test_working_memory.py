"""On the host, a lookup's memory follows the rows that it reads, and attention and convolutions work in blocks."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from delegate_sdk import load, ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.op import to_real
from delegate_sdk.lowering.pipeline import lower_graphs, positional_signature
from delegate_sdk.ops import attention, bags, conv

MIB = 1 << 20


def measured(op, table, *operands, quant=None):
    """The op's result with `table` as a constant, and the most bytes held while it is planned and run."""
    graph = Graph()
    inputs = [graph.input(f"x{i}", TensorType(x.dtype, x.shape)) for i, x in enumerate(operands)]
    constant = graph.constant(table, table.dtype, quant)
    like = TensorType(np.dtype("float32"), op.infer(constant.type.real, *(x.type for x in inputs)).shape)
    graph.outputs = [graph.add(op, constant, *inputs, like=like if quant else None)]
    tracemalloc.start()
    try:
        return ops.interpreter(graph)(*operands)[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def table_of(kind, rng, rows=40_000):
    codes = rng.integers(-8, 8, (rows, 64), np.int8)
    if kind in ("float16", "bfloat16"):
        return codes.astype(BFLOAT16 if kind == "bfloat16" else kind), None
    return codes, Quantization(rng.uniform(0.1, 1, kind), rng.integers(-2, 3, kind), -8, 7)


KINDS = ["float16", "bfloat16", (), (40_000, 1), (40_000, 4), (1, 64), (10_000, 2)]  # a dtype, or the scales' shape


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_lookup_widens_only_the_rows_that_it_reads(kind):
    table, quant = table_of(kind, rng := np.random.default_rng(0))
    real, ids = to_real(table, TensorType(table.dtype, table.shape, quant)), rng.integers(0, len(table), 16)
    rows, peak = measured(ops.Take(wrap=True), table, (ids - 20_000).reshape(2, 8), quant=quant)
    assert np.array_equal(rows, real[ids - 20_000].reshape(2, 8, 64)) and peak < MIB / 4
    sums, peak = measured(ops.EmbeddingBag(), table, ids, np.array([0, 8]), quant=quant)
    assert np.array_equal(sums, real[ids].reshape(2, 8, 64).sum(1, np.float64).astype(sums.dtype)) and peak < MIB / 4


@pytest.mark.parametrize("kind", KINDS[2:], ids=str)
def test_columns_are_looked_up_with_their_own_scales(kind):
    (table, quant), ids = table_of(kind, np.random.default_rng(0)), np.array([63, -1, 0, 17, -48])
    assert np.array_equal(measured(ops.Take(1, True), table, ids, quant=quant)[0], quant.dequantize(table)[:, ids])


@pytest.mark.parametrize("width", [64, 33])
def test_a_file_s_4_bit_table_is_unpacked_by_the_row(width, tmp_path):
    graph, rng, ids = Graph(), np.random.default_rng(0), np.array([0, 1, 2, -1, -2, 777])
    codes = rng.integers(-8, 8, (40_001, width), np.int8)
    table = graph.constant(codes, codes.dtype, quant := Quantization(rng.uniform(0.1, 1, (40_001, 1)), 0, -8, 7))
    like = TensorType(np.dtype("float32"), (6, width))
    graph.outputs = [graph.add(ops.Take(wrap=True), table, graph.input("ids", TensorType(ids.dtype, (6,))), like=like)]
    lower_graphs({"forward": (graph, positional_signature(graph))}, {}, [], False).save(tmp_path / "m.dlg")
    session = load(tmp_path / "m.dlg")
    tracemalloc.start()
    (rows,), peak = session.run(ids), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(rows, quant.dequantize(codes)[ids]) and peak < MIB / 4


def test_long_bags_are_never_held_whole():
    ids = np.arange(200_000) % 10
    sums, peak = measured(ops.EmbeddingBag(), np.ones((10, 256), np.float32), ids, np.array([0, 50_000]))
    assert (sums == [[50_000], [150_000]]).all() and peak < 12 * MIB  # the rows would be 200 MB


@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False), ("max", False)])
@pytest.mark.parametrize("block_rows", [1, 3, 7])
def test_bags_that_span_blocks_match_pytorch(mode, weighted, block_rows, monkeypatch):
    monkeypatch.setattr(bags, "BLOCK_ELEMENTS", 3 * block_rows)
    torch.manual_seed(0)
    table, ids, offsets = torch.randn(6, 3) - 2, torch.randint(6, (30,)), torch.tensor([0, 0, 3, 3, 4, 21, 30, 30])
    weights = [torch.randn(30)] if weighted else []
    want = F.embedding_bag(ids, table, offsets, mode=mode, padding_idx=2, per_sample_weights=(*weights, None)[0])
    got = ops.EmbeddingBag(mode, False, 2).evaluate(*(x.numpy() for x in (table, ids, offsets, *weights)))
    np.testing.assert_allclose(got, want, 1e-5, 1e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_many_tokens_holds_a_block_of_scores(causal):
    x = np.random.default_rng(0).standard_normal((2, 2048, 8), np.float32)
    got, peak = measured(ops.Attention(8**-0.5, causal), x, x, x)
    np.testing.assert_allclose(got, F.scaled_dot_product_attention(*[torch.tensor(x)] * 3, is_causal=causal), 0, 1e-5)
    assert peak < 4 * MIB  # the scores would be 32 MiB


@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
@pytest.mark.parametrize("block_rows", [1, 2, 5, 11, 16])
def test_attention_in_blocks_matches_pytorch(masking, block_rows, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 7 * block_rows)
    torch.manual_seed(0)
    operands = [torch.randn(2, 3, 5, 4), torch.randn(2, 1, 7, 4), torch.randn(1, 3, 7, 6)]
    sees = (torch.rand(3, 5, 7) < 0.5) & (torch.arange(5) != 3)[:, None]
    operands += {"bool": [sees], "float": [torch.randn(2, 1, 1, 7)]}.get(masking, [])
    want = F.scaled_dot_product_attention(*operands, is_causal=masking == "causal")
    got = ops.Attention(0.5, masking == "causal").evaluate(*(x.numpy() for x in operands))
    np.testing.assert_allclose(got, want, 0, 1e-6)


@pytest.mark.parametrize("op, function", [(ops.Conv, F.conv2d), (ops.ConvTranspose, F.conv_transpose2d)])
def test_a_wide_convolution_holds_a_block_of_its_windows(op, function):
    rng = np.random.default_rng(0)
    operands = [rng.integers(-3, 4, shape).astype(np.float32) for shape in ((1, 8, 128, 128), (8, 8, 15, 15), (8,))]
    got, peak = measured(op((1, 1), (7, 7), (7, 7), (1, 1)), *operands)
    assert np.array_equal(got, function(*map(torch.tensor, operands), padding=7))
    assert peak < 8 * MIB  # the windows would be 112 MiB


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("block", [1, 150, 700, 5000])
def test_convolutions_in_blocks_match_pytorch(transposed, axes, block, monkeypatch):
    monkeypatch.setattr(conv, "BLOCK_ELEMENTS", block)
    torch.manual_seed(0)
    stride, padding, dilation = (2, 1, 3)[:axes], (1, 2, 0)[:axes], (1, 2, 1)[:axes]
    x, weight = torch.randn(3, 4, *(9, 7, 8)[:axes]), torch.randn(4, 2, *(3, 2, 2)[:axes])
    want = torch.convolution(x, weight, bias := torch.randn(4), stride, padding, dilation, transposed, [0] * axes, 2)
    op = (ops.ConvTranspose if transposed else ops.Conv)(stride, padding, padding, dilation, 2)
    np.testing.assert_allclose(op.evaluate(x.numpy(), weight.numpy(), bias.numpy()), want, 1e-5, 1e-5)
