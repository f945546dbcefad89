"""The kernels of language models against the reference, on every ISA."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType

F32, I8 = np.dtype("float32"), np.dtype("int8")
HALVES = [np.dtype("float16"), np.dtype(bfloat16)]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def graph_of(op, *arrays):
    graph = Graph()
    graph.outputs = [graph.add(op, *(graph.input("x", TensorType(x.dtype, x.shape)) for x in arrays))]
    return graph


def assert_near(got, want):
    np.testing.assert_allclose(got[0], want[0], rtol=0, atol=1e-5 * np.abs(want[0]).max())


def test_rounding_to_16_bits_and_back_is_exact(isa, random):
    every = np.arange(1 << 16, dtype=np.uint16)
    for dtype in HALVES:
        with np.errstate(all="ignore"):
            exact = every.view(dtype).astype(F32)
            ties = exact[:-1] / 2 + exact[1:] / 2
            x = np.concatenate(
                [exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), F32.type([65520, 1e9])]
            )
        for source, target in ((x, dtype), (every.view(dtype), F32)):
            (got,), (want,), _ = isa.compare(graph_of(ops.Convert(target), source), source)
            np.testing.assert_array_equal(got.astype(F32), want.astype(F32))


def attention_inputs(random, stored, queries, keys, width, members):
    cache = [(random.standard_normal((1, 2, keys, width)) * (40 if stored == I8 else 1)).astype(stored) for _ in "kv"]
    end = keys - 9 - np.arange(queries)[::-1, None]
    scales = [random.uniform(0.01, 0.03, (1, 2, keys, 1)).astype(F32) for _ in range(2 * (stored == I8))]
    return [random.standard_normal((1, 2 * members, queries, width), F32), *cache, end - keys * 3 // 4, end, *scales]


@pytest.mark.parametrize(("queries", "keys", "width", "members"), [(1, 700, 64, 3), (2, 90, 21, 5), (70, 600, 20, 3)])
def test_attention_over_a_cache(isa, random, queries, keys, width, members):
    for stored in (F32, *HALVES, I8):
        inputs = attention_inputs(random, stored, queries, keys, width, members)
        for unused in inputs[5:] or inputs[1:3]:
            unused[:, :, -9:] = unused[:, :, :3] = np.nan
        graph = graph_of(ops.GroupedAttention(0.3), *inputs)
        got, want, _ = isa.compare(graph, *inputs)
        assert_near(got, want)
    np.testing.assert_array_equal(isa.compare(graph, *inputs, threads=1)[0][0], got[0])


@pytest.mark.parametrize("queries", [1, 30])
def test_blocks_that_are_wholly_masked_are_not_read(isa, random, queries):
    query, key, value = (random.standard_normal((2, rows, 16), F32) for rows in (queries, 1000, 1000))
    kept = np.broadcast_to((np.arange(1000) < 100) | (np.arange(1000) > 990), (queries, 1000)).copy()
    for mask in (kept, np.where(kept, F32.type(0), F32.type(-np.inf))):
        graph, spoilt = graph_of(ops.Attention(0.3), query, key, value, mask), value.copy()
        spoilt[:, 130:900] = np.nan
        assert_near(isa.compare(graph, query, key, spoilt, mask)[0], ops.interpreter(graph)(query, key, value, mask))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.codes
def test_a_linear_layer_on_groups(isa, random, bits):
    top = 2 ** (bits - 1)
    for rows, groups, size, columns in [(1, 18, 32, 70), (9, 3, 64, 33), (20, 1, 32, 130)]:
        x = random.standard_normal((rows, groups, size), F32) * random.uniform(0, 9, (rows, groups, 1)).astype(F32)
        weights = random.integers(-top, top, (columns, groups * size))
        x[0, 0], weights[0], weights[1] = -5, -top, top - 1  # the largest sums
        graph = Graph()
        source = graph.input("x", TensorType(F32, x.shape))
        scale, zero = graph.add_node(ops.ChooseQParams((2,), -127, 127, 1e-9, True), [source]).outputs
        codes = graph.add(ops.QuantizeDynamic(I8, -127, 127), source, scale, zero)
        scales = random.uniform(-0.02, 0.02, (columns, groups * size // 32)).astype(np.float16)
        weight = graph.constant(weights, I8, Quantization(scales, 0, -top, top - 1))
        bias = graph.constant(random.standard_normal(columns, F32))
        graph.outputs = [graph.add(ops.GroupedLinear(), codes, weight, bias, scale), codes]
        got, want, kernels = isa.compare(graph, x)
        assert kernels == ["quantize_rows", "grouped_gemm"]
        assert_near(got, want)
        np.testing.assert_array_equal(got[1], want[1])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_linear_layer_with_16_bit_weights(isa, random, dtype):
    for rows, depth, columns in [(1, 65, 49), (19, 1100, 70)]:
        x, graph = random.standard_normal((rows, depth), F32), Graph()
        weight, bias = graph.constant(random.standard_normal((columns, depth)), dtype), graph.constant(x[0, :columns])
        graph.outputs = [graph.add(ops.MixedLinear(), graph.input("x", TensorType(F32, x.shape)), weight, bias)]
        assert_near(*isa.compare(graph, x)[:2])


@pytest.mark.parametrize(("starts", "fused"), [((21, 0), True), ((0, 21), False)])
def test_a_rotary_embedding_is_one_exact_pass(isa, random, starts, fused):
    arrays = [random.standard_normal(shape, F32) for shape in ((2, 5, 3, 42), (5, 42), (2, 1, 5, 42))]
    graph = Graph()
    x, cos, sin = (graph.input("x", TensorType(F32, array.shape)) for array in arrays)
    x = graph.add(ops.Permute((0, 2, 1, 3)), x)
    first, second = (graph.add(ops.Slice(3, start, 21, 1), x) for start in starts)
    turned = graph.add(ops.Concat(3), ops.elementwise(graph, "neg", first), second)
    terms = ops.elementwise(graph, "mul", x, cos), ops.elementwise(graph, "mul", sin, turned)
    graph.outputs = [ops.elementwise(graph, "add", *terms)]
    got, want, kernels = isa.compare(graph, *arrays)
    assert (kernels == ["rotate", "copy"]) is fused
    np.testing.assert_array_equal(got[0], want[0])
