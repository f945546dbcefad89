"""The graphs that the rules give, and their near misses."""

import math

import numpy as np
import pytest
from support.small_graphs import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    assert_same_bits,
    chain,
    coded,
    evaluate,
    floats,
    linear,
    names,
    samples,
    weight,
)

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, symbol
from delegate_sdk.ops import Convert, Dequantize, Permute, Quantize, Rescale, Reshape, elementwise
from delegate_sdk.passes.simplify import simplify

RELU = ops.OPS["relu"]()
COLUMNS = np.linspace(0.1, 0.2, 4, dtype=F32)
EXACT = {
    "reshape below quantize": (floats(32, 64), [Reshape((32, 64, 1)), (Quantize(), coded(0.2, 1))], "quantize reshape"),
    "reshape below convert": (floats(32, 64), [Reshape((32, 64, 1)), Convert(F16)], "convert reshape"),
    "an axis moves": (floats(6, 4), [Reshape((2, 3, 4)), (Quantize(), coded(COLUMNS[None, None]))], "quantize reshape"),
    "an axis is split": (floats(2, 12), [Reshape((6, 4)), (Quantize(), coded(COLUMNS[None]))], "reshape quantize"),
    "an equal size elsewhere": (
        floats(4, 6),
        [Reshape((6, 4)), (Quantize(), coded(COLUMNS[None]))],
        "reshape quantize",
    ),
    "straight to fp16": (coded(0.2, 1, 32, 64), [Dequantize(), Convert(F16)], "dequantize"),
    "through a reshape": (coded(0.2, 1, 6), [Dequantize(), Reshape((2, 3)), Convert(F16)], "dequantize reshape"),
    "fp16 rounding stays": (coded(0.2, 1, 64), [Dequantize(F16), Convert(F32)], "dequantize convert"),
    "straight from fp16": (floats(64, dtype=F16), [Convert(F32), (Quantize(), coded(0.2))], "quantize"),
    "narrowing stays": (floats(64), [Convert(F16), (Quantize(), coded(0.2))], "convert quantize"),
    "rescale": (coded(0.2, 1, 64), [Dequantize(), (Quantize(), coded(0.15, -1))], "rescale"),
    "nothing": (coded(0.2, 1, 64), [Dequantize(), (Quantize(), coded(0.2, 1))], ""),
    "rescales": (coded(0.25, 1, 512), [(Rescale(), coded(0.25, 1)), (Rescale(), coded(0.5))], "rescale"),
    "saturation stays": (coded(0.2, 0, 512), [(Rescale(), coded(0.01)), (Rescale(), coded(0.2))], "rescale rescale"),
    "reshapes": (floats(6), [Reshape((2, 3)), Reshape((3, 2)), Reshape((6,))], ""),
    "casts": (floats(6, dtype=F16), [Convert(F32), Reshape((2, 3)), Convert(F64), Convert(F16)], "reshape"),
    "bf16 may overflow fp16": (floats(6, dtype=BF16), [Convert(F16), Convert(F32)], "convert convert"),
    "permutes cancel": (floats(2, 3, 4), [Permute((1, 2, 0)), RELU, Convert(F16), Permute((2, 0, 1))], "relu convert"),
    "permutes merge": (floats(2, 3, 4), [Permute((1, 2, 0)), RELU, Permute((1, 2, 0))], "permute relu"),
    "a lone permute stays": (floats(2, 3), [RELU, Permute((1, 0))], "relu permute"),
    "a permute that requantizes stays": (
        coded(COLUMNS[None], 0, 4, 4),
        [(Permute((1, 0)), coded(COLUMNS[None])), (Permute((1, 0)), coded(COLUMNS[None]))],
        "permute permute",
    ),
}


def simplified(graph):
    """Simplifies it; gives the results before and after."""
    inputs = samples(graph, np.random.default_rng(0))
    before = evaluate(graph, *inputs)
    simplify(graph)
    return evaluate(graph, *inputs), before


@pytest.mark.parametrize(("type_", "steps", "expected"), EXACT.values(), ids=EXACT)
def test_a_chain_ends_as_expected_with_the_same_bits(type_, steps, expected):
    graph = chain(type_, *steps)
    assert_same_bits(*simplified(graph))
    assert names(graph) == expected.split()


def test_a_reshape_sinks_with_a_dynamic_size():
    n = symbol("n")
    graph = chain(floats(n, 4), Reshape((n, 1, 4)), (Quantize(), coded(COLUMNS[None, None])))
    simplify(graph)
    assert names(graph) == ["quantize", "reshape"] and graph.nodes[0].output.quant.axis == 1


def test_common_subexpressions_and_dead_nodes_go():
    graph = Graph()
    x = graph.input("x", floats(3))
    first, second, _ = (elementwise(graph, "mul", graph.add(RELU, x), factor) for factor in (2.0, 2.0, 3.0))
    graph.outputs = [first, second]
    assert_same_bits(*simplified(graph))
    assert names(graph) == ["relu", "mul"]


@pytest.mark.parametrize(("limit", "expected"), [(7, ["dequantize", "add"]), (127, ["add"])])
def test_a_four_bit_constant_is_not_unpacked_into_the_file(limit, expected):
    graph = Graph()
    table = graph.constant(np.arange(4096).reshape(64, 64) % 7, I8, Quantization(0.1, 0, -limit - 1, limit))
    graph.outputs = [elementwise(graph, "add", graph.input("x", floats(64, 64)), graph.add(Dequantize(), table))]
    assert_same_bits(*simplified(graph))
    assert names(graph) == expected


def test_a_folded_view_of_codes_stays_quantized():
    graph, rng = Graph(), np.random.default_rng(0)
    codes = graph.constant(rng.integers(-8, 8, (3, 8)), I8, Quantization(0.1, 0, -8, 7))
    matrix = graph.add(Permute((1, 0)), graph.add(Dequantize(), codes))
    graph.outputs = [graph.add(ops.MatMul(), graph.input("x", floats(2, 8)), matrix)]
    np.testing.assert_allclose(*simplified(graph), rtol=1e-5, atol=1e-6)
    assert names(graph) == ["linear"] and graph.nodes[0].inputs[1].quant == codes.quant


def assert_reordered(after, before):
    """The bound for rules that reorder float32 sums: 1e-5 of the largest result."""
    for new, old in zip(after, before, strict=True):
        assert np.abs(new - old).max() <= 1e-5 * np.abs(old).max()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("layer", ["linear", "conv", "conv_transpose", "multiplier", "bias"])
def test_constants_fold_into_a_layer_unless_its_result_is_shared(layer, seed):
    graph, rng, shared = Graph(), np.random.default_rng(seed), seed % 3 == 0
    first, second, bias = (graph.constant(rng.standard_normal(6), F32) for _ in range(3))
    if layer.startswith("conv"):
        groups = 1 + seed % 2
        shape = (6, 4 // groups, 3) if layer == "conv" else (4, 6 // groups, 3)
        op = ops.OPS[layer]((1,), (1,), (0,), (1,), groups)
        y = graph.add(op, graph.input("x", floats(2, 4, 7)), weight(graph, rng, *shape), bias)
    elif layer == "bias":
        y = graph.add(ops.MatMul(), graph.input("x", floats(5, 9)), weight(graph, rng, 9, 6))
    else:
        y = linear(graph, rng, graph.input("x", floats(5, 9)), 6)
    name = {"multiplier": "mul", "bias": "add"}.get(layer)
    result = elementwise(graph, name, first, y) if name else graph.add(ops.BatchNorm(), y, first, second)
    graph.outputs = [result, y][: 1 + shared]
    assert_reordered(*simplified(graph))
    assert len(graph.nodes) == 1 + shared


@pytest.mark.parametrize("factor", [np.ones((4, 1)) * 2, np.ones((1, 1, 4)) * 2, [1, 2, 3, np.inf]], ids=str)
def test_a_multiplier_that_is_not_a_finite_number_for_each_feature_stays(factor):
    graph = Graph()
    y = linear(graph, np.random.default_rng(0), graph.input("x", floats(4, 3)), 4)
    graph.outputs = [elementwise(graph, "mul", y, graph.constant(factor, F32))]
    assert_same_bits(*simplified(graph))
    assert names(graph) == ["linear", "mul"]


@pytest.mark.parametrize("form", ["cubed", "factored"])
@pytest.mark.parametrize(("cubic", "found"), [(0.044715, True), (0.0447, False)])
def test_gelu_written_out_is_recognized(form, cubic, found):
    graph, root = Graph(), math.sqrt(2 / math.pi)

    def mul(a, b):
        return elementwise(graph, "mul", a, b)

    x = mul(graph.input("x", floats(512)), 0.7)
    if form == "cubed":
        inner = mul(elementwise(graph, "add", x, mul(mul(mul(x, x), x), cubic)), root)
    else:
        inner = mul(mul(x, root), elementwise(graph, "add", 1.0, mul(mul(cubic, x), x)))
    graph.outputs = [mul(mul(x, 0.5), elementwise(graph, "add", elementwise(graph, "tanh", inner), 1.0))]
    assert_reordered(*simplified(graph))
    assert (names(graph) == ["mul", "gelu_tanh"]) == found
