"""What xnnpack_like runs in plain C or composes, against the reference. These kernels are the same on every ISA."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from delegate_sdk import InputError, lower, ops
from delegate_sdk.ir import Graph, Quantization, TensorType, symbol

from .running import opened, trace

F32, F64, I8, I16, I64 = map(np.dtype, ("float32", "float64", "int8", "int16", "int64"))
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [*INTEGERS, F32, F64, *map(np.dtype, ("float16", ml_dtypes.bfloat16, bool))]
CLOSE = 1e-5


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(*shape, dtype=F32):
    return TensorType(dtype, shape)


def coded(scale, zero_point, *shape, dtype=I8):
    return TensorType(dtype, shape, Quantization(scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max))


def sample(type_, rng, spread=4):
    if type_.quant:
        return rng.integers(type_.quant.qmin, type_.quant.qmax + 1, type_.shape).astype(type_.dtype)
    return (rng.standard_normal(type_.shape) * spread).astype(type_.dtype)


def session_of(graph, threads=2):
    return opened(lower(graph, ["xnnpack_like"], strict=True), threads=threads)


def run(graph, *inputs, threads=2):
    with session_of(graph, threads) as session:
        return session.run(*inputs)


def assert_agrees(graph, *inputs, tolerance=0, build=None):
    """`tolerance` is both relative and absolute."""
    with np.errstate(all="ignore"):
        got, want = (
            build.compare(graph, *inputs)[:2] if build else (run(graph, *inputs), ops.interpreter(graph)(*inputs))
        )
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=str(graph), strict=True)


def assert_same_bits(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(*(np.array(x).view(f"u{x.itemsize}") for x in (ours, theirs)))


def single(op, *inputs):
    graph = Graph()
    operands = [graph.input(f"x{index}", TensorType(x.dtype, x.shape)) for index, x in enumerate(inputs)]
    graph.outputs = list(graph.add_node(op, operands).outputs)
    return graph, *inputs


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_at_the_ends_of_their_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, low + 1, high, high - 1, high // 2 + 1, 0, 1, 2, 7, 8, 63, 64, *[-1, -2, -7] * (low < 0)], dtype)
    graph = Graph()
    a, b = (
        graph.input("a", TensorType(dtype, (len(x), 1))),
        graph.input("b", TensorType(dtype, (len(x) - x.tolist().count(0),))),
    )
    binary = "add sub mul maximum minimum pow floor_divide trunc_divide remainder fmod shift_left shift_right gcd lt ge"
    outputs = [ops.elementwise(graph, name, a, b) for name in binary.split()]
    outputs += [ops.elementwise(graph, name, a) for name in ("abs", "neg", "not", "relu")]
    outputs += [ops.reduce(graph, name, b, (0,)) for name in ("sum", "prod", "max", "min")]
    outputs += [graph.add(op, b) for op in (ops.CumSum(0), ops.OPS["argmax"](0), ops.OPS["argmin"](0))]
    outputs += [graph.add(ops.Convert(other), a) for other in DTYPES if other != dtype]
    outputs += [*graph.add_node(ops.Sort(0, True), [b]).outputs]
    outputs += [graph.add(ops.MatMul(), a, graph.add(ops.Reshape((1, *b.shape)), b))]
    graph.outputs = outputs
    with np.errstate(all="ignore"):
        assert_same_bits(run(graph, x[:, None], x[x != 0]), ops.interpreter(graph)(x[:, None], x[x != 0]))


def awkward(rng, *shape, nans):
    """Many ties, both zeros and both infinities."""
    x = rng.integers(-40, 40, shape).astype(F32) / 4
    for special in (-0.0, np.inf, -np.inf, *[np.nan] * nans):
        x[rng.random(shape) < 0.4 / shape[-1] + 0.002] = special
    return x


@pytest.mark.parametrize("size", [1, 3, 15, 16, 33, 130, 199, 200, 1030])
def test_sorting_top_k_and_argmax(size, rng, build):
    x = np.concatenate(
        [awkward(rng, 4, size, nans=False), awkward(rng, 4, size, nans=True), np.sort(sample(floats(2, size), rng))]
    )
    graph = Graph()
    rows, columns = graph.input("rows", floats(*x.shape)), graph.input("columns", floats(*x.T.shape))
    sides = itertools.product(((rows, 1), (columns, 0)), ("argmax", "argmin"))
    graph.outputs = [graph.add(ops.OPS[name](axis), source) for (source, axis), name in sides]
    assert_agrees(graph, x, x.T.copy(), build=build)
    for count in {min(size, k) for k in (1, 8, 9, 60, size)}:
        outputs = []
        for (source, axis), descending in (((rows, 1), True), ((columns, 0), False)):
            results = graph.add_node(ops.Sort(axis, descending), [source]).outputs
            outputs += [graph.add(ops.Slice(axis, 0, count), value) for value in results]
        graph.outputs = outputs
        graph.prune()
        assert_agrees(graph, x, x.T.copy(), build=build)


def test_top_k_takes_no_room_for_a_whole_sort():
    graph = Graph()
    results = graph.add_node(ops.Sort(0, True), [graph.input("x", floats(100_000))]).outputs
    graph.outputs = [graph.add(ops.Slice(0, 0, 50), value) for value in results]
    program = lower(graph, ["xnnpack_like"], strict=True)
    assert trace(program, [np.zeros(100_000, F32)]).workspace_bytes < 10_000


@pytest.mark.parametrize("inverse", [False, True])
def test_fft_of_every_small_length_and_of_large_primes(inverse, rng):
    graph = Graph()
    graph.outputs = [graph.add(ops.Fft(inverse), graph.input("x", floats(2, symbol("n"), 2, dtype=F64)))]
    with session_of(graph) as session:
        for length in (*range(130), 400, 31 * 29, 1009, 4096, 37 * 41, 65_537):
            x = rng.standard_normal((2, length, 2))
            np.testing.assert_allclose(session.run(x)[0], ops.Fft(inverse).evaluate(x), 0, 1e-13 * length**0.5)


@pytest.mark.parametrize("dtype", [F32, F64, I64], ids=str)
def test_random_numbers_have_the_reference_s_bits(dtype):
    for count, threads in ((0, 1), (1, 1), (7, 1), (40_001, 1), (40_001, 3)):
        graph, generator = single(ops.Random((count,), dtype), np.array([-(2**40) - 5, 2**33 + 1]))
        assert_same_bits(run(graph, generator, threads=threads), ops.interpreter(graph)(generator))


def test_results_do_not_depend_on_the_threads(rng):
    x, rows = sample(floats(700, 100), rng), rng.integers(0, 700, 700)
    spread = np.broadcast_to(rows[:, None], x.shape).copy()
    for graph, *inputs in (
        single(ops.IndexPut(True), x, x, rows),
        single(ops.Scatter(0, "sum"), x, spread, x),
        single(ops.CumSum(1), x),
        single(ops.Sort(0), x),
        single(ops.OPS["atan2"](), x, x[0]),
        single(ops.MatMul(), x.astype(F64), x[:100].astype(F64)),
        single(ops.Fft(), x.reshape(700, 50, 2)),
    ):
        assert_same_bits(run(graph, *inputs, threads=3), run(graph, *inputs, threads=1))
        assert_agrees(graph, *inputs, tolerance=CLOSE)


@pytest.mark.parametrize("combine", ["last", "sum", "mean", "max"])
def test_a_scatter_may_cover_part_of_the_other_axes(combine, rng, build):
    x, values = sample(floats(4, 5, 6), rng), sample(floats(3, 7, 2), rng)
    op = ops.Scatter(1, combine, combine == "last")
    assert_agrees(*single(op, x, rng.integers(0, 5, values.shape), values), tolerance=CLOSE, build=build)


def output_axis(op):
    return int(isinstance(op, ops.ConvTranspose))


# (op, the weight's shape)
VOLUMES = [
    (ops.Conv((1, 1, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1)), (20, 6, 3, 3, 3)),
    (ops.Conv((2, 1, 2), (2, 0, 1), (0, 1, 1), (2, 1, 1), 2), (10, 3, 2, 1, 3)),
    (ops.Conv((2, 1, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1), 6), (6, 1, 3, 3, 3)),
    (ops.ConvTranspose((2, 1, 2), (1, 0, 0), (-1, 1, 0), (1, 2, 1)), (6, 5, 3, 2, 2)),
]


@pytest.mark.parametrize(("op", "shape"), VOLUMES)
@pytest.mark.parametrize("result", [I8, I16], ids=str)
def test_a_quantized_3d_convolution_is_exact(op, shape, result, rng, build):
    graph, outputs = Graph(), shape[output_axis(op)]
    scales = rng.uniform(1e-3, 2e-3, [n if axis == output_axis(op) else 1 for axis, n in enumerate(shape)])
    kernel = graph.constant(rng.integers(-127, 128, shape), I8, Quantization(scales, 0, -127, 127))
    x, bias = graph.input("x", coded(0.03, -9, 2, 6, 5, 6, 7)), graph.constant(rng.normal(size=outputs), F32)
    graph.outputs = [graph.add(op, x, kernel, bias, like=coded(0.1 if result == I8 else 3e-4, 5, dtype=result))]
    assert_agrees(graph, sample(x.type, rng), build=build)


@pytest.mark.parametrize(("op", "shape"), VOLUMES)
@pytest.mark.parametrize("computed", [False, True])
def test_a_3d_convolution_keeps_what_is_fused_to_it(op, shape, computed, rng, build):
    graph = Graph()
    x = graph.input("x", floats(2, 6, 5, 6, 7))
    if computed:
        kernel = graph.input("weight", floats(*shape))
    else:
        kernel = graph.constant(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), F32)
    y = graph.add(op, x, kernel, graph.constant(rng.normal(size=shape[output_axis(op)]), F32))
    y = ops.elementwise(graph, "add", y, graph.input("residual", y.type))
    graph.outputs = [ops.elementwise(graph, "tanh", ops.elementwise(graph, "relu", y))]
    inputs = [sample(value.type, rng, spread=0.3) for value in graph.inputs]
    assert_agrees(graph, *inputs, tolerance=CLOSE, build=build)


def test_a_layer_on_16_bit_codes_keeps_its_weights_packed(rng, best_isa):
    graph = Graph()
    x, bias = graph.input("x", coded(1e-4, 100, 5, 64, dtype=I16)), graph.constant(rng.normal(size=24), F32)
    scales = rng.uniform(0.5, 1.5, (24, 1)).astype(F32) / 584  # so that the results are about as large as x
    matrix = graph.constant(rng.integers(-127, 128, (24, 64)), I8, Quantization(scales, 0, -127, 127))
    graph.outputs = [graph.add(ops.Linear(), x, matrix, bias, like=coded(2e-4, -300, dtype=I16))]
    (got,), (want,), kernels = best_isa.compare(graph, sample(x.type, rng))
    assert np.abs(got.astype(int) - want).max() <= 1 and "weight_only_gemm" in kernels


def test_tensors_of_rank_8(rng, build):
    x = sample(floats(2, 1, 3, 2, 2, 1, 3, 3), rng)
    for op in (ops.Permute((7, 0, 5, 2, 6, 4, 1, 3)), ops.OPS["tan"](), ops.OPS["sum"]((0, 4)), ops.CumSum(2)):
        assert_agrees(*single(op, x), tolerance=CLOSE, build=build)
    assert_agrees(*single(ops.MatMul(), x, x), tolerance=CLOSE, build=build)


ONES, COUNTS = np.ones(3, F32), np.array([1, 2, 0])
# message: a graph, and inputs that it must refuse
REFUSALS = {
    "an integer is divided by zero": single(ops.OPS["remainder"](), COUNTS, COUNTS),
    "index -1 is out of range for an axis of size 3": single(ops.Scatter(0), ONES, COUNTS - 1, ONES),
    "index 4 is out of range for an axis of size 3": single(ops.IndexPut(), ONES, ONES, 2 * COUNTS),
    "index 2 is out of range for an axis of size 2": single(ops.Take(), np.ones((2, 0), F32), COUNTS),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_data_is_refused_in_the_reference_s_words(message):
    graph, *inputs = REFUSALS[message]
    for call in (ops.interpreter(graph), lambda *inputs: run(graph, *inputs)):
        with pytest.raises(InputError) as caught:
            call(*inputs)
        assert message in str(caught.value)
