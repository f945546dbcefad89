"""What xnnpack_like runs in plain C or composes, against the reference. These kernels are the same on every ISA."""

import itertools

import numpy as np
import pytest
from delegate_xnnpack_like import delegate_backend
from routine_samples import SAMPLED_DTYPES, calls, routine_graph
from small_graphs import F32, F64, I8, assert_same_bits, chain, coded, floats, lowered, sample, samples, weight

from delegate_sdk import DelegateError, InputError, ops
from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Graph, Quantization, TensorType, symbol
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.signature import Tree
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.session import open_program
from delegate_sdk.testing.agreement import Expectation
from delegate_sdk.testing.cases import families
from delegate_sdk.testing.sketch import Scheme

I16, I64 = DTYPES["int16"], DTYPES["int64"]
INTEGERS = [dtype for dtype in DTYPES.values() if dtype.kind in "iu"]
# test_special_layers.py has these.
SPECIAL = ("lstm", "gru", "rnn", "embedding_bag", "expert_linear", "segment_matmul")
FAMILIES = [family for family in families(finite=True, static=False) if family.name not in SPECIAL]
EXACT, CLOSE = Tolerance(rtol=0, atol=0, steps=0), Tolerance(rtol=1e-5, atol=1e-5, steps=0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def session_of(graph, threads=2):
    return open_program(lowered(graph, ["xnnpack_like"], strict=True), threads, False)


def run(graph, *inputs, threads=2):
    with session_of(graph, threads) as session:
        return session.run(*inputs)


def assert_agrees(graph, *inputs, tolerance=EXACT, build=None):
    with np.errstate(all="ignore"):
        results = build.compare(graph, *inputs)[0] if build else run(graph, *inputs)
        assert Expectation(graph, inputs, tolerance).mismatch(results) is None, str(graph)


def single(op, *inputs):
    graph = Graph()
    operands = [graph.input(f"x{index}", TensorType(x.dtype, x.shape)) for index, x in enumerate(inputs)]
    graph.outputs = list(graph.add_node(op, operands).outputs)
    return graph, *inputs


def assert_taken(some):
    cases = [case for family in some for case in itertools.islice(family._replace(static=True).cases(1, 0), 1)]
    for case in cases:
        assert_agrees(case.graph, *case.calls[0], tolerance=delegate_backend().tolerance)
    assert cases


@pytest.mark.parametrize("scheme", dict.fromkeys(family.scheme.name for family in FAMILIES))
def test_every_core_op_is_taken(scheme):
    assert_taken(family for family in FAMILIES if family.scheme.name == scheme)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64"])
def test_every_op_on_int32_is_taken_on_the_rarer_integers(dtype):
    scheme = Scheme(dtype, DTYPES[dtype])
    assert_taken(family._replace(scheme=scheme) for family in FAMILIES if family.scheme.name == "int32")


def test_a_named_dimension_may_be_zero():
    ran = 0
    for family in FAMILIES:
        if family.scheme.name not in ("float32", "float64", "int64"):
            continue
        cases = filter(None, map(family.build, range(6)))
        case = next((case for case in cases if not all(x.type.is_static for x in case.graph.inputs)), None)
        named = {str(size) for x in case.graph.inputs for size in x.shape if not isinstance(size, int)} if case else ()
        for name in named:
            graph = case.graph.copy({name: symbol(name)})
            pairs = zip(graph.inputs, case.calls[0], strict=True)
            inputs = [np.array(x[(*(slice(0 if str(n) == name else None) for n in v.shape), ...)]) for v, x in pairs]
            shapes = (zip(v.shape, x.shape, strict=True) for v, x in zip(graph.inputs, inputs, strict=True))
            sizes = {str(size): n for pairs in shapes for size, n in pairs if str(size) in named}
            try:
                graph.copy(sizes).verify()
                with np.errstate(all="ignore"):
                    expected = Expectation(graph.copy(sizes), inputs, Tolerance(rtol=1e-4, atol=1e-4))
            except DelegateError:  # such as the maximum of nothing
                continue
            assert expected.mismatch(run(graph, *inputs)) is None, f"{name} = 0 in {graph}"
            ran += 1
    assert ran > 150


@pytest.mark.parametrize("dtype", SAMPLED_DTYPES, ids=str)
def test_routines(dtype):
    for call in (*calls(dtype), *calls(dtype, rows=0)):
        graph, inputs = routine_graph(*call)
        tolerance = (
            Tolerance(rtol=1e-11, atol=1e-12, steps=0) if dtype == F64 else EXACT if call[0] == "nextafter" else CLOSE
        )
        assert_agrees(graph, *inputs, tolerance=tolerance)


def test_routines_stay_within_their_buffers(build):
    for call in (*calls(F32), *calls(F32, rows=0)):
        graph, inputs = routine_graph(*call)
        assert_agrees(graph, *inputs, tolerance=CLOSE, build=build)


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
    outputs += [graph.add(ops.Convert(other), a) for other in DTYPES.values() if other != dtype]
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
    program = lowered(graph, ["xnnpack_like"], strict=True)
    (step,) = program.methods["forward"].variants[0].steps
    assert StepLoader(program, 1)(step).plan(step.graph).plan.workspace_bytes < 10_000


@pytest.mark.parametrize("inverse", [False, True])
def test_fft_of_every_small_length_and_of_large_primes(inverse, rng):
    with session_of(chain(floats(2, symbol("n"), 2, dtype=F64), ops.Fft(inverse))) as session:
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
    graph, outputs = Graph(), shape[op.weight_axis]
    scales = rng.uniform(1e-3, 2e-3, [n if axis == op.weight_axis else 1 for axis, n in enumerate(shape)])
    kernel = graph.constant(rng.integers(-127, 128, shape), I8, Quantization(scales, 0, -127, 127))
    x, bias = graph.input("x", coded(0.03, -9, 2, 6, 5, 6, 7)), graph.constant(rng.normal(size=outputs), F32)
    graph.outputs = [graph.add(op, x, kernel, bias, like=coded(0.1 if result == I8 else 3e-4, 5, dtype=result))]
    assert_agrees(graph, *samples(graph, rng), build=build)


@pytest.mark.parametrize(("op", "shape"), VOLUMES)
@pytest.mark.parametrize("computed", [False, True])
def test_a_3d_convolution_keeps_what_is_fused_to_it(op, shape, computed, rng, build):
    graph = Graph()
    x = graph.input("x", floats(2, 6, 5, 6, 7))
    kernel = graph.input("weight", floats(*shape)) if computed else weight(graph, rng, *shape)
    y = graph.add(op, x, kernel, graph.constant(rng.normal(size=shape[op.weight_axis]), F32))
    y = ops.elementwise(graph, "add", y, graph.input("residual", y.type))
    graph.outputs = [ops.elementwise(graph, "tanh", ops.elementwise(graph, "relu", y))]
    inputs = [sample(value.type, rng, spread=0.3) for value in graph.inputs]
    assert_agrees(graph, *inputs, tolerance=CLOSE, build=build)


def test_a_layer_on_16_bit_codes_keeps_its_weights_packed(rng, best_isa):
    graph = Graph()
    x, bias = graph.input("x", coded(1e-4, 100, 5, 64, dtype=I16)), graph.constant(rng.normal(size=24), F32)
    matrix = weight(graph, rng, 24, 64, quantized=True)
    graph.outputs = [graph.add(ops.Linear(), x, matrix, bias, like=coded(2e-4, -300, dtype=I16))]
    (got,), (want,), kernels = best_isa.compare(graph, *samples(graph, rng))
    assert np.abs(got.astype(int) - want).max() <= 1 and "weight_only_gemm" in kernels


def test_tensors_of_rank_8(rng, build):
    x = sample(floats(2, 1, 3, 2, 2, 1, 3, 3), rng)
    for op in (ops.Permute((7, 0, 5, 2, 6, 4, 1, 3)), ops.OPS["tan"](), ops.OPS["sum"]((0, 4)), ops.CumSum(2)):
        assert_agrees(*single(op, x), tolerance=CLOSE, build=build)
    assert_agrees(*single(ops.MatMul(), x, x), tolerance=CLOSE, build=build)


ONES, YES = np.ones(3, F32), np.ones(3, bool)
COUNTS = np.array([1, 2, 0])
# message: a graph, and inputs that it must refuse
REFUSALS = {
    "assertion fails: 100% of {} is %s": (routine_graph("check", ONES, YES, "100% of {} is %s")[0], ONES, ~YES),
    "assertion fails: of nothing": (routine_graph("check", ONES[:0], YES, "of nothing")[0], ONES[:0], ~YES),
    "a number of repeats is negative": (routine_graph("repeat_indices", 0 * COUNTS, 0)[0], COUNTS - 1),
    "the repeats add up to 6, and output_size is 3": (routine_graph("repeat_indices", COUNTS, 3)[0], 2 * COUNTS),
    "selects 3 elements, and the source has only 2": (
        routine_graph("masked_scatter", ONES, ~YES, ONES[:2])[0],
        *(ONES, YES, ONES[:2]),
    ),
    "histogram's range": (routine_graph("histc", ONES, 2, 0, 0)[0], ONES * np.inf),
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


@pytest.mark.parametrize("dtype", [F32, DTYPES["float16"], I16], ids=str)
def test_index_put_adds_to_state_in_place_and_a_bad_index_changes_nothing(dtype):
    graph = Graph()
    rows, values = graph.input("rows", floats(3, dtype=I64)), graph.input("values", floats(3, 2, dtype=dtype))
    signature = positional_signature(graph)._replace(reads=("sums",), writes=("sums",), result=Tree("tensor"))
    sums = graph.add(ops.IndexPut(True), graph.input("sums", floats(4, 2, dtype=dtype)), values, rows)
    graph.outputs = [graph.add(ops.Slice(1, 0, 1), sums), sums]
    targets, ones = find_targets(["xnnpack_like"], None), np.ones((3, 2), dtype)
    program = lower_graphs({"forward": (graph, signature)}, {"sums": np.zeros((4, 2), dtype)}, targets, True)
    assert program.methods["forward"].variants[0].steps[0].updates
    with open_program(program, 2, False) as session:
        session.run(np.array([0, -1, 0]), ones)
        with pytest.raises(InputError, match="index 4"):
            session.run(np.array([1, 2, 4]), ones)
        assert session.run(np.array([1, 1, 3]), ones).ravel().tolist() == [2, 2, 0, 2]
