"""The chip against the reference runtime, on graphs built by hand."""

import itertools

import numpy as np
import pytest

import delegate_sdk
from delegate_sdk import DelegateError, ops
from delegate_sdk.ir import Graph, Quantization, TensorType, symbol
from delegate_sdk.testing import assert_conforms

from .samples import F16, F32, I8, U8, assert_same_bits, coded, evaluate, linear, on_chip, opened, samples, weight

RELU, SIGMOID = ops.OPS["relu"](), ops.OPS["sigmoid"]()


def floats(*shape, dtype=F32):
    return TensorType(dtype, shape)


def chain(type_, *steps):
    """A graph of one input and these steps: ops, or (op, the quantized type of its result)."""
    graph = Graph()
    value = graph.input("x", type_)
    for op, like in (step if isinstance(step, tuple) else (step, None) for step in steps):
        value = graph.add(op, value, like=like)
    graph.outputs = [value]
    return graph


def run(program, *inputs, threads=3):
    with opened(program, threads=threads) as session:
        session.run(*(np.ones_like(x) for x in inputs))  # what a call leaves behind must not matter
        return session.run(*inputs)


def six_ops(rows, depth, width):
    graph = Graph()
    x = graph.add(ops.Quantize(), graph.input("x", floats(rows, depth, dtype=F16)), like=coded(0.2))
    y = graph.add(RELU, linear(graph, np.random.default_rng(0), x, width, coded(0.2)), like=coded(0.2))
    y = graph.add(SIGMOID, graph.add(ops.Rescale(), y, like=coded(0.15, -1)), like=coded(1 / 256, -128))
    graph.outputs = [graph.add(ops.Dequantize(F16), y)]
    return graph


@pytest.mark.parametrize(
    ("chunks", "sizes"), [(2, (32, 1024, 1024)), *((n, (32, 1024, 1024)) for n in (3, 5, 12)), (12, (7, 301, 101))]
)
def test_each_of_six_ops_is_chunked_and_no_bit_changes(chunks, sizes):
    graph = six_ops(*sizes)
    inputs, program = samples(graph, np.random.default_rng(1)), on_chip(graph, chunks=chunks)
    (step,) = program.describe()["steps"]
    assert [step["ops"].count(node.op.name) for node in graph.nodes] == [chunks] * 6
    assert step["ops"].count("concat") == 2  # before the linear, and at the end
    whole = run(on_chip(graph, chunks=1), *inputs)
    assert len(np.unique(whole)) > 10
    assert_same_bits(whole, evaluate(graph, *inputs))
    assert_same_bits(run(program, *inputs), whole)
    assert_same_bits(opened(program, reference=True).run(*inputs), whole)


@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 127), (I8, -128), (U8, 0), (U8, 200)])
@pytest.mark.parametrize("is_conv", [False, True])
def test_sums_far_beyond_float32_are_exact(dtype, zero_point, is_conv):
    """The halves of each sum are huge and nearly cancel, so a lost unit would show in the float result."""
    graph, rng, extra = Graph(), np.random.default_rng(0), (1,) * is_conv
    codes = rng.integers(100, 128, (5, 4001, *extra))
    codes = np.concatenate([codes, -codes], 1)
    x = graph.input("x", coded(1.0, zero_point, 3, 8002, *extra, dtype=dtype))
    op = ops.Conv((1,), (1,), (0,), (1,)) if is_conv else ops.Linear()
    graph.outputs = [graph.add(op, x, graph.constant(codes, I8, Quantization(1.0)), graph.constant(np.ones(5), F32))]
    data = (np.iinfo(dtype).min + rng.integers(0, 9, x.shape)).astype(dtype)
    data[1] = ~data[1]
    assert_same_bits(run(on_chip(graph, chunks=2), data), evaluate(graph, data))


def test_quantize_keeps_ties_saturation_and_nan():
    x = np.float32([[*np.arange(-140, 140) * 0.25 + 0.125, np.nan, np.inf, -np.inf, 1e30, -0.0]] * 2)
    for like in (coded(0.25, 3), coded(0.1, 130, dtype=U8)):
        graph = chain(floats(*x.shape), (ops.Quantize(), like))
        assert_same_bits(run(on_chip(graph, chunks=2), x), evaluate(graph, x))


def small_network(rng, quantized):
    """Convolutions, a residual, views of split values, and a value with several users that is also an output."""
    graph = Graph()
    like = coded(0.1, -5) if quantized else None
    x = graph.input("x", coded(0.05, 7, 5, 6, 9, 8) if quantized else floats(5, 6, 9, 8))

    def conv(value, groups, stride):
        op = ops.Conv((stride, 1), (2, 0), (2, 1), (2, 1), groups)
        filters = weight(graph, rng, 6, 6 // groups, 3, 2, quantized=quantized)
        return graph.add(op, value, filters, graph.constant(rng.standard_normal(6), F32), like=like)

    first = graph.add(ops.Clamp(0.0, 6.0), conv(x, 1, 1), like=like)
    total = graph.add(ops.OPS["add"](), conv(first, 6, 1), first, like=like)
    turned = graph.add(ops.Permute((0, 2, 1, 3)), conv(total, 1, 2), like=like)
    flat = graph.add(ops.Reshape((5, 240)), turned, like=like)
    heads = [linear(graph, rng, flat, width, like) for width in (13, 1)]
    graph.outputs = [graph.add(ops.Concat(1), *heads, like=like), first, heads[1], first]
    return graph


@pytest.mark.parametrize(("chunks", "threads"), list(itertools.product([None, 2, 5], [1, 2, 12])))
@pytest.mark.parametrize("quantized", [False, True])
def test_a_network_matches_the_reference(quantized, chunks, threads):
    rng = np.random.default_rng(0)
    graph = small_network(rng, quantized)
    inputs = samples(graph, rng)
    for got, want in zip(
        run(on_chip(graph, chunks=chunks), *inputs, threads=threads), evaluate(graph, *inputs), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=0, atol=0 if quantized else 1e-5)


def test_float_work_is_fp32_unless_fp16_is_asked_for(tmp_path):
    graph, rng = Graph(), np.random.default_rng(0)
    hidden = graph.add(RELU, linear(graph, rng, graph.input("x", floats(4, 256)), 256))
    graph.outputs = [ops.elementwise(graph, "mul", linear(graph, rng, hidden, 8), 1e6)]
    inputs, errors, sizes = samples(graph, rng), [], []
    (want,) = evaluate(graph, *inputs)
    for fp16 in (False, True):
        program = on_chip(graph, chunks=2, fp16=fp16)
        program.save(tmp_path / "m.dlg")
        sizes.append((tmp_path / "m.dlg").stat().st_size)
        errors.append(np.abs(run(program, *inputs)[0] - want).max() / np.abs(want).max())
    assert errors[0] < 1e-6 < 1e-5 < errors[1] < 2e-3 and sizes[1] < 0.6 * sizes[0]
    assert program.describe()["steps"][0]["ops"].count("convert") == 4  # two chunks in, two out


def test_it_opts_in_to_skipping_fp16_roundings():
    graph = chain(coded(0.2, 1, 32, 64), ops.Dequantize(F16), ops.Convert(F32))
    program, inputs = on_chip(graph), samples(graph, np.random.default_rng(0))
    assert program.describe()["steps"][0]["ops"] == ["dequantize"]
    assert 0 < np.abs(run(program, *inputs)[0] - evaluate(graph, *inputs)[0]).max() <= 0.007
    assert on_chip(chain(floats(8), ops.Convert(F16), (ops.Quantize(), coded(0.2)))).describe()["steps"][0]["ops"] == [
        "quantize"
    ]


def test_it_declines_what_the_chip_lacks_with_reasons():
    graph, rng = Graph(), np.random.default_rng(0)
    grouped = graph.constant(rng.integers(-8, 8, (4, 64)), I8, Quantization(rng.uniform(0.1, 1, (4, 2)), 0, -8, 7))
    x = graph.input("x", floats(2, 64))
    graph.outputs = [
        graph.add(ops.Linear(), x, grouped, graph.constant(np.ones(4), F32)),
        graph.add(ops.CumSum(1), x),
        graph.add(RELU, graph.input("wide", floats(3, dtype=np.dtype("float64")))),
    ]
    reasons = {entry["op"]: entry["reason"] for entry in on_chip(graph, strict=False).describe()["declined"]}
    assert "one scale for each output channel" in reasons["linear"]
    assert reasons["cumsum"] == "no kernel for cumsum" and "float64" in reasons["relu"]


def test_buckets_that_split_differently_share_one_weight(tmp_path):
    graph, rng = Graph(), np.random.default_rng(0)
    graph.outputs = [linear(graph, rng, graph.input("x", coded(0.1, 0, symbol("batch"), 1024)), 512)]
    program = delegate_sdk.lower(graph, ["nnpi_like"], buckets={"batch": [1, 8, 64]})
    assert len({step["ops"].count("linear") for step in program.describe()["steps"]}) > 2
    program.save(tmp_path / "m.dlg")
    assert (tmp_path / "m.dlg").stat().st_size < 1.15 * 1024 * 512
    session = delegate_sdk.load(tmp_path / "m.dlg")
    for rows in (1, 8, 64):
        fixed = graph.copy({"batch": rows})
        (x,) = samples(fixed, rng)
        assert_same_bits(session.run(x), evaluate(fixed, x))


@pytest.mark.parametrize(
    "bad", [{"cores": 0}, {"cores": 10**6}, {"chunks": -1}, {"alignment": 0}, {"overrides": {"relu": "data"}}], ids=str
)
def test_bad_options_are_refused(bad):
    with pytest.raises(DelegateError, match=r"nnpi_like.* must be"):
        on_chip(chain(floats(4), RELU), **bad)


def test_an_override_for_no_node_is_pointed_out():
    with pytest.warns(UserWarning, match="'relo'.*relu"):
        on_chip(chain(floats(4), RELU), overrides={"relo": 2})


def test_it_passes_the_conformance_kit():
    chosen = ["linear", "conv", "matmul", "quantize", "concat"]
    assert_conforms("nnpi_like", chosen, cases=2, options={"chunks": 2})
