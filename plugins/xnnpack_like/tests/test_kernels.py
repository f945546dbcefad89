"""The kernels, but for convolutions, against the reference, on every ISA, at sizes around its vectors and tiles."""

import contextlib
import itertools
import math

import numpy as np
import pytest

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.testing import assert_conforms

from . import c_builds
from .layers import F32, I8, U8, assert_near, assert_right, codes, conv, layer, noise, quantized, random

SHAPES = [
    (1, 1, 1),
    (2, 7, 9),
    (3, 16, 15),
    (5, 17, 33),
    (7, 65, 49),
    (13, 31, 65),
    (6, 64, 64),
    (50, 130, 24),
    (19, 1100, 70),
]


def test_float_linear(isa):
    for rows, depth, columns in SHAPES:
        x = noise(rows, depth)
        assert_near(*isa.compare(layer(ops.Linear(), x, noise(columns, depth), relu=rows > 5), x)[:2])


@pytest.mark.parametrize(("dtype", "zero_point", "result"), [(I8, 0, I8), (U8, 131, U8), (I8, -5, None)])
@pytest.mark.codes
def test_integer_linear_is_exact(isa, dtype, zero_point, result):
    for rows, depth, columns in SHAPES:
        x = codes(dtype, rows, depth)
        graph = layer(
            ops.Linear(), x, codes(dtype, columns, depth), zero_point=zero_point, result=result, relu=rows > 5
        )
        got, want, kernels = isa.compare(graph, x)
        assert kernels == ["qs8_gemm"]
        np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.codes
def test_every_height_of_tile_meets_every_end_of_the_depth(isa):
    """Rows may go in pairs, and the depth 4, 8 or 16 codes at a time."""
    graph, inputs = Graph(), []
    for rows, depth in itertools.product(range(1, 10), (3, 8, 20, 29)):
        x, weight = codes((I8, U8)[rows % 2], rows, depth), codes(I8, int(random.choice([16, 19, 24, 27])), depth)
        part = layer(ops.Linear(), x, weight, zero_point=len(inputs) % 3, result=(I8, None)[len(inputs) % 5 % 2])
        graph.outputs = [*graph.outputs, *graph.inline(part, [graph.input("x", part.inputs[0].type)])]
        inputs.append(x)
    for got, want in zip(*isa.compare(graph, *inputs, threads=1)[:2], strict=True):
        np.testing.assert_array_equal(got, want)


def mostly_small(dtype, zero_point, spread, *shape):
    """Codes around a zero point, as activations are; a few rows have a run at each end of the range."""
    limits = np.iinfo(dtype)
    x = np.clip(np.rint(noise(*shape) * spread) + zero_point, limits.min, limits.max).astype(dtype)
    x[1::5, 9:14], x[2::7, -3:] = limits.max, limits.min
    return x


@pytest.mark.parametrize("spread", [10, 35, 60, 120])
def test_products_that_would_saturate_int16_are_exact(isa, spread):
    """The spreads lead through each form of native/kernels/byte_tiles.h, to the paired tile."""
    for dtype, zero_point, depth in ((I8, -128, 64), (U8, 9, 203), (I8, 0, 132), (I8, -70, 256), (U8, 255, 71)):
        x, weight = mostly_small(dtype, zero_point, spread, 11, depth), codes(I8, 330, depth)
        weight[0], weight[1] = -128, 127
        graph = layer(ops.Linear(), x, weight, zero_point=3 * (depth == 132), result=(None, I8)[depth % 2])
        graph.inputs[0].type = TensorType(dtype, x.shape, quantized(dtype, 0.02, zero_point))
        got, want, _ = isa.compare(graph, x, threads=1)
        np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.parametrize(("dynamic", "bits", "group"), [*itertools.product((True, False), (4, 8), (None, 4, 8, 64))])
@pytest.mark.codes
def test_low_bit_weights(isa, dynamic, bits, group):
    for (rows, depth, columns), zeros in zip(
        [(1, 128, 17), (5, 64, 70), (2, 64 if group else 37, 8)], (0, 0, 3), strict=True
    ):
        graph, x, limit = Graph(), noise(rows, depth) + 0.5, 1 << bits - 1
        shape = (columns, depth // (group or depth))
        quant = Quantization(
            random.uniform(0.5, 1, shape) / limit, random.integers(-zeros, zeros + 1, shape), -limit, limit - 1
        )
        weight = graph.constant(random.integers(-limit, limit, (columns, depth)), I8, quant)
        source, bias = graph.input("x", TensorType(F32, x.shape)), graph.constant(noise(columns))
        if dynamic:
            parameters = graph.add_node(ops.ChooseQParams((1,), -128, 127, 1e-9), [source]).outputs
            source = graph.add(ops.QuantizeDynamic(I8, -128, 127), source, *parameters)
        graph.outputs = [
            graph.add(ops.DynamicLinear(), source, weight, bias, *parameters)
            if dynamic
            else graph.add(ops.Linear(), source, weight, bias)
        ]
        assert_near(*isa.compare(graph, x)[:2])


@pytest.mark.parametrize("zero_point", [-3, 40000, -(2**30)])
@pytest.mark.codes
def test_a_zero_point_that_is_given_at_run_time_may_be_anything(isa, zero_point):
    for bits in (4, 8):
        graph, limit = Graph(), 1 << bits - 1
        inputs = codes(I8, 3, 128), np.array(0.01, F32), np.array(zero_point, np.int32)
        x, *parameters = (graph.input("x", TensorType(given.dtype, given.shape)) for given in inputs)
        weight = graph.constant(random.integers(-limit, limit, (9, 128)), I8, Quantization(0.01, 0, -limit, limit - 1))
        graph.outputs = [graph.add(ops.DynamicLinear(), x, weight, graph.constant(noise(9)), *parameters)]
        assert_near(*isa.compare(graph, *inputs)[:2])


@pytest.mark.codes
@pytest.mark.parametrize("name", ["mul", "add"])
@pytest.mark.parametrize("dtype", [F32, I8, U8])
def test_an_operand_that_repeats_along_the_other(isa, name, dtype):
    for rows, period, swapped in ((50, 3, False), (9, 24, True), (5, 300, False)):
        shapes, graph = ((2, rows, period), (2, 1, period)), Graph()
        inputs = [noise(*shape) if dtype == F32 else codes(dtype, *shape) for shape in shapes]
        a, b, like = (None if dtype == F32 else quantized(dtype, *q) for q in ((0.02, 9), (0.01, 100), (0.03, 20)))
        operands = [graph.input(n, TensorType(dtype, s, q)) for n, s, q in zip("ab", shapes, (a, b), strict=True)]
        result = like and TensorType(dtype, (), like)
        graph.outputs = [graph.add(ops.OPS[name](), *operands[:: -1 if swapped else 1], like=result)]
        got, want, _ = isa.compare(graph, *inputs)
        np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 19, 70), (3, 5, 8), (29, 67, 17), (40, 33, 32), (7, 3, 33)])
def test_attention(isa, queries, keys, width):
    blind = random.random((2, 1, queries, keys)) < 0.7
    blind[0, 0, 0] = False
    for causal, masks in ((True, []), (False, [blind]), (False, [noise(keys)])):
        inputs = [noise(2, 3, queries, width), noise(2, 3, keys, width), noise(2, 1, keys, width + 1), *masks]
        graph = Graph()
        graph.outputs = [
            graph.add(ops.Attention(0.3, causal), *(graph.input("x", TensorType(x.dtype, x.shape)) for x in inputs))
        ]
        assert_near(*isa.compare(graph, *inputs)[:2])


def test_gelu_is_accurate_everywhere(isa):
    x = np.concatenate([np.linspace(-20, 20, 4001), [1e-20, 1e4, -1e4, 3e38, -3e38, np.nan]]).astype(F32)
    graph = Graph()
    graph.outputs = [graph.add(ops.OPS["gelu"](), graph.input("x", TensorType(F32, x.shape)))]
    exact = [value * (math.erfc(-value / math.sqrt(2)) / 2) for value in x.tolist()]
    np.testing.assert_allclose(isa.compare(graph, x)[0][0], exact, rtol=3e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["add", "and"])
@pytest.mark.codes
def test_the_short_cuts_for_bytes(isa, name):
    for shapes in ([(3, 150), (3, 150)], [(3, 1), (1, 150)], [(150,), (2, 1)]):
        graph, inputs = Graph(), [codes(I8, *shape) if name == "add" else noise(*shape) > 0 for shape in shapes]
        quants = [quantized(I8, scale, zero) if name == "add" else None for scale, zero in ((0.02, 9), (0.03, -70))]
        operands = [graph.input("x", TensorType(x.dtype, x.shape, q)) for x, q in zip(inputs, quants, strict=True)]
        like = TensorType(I8, (), Quantization(0.031, -20, -100, 90)) if name == "add" else None
        graph.outputs = [graph.add(ops.OPS[name](), *operands, like=like)]
        got, want, _ = isa.compare(graph, *inputs)
        np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.parametrize("dtype", [F32, I8])
def test_changes_of_layout(isa, dtype):
    for shape in ((2, 3, 150), (1, 37, 21), (2, 16, 64), (1, 9, 11), (3, 70, 2)):
        graph, x = Graph(), codes(I8, *shape).astype(dtype)
        source = graph.input("x", TensorType(dtype, shape))
        graph.outputs = [graph.add(ops.Permute(axes), source) for axes in ((0, 2, 1), (1, 0, 2))]
        got = isa.compare(graph, x)[0]
        np.testing.assert_array_equal(got[0], x.transpose(0, 2, 1))
        np.testing.assert_array_equal(got[1], x.transpose(1, 0, 2))


@pytest.mark.codes
def test_every_entry_of_a_table(isa):
    graph, x = Graph(), random.permutation(300).astype(U8)
    type_ = TensorType(U8, x.shape, quantized(U8, 0.02, 128))
    graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", type_), like=type_)]
    assert assert_right(isa, graph, x, 1) == ["lookup"]


def test_an_index_out_of_range_is_an_error(isa):
    graph = Graph()
    graph.outputs = [
        graph.add(ops.Take(), graph.constant(noise(5, 3)), graph.input("ids", TensorType(np.dtype("int64"), (2,))))
    ]
    for index in (5, -1, 1 << 62):
        with pytest.raises(delegate_sdk.InputError, match=f"index {index} is out of range for an axis of size 5"):
            isa.compare(graph, np.array([0, index]))


def test_results_do_not_depend_on_the_thread_count(best_isa):
    graph, x = Graph(), noise(1, 32, 30, 30)
    y = graph.input("x", TensorType(F32, x.shape))
    for op, shape in ((conv(), (64, 32, 3, 3)), (conv(groups=64), (64, 1, 3, 3)), (conv(padding=0), (200, 64, 1, 1))):
        y = graph.add(op, y, graph.constant(noise(*shape) / 9), graph.constant(noise(shape[0])))
    rows = graph.add(ops.Reshape((2, 300, 300)), y)
    graph.outputs = [graph.add(ops.Attention(0.01, True), rows, rows, rows), ops.reduce(graph, "mean", y, (2, 3))]
    alone = best_isa.compare(graph, x, threads=1)[0]
    for threads in (2, 3, 7):
        for got, want in zip(best_isa.compare(graph, x, threads=threads)[0], alone, strict=True):
            np.testing.assert_array_equal(got, want)


# Those above cover the matrix kernels; the kit's generated cases cover the rest.
OTHERS = """add mul maximum lt where convert quantize dequantize sigmoid gelu tanh erf exp expm1 log1p elu floor softmax
    layer_norm rms_norm sum max max_pool avg_pool resize concat pad permute take put gather matmul choose_qparams"""


def test_generated_cases(isa):
    with c_builds.target(isa.build) if isa.build else contextlib.nullcontext() as target:
        assert_conforms("xnnpack_like", OTHERS.split(), cases=1, target=target)
