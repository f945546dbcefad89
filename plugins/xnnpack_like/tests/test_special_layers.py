"""Recurrent layers, bags and experts against the reference, on every ISA."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

from delegate_sdk import InputError, ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.ops.rowwise import DequantizeRowwise, QuantizeRowwise
from delegate_sdk.testing import assert_conforms

from .models import check, module
from .running import trace

F32, F16, BF16 = np.dtype("float32"), np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)
LAYOUTS = ((8, "float32"), (8, "float16"), (4, "float16"), (2, "float16"))
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _seed():
    random.bit_generator.state = np.random.default_rng(0).bit_generator.state


def noise(*shape):
    return random.standard_normal(shape, F32)


class Case:
    """Many ops in one graph, since a run on another build takes a process."""

    def __init__(self):
        self.graph, self.inputs, self.outputs = Graph(), [], []

    def input(self, array):
        self.inputs.append(array)
        return self.graph.input(f"x{len(self.inputs)}", TensorType(array.dtype, array.shape))

    def weight(self, form, *shape, spread=None):
        """`form` is a float dtype, or (bits, dtype of the codes, groups in a row, whether it has zero points)."""
        spread = spread or shape[-1] ** -0.5
        if not isinstance(form, tuple):
            return self.graph.constant((noise(*shape) * spread).astype(form))
        bits, dtype, groups, shifted = form
        top, blocks = 2 ** (bits - 1), (*shape[:-1], groups)
        middle = top * (dtype == "uint8")
        zeros = middle + shifted * random.integers(-3, 4, blocks)
        scales = (random.uniform(1, 2, blocks) * spread / top).astype(F16 if groups > 1 else F32)
        quant = Quantization(scales, zeros, middle - top, middle + top - 1)
        return self.graph.constant(random.integers(quant.qmin, quant.qmax + 1, shape), np.dtype(dtype), quant)

    def add(self, op, *operands):
        self.outputs += self.graph.add_node(op, operands).outputs

    def recurrent(self, op, form, hidden, batch, sides=2, steps=3, width=None, given=noise):
        widths, columns = (width or hidden, hidden), op.gates * hidden
        operands = [self.input(np.tanh(noise(sides, batch, size))) for size in widths[: op.states]]
        for _ in range(sides):
            operands += [self.input(given(steps, batch, columns)), self.weight(form, columns, widths[0])]
            operands += [self.graph.constant(noise(columns)), *([self.weight(form, width, hidden)] if width else [])]
        self.add(op, *operands)

    def compare(self, isa, tolerance, threads=2):
        self.graph.outputs = self.outputs
        got, want, kernels = isa.compare(self.graph, *self.inputs, threads=threads)
        for value, ours, theirs in zip(self.outputs, got, want, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=repr(value.producer))
        return got, set(kernels)


INT8, UINT8, SHIFTED = (8, "int8", 1, False), (8, "uint8", 1, False), (8, "int8", 1, True)
CELLS = (ops.Lstm(), ops.Gru(), ops.Rnn("tanh"), ops.Rnn("relu"))


def test_recurrent_layers_with_float_weights(isa):
    case, sizes = Case(), itertools.cycle([(1, 1), (7, 2), (isa.lanes, 3), (37, 1), (67, 2), (20, 7), (131, 1)])
    for op, form in itertools.product(CELLS, (F32, F16, BF16)):
        case.recurrent(op, form, *next(sizes))
    case.recurrent(ops.Lstm(), F32, 9, 50, sides=1, width=41)
    case.recurrent(ops.Lstm(), F16, 41, 1, width=5)
    case.recurrent(ops.Lstm(), F32, 5, 0), case.recurrent(ops.Gru(), F32, 5, 2, steps=0)
    assert case.compare(isa, 1e-5)[1] == {"recur"}


@pytest.mark.codes
def test_recurrent_layers_with_quantized_weights(isa):
    case, sizes = Case(), itertools.cycle([(1, 1), (7, 2), (67, 1), (20, 7), (131, 1)])
    for op, form in itertools.product(CELLS, (INT8, UINT8, SHIFTED, (4, "int8", 1, False))):
        case.recurrent(op, form, *next(sizes))
    for groups, batch in ((2, 1), (4, 3), (8, 2)):
        case.recurrent(ops.Gru(), (4, "uint8", groups, True), 32, batch)
    case.recurrent(ops.Lstm(), INT8, 9, 5, width=41)
    case.recurrent(ops.Gru(), INT8, 22, 9, steps=8)  # enough to widen the weight first
    case.compare(isa, 1e-4)  # a state in 16 bits is within 2e-5 of its largest element


@pytest.mark.codes
def test_sums_of_the_largest_codes_do_not_overflow(isa):
    case = Case()
    for width, batch in ((1024, 1), (520, 2), (1032, 1)):
        weight = case.graph.constant(np.full((width, width), -128, np.int8), quant=Quantization(0.5 / 128 / width))
        h, given = case.input(np.ones((1, batch, width), F32)), case.input(np.zeros((1, batch, width), F32))
        case.add(ops.Rnn(), h, given, weight, case.graph.constant(np.zeros(width, F32)))
    case.compare(isa, 1e-5)


def test_gates_are_accurate_saturate_exactly_and_pass_nan_on(isa):
    x = np.concatenate([np.linspace(-12, 12, 2001), [1e-20, 1e30, -np.inf, np.inf, np.nan]]).astype(F32)
    case, zero = Case(), np.zeros((1, len(x), 1), F32)
    constants = (case.graph.constant(np.zeros(shape, F32)) for shape in ((1, 1), 1))
    case.add(ops.Rnn(), case.input(zero), case.input(x.reshape(zero.shape)), *constants)
    got = case.compare(isa, 1e-6)[0][0].ravel()
    np.testing.assert_allclose(got, np.tanh(x.astype(float)), rtol=5e-7)
    assert np.nanmax(np.abs(got)) == 1 and (np.abs(got[np.abs(x) > 9]) == 1).all()


def test_a_nan_stays_in_its_own_sequence(isa):
    def given(*shape):
        gates = noise(*shape)
        gates[1, 0] = np.nan
        return gates

    case = Case()
    for form in (F32, INT8):
        case.recurrent(ops.Lstm(), form, 9, 3, given=given)
    got, _ = case.compare(isa, 1e-4)
    assert np.isnan(got[0][1, 0]).all() and np.isfinite(got[0][:, 1:]).all()


def bag_operands(case, rows, dtype=np.int64, weighted=False, last=66):
    indices = np.concatenate([[rows - 1, 0, 0], random.integers(0, rows, 67)]).astype(dtype)
    offsets = np.array([0, 1, 3, 3, 40, last], dtype)
    return [case.input(indices), case.input(offsets), *([case.input(noise(70))] if weighted else [])]


BAGS = [
    (ops.EmbeddingBag("sum"), np.int64, False),
    (ops.EmbeddingBag("max", True), np.int32, False, 70),
    (ops.EmbeddingBag("mean", False, 0), np.int32, False),
    (ops.EmbeddingBag("sum", True, 0), np.int64, True, 70),
    (ops.EmbeddingBag("sum", True), np.int32, True),
    (ops.EmbeddingBag("max", False, 0), np.int64, False),
]


def test_bags_over_floats_and_codes(isa):
    case, ways = Case(), itertools.cycle(BAGS)
    forms = [F32, INT8, (8, "uint8", 1, True), (4, "int8", 1, True), (4, "uint8", 1, False)]
    forms += [(4, "int8", 2, True), (8, "int8", 2, False)]
    for width, form in itertools.product((1, 6, 14, 32, 33, 64, 128, 150, 256), forms):
        if form is F32 or width % form[2] == 0:
            op, *how = next(ways)
            case.add(op, case.weight(form, 23, width, spread=1), *bag_operands(case, 23, *how))
    for (op, *how), half in zip(BAGS, itertools.cycle((F16, BF16))):
        table = case.graph.add(ops.Convert(F32), case.weight(half, 23, 37, spread=1))
        case.add(op, table, *bag_operands(case, 23, *how))
    case.add(
        ops.EmbeddingBag("max"), case.input(np.where(noise(9, 5) > 1, np.nan, noise(9, 5))), *bag_operands(case, 9)
    )
    assert case.compare(isa, 2e-5)[1] == {"check_offsets", "pool_bags"}


def test_bags_over_rowwise_tables_neither_gather_nor_widen(isa):
    case, ways = Case(), itertools.cycle(BAGS)
    for layout, width in itertools.product(LAYOUTS, (4, 16, 28, 36, 64, 128, 140, 256)):
        table, unpack = (
            case.graph.constant(QuantizeRowwise(*layout).evaluate(noise(23, width))),
            DequantizeRowwise(*layout),
        )
        op, *how = next(ways)
        indices, *others = bag_operands(case, 23, *how)
        if op.padding_index is None:
            table, indices = case.graph.add(ops.Take(), table, indices), case.graph.constant(np.arange(70))
        case.add(op, case.graph.add(unpack, table), indices, *others)
    assert case.compare(isa, 2e-5)[1] == {"check_offsets", "pool_bags"}


def test_rowwise_bytes_are_the_references(isa):
    case = Case()
    for layout, width in itertools.product(LAYOUTS, (4, 20, 68)):
        x = noise(9, width)
        x[0], x[1, :2], x[2, 1], x[3, 0], x[4], x[5] = 3, (0, -0.0), np.nan, np.inf, x[4] * 1e5, x[5] * 1e-7
        x[1, 2:] = 1
        case.add(QuantizeRowwise(*layout), case.input(x))
        case.add(DequantizeRowwise(*layout), case.input(QuantizeRowwise(*layout).evaluate(x)))
    case.compare(isa, 0)


@pytest.mark.parametrize(
    ("indices", "offsets", "words"),
    [
        ([0, 4], [0], "index 4 is out of range for an axis of size 4"),
        ([-1, 0], [0], "index -1 is out of range"),
        ([0, 2**62], [0], "out of range"),
        *(([0, 1], offsets, "offsets must start at 0") for offsets in ([1], [0, 3], [0, 2, 1], [0, -1])),
    ],
)
def test_bad_indices_and_offsets_are_refused(best_isa, indices, offsets, words):
    case = Case()
    case.add(ops.EmbeddingBag(), case.weight(F32, 4, 3), case.input(np.array(indices)), case.input(np.array(offsets)))
    with pytest.raises(InputError, match=words):
        case.compare(best_isa, 0)


@pytest.mark.parametrize("word", ["byte", "4bit"])
def test_pytorchs_quantized_bags_run_as_one_kernel(word):
    pool, pack = (getattr(torch.ops.quantized, f"embedding_bag_{word}_{job}") for job in ("rowwise_offsets", "prepack"))

    def forward(m, ids, offsets, factors):
        pruned = pool(m.table, ids, offsets, pruned_weights=True, compressed_indices_mapping=m.mapping)
        plain = (ids, offsets) if word == "byte" else (ids.view(2, -1),)  # export takes a matrix in 4 bits only
        return pool(m.table, ids, offsets, per_sample_weights=factors), pool(m.table, *plain), pruned

    table = pack(torch.from_numpy(noise(9, 16)))
    net = module(forward, table=table, mapping=torch.tensor([0, -1, 1, 2, -1, 3, 4, 5, 6], dtype=torch.int32))
    inputs = torch.tensor([1, 8, 3, 4, 0, 3]), torch.tensor([0, 2, 2]), torch.from_numpy(noise(6))
    kernels = trace(check(net, *inputs), inputs).kernels
    assert (kernels.count("pool_bags"), kernels.count("take")) == (3, 1)  # of the mapping


def add_experts(case, form, rows, columns, depth):
    ends = np.sort(random.integers(0, rows + 1, 4)).astype(np.int32)[[0, 0, 1, 2, 3]]
    weight = case.input(noise(5, columns, depth) / 8) if form is None else case.weight(form, 5, columns, depth)
    case.add(ops.ExpertLinear(), case.input(noise(rows, depth)), weight, case.input(ends))


def test_experts_and_segments(isa):
    case = Case()
    for form, sizes in itertools.product(
        (F32, F16, BF16, None, SHIFTED, (4, "int8", 1, False)), ((3, 7, 5), (30, 70, 33))
    ):
        add_experts(case, form, *sizes)
    (
        add_experts(case, F32, 500, 17, 520),
        add_experts(case, (4, "uint8", 2, True), 9, 20, 32),
        add_experts(case, F32, 0, 3, 3),
    )
    for rows, depth, columns in ((1, 9, 1), (7, 40, 70)):
        operands = noise(rows, depth), noise(depth, columns), np.array([0, 3, 3, depth - 1])
        case.add(ops.SegmentMatMul(), *map(case.input, operands))
    assert {"experts", "segments"} <= case.compare(isa, 2e-5)[1]


def test_results_do_not_depend_on_the_threads(best_isa):
    case = Case()
    for form, batch in itertools.product((F32, INT8, SHIFTED), (3, 5, 9, 17)):
        case.recurrent(ops.Lstm(), form, 130, batch, sides=1, steps=8)
    for form in (BF16, SHIFTED):
        add_experts(case, form, 40, 200, 520)
    alone, together = (case.compare(best_isa, 1e-4, threads)[0] for threads in (1, 4))
    assert all(map(np.array_equal, alone, together))


def test_generated_cases():
    names = "lstm gru rnn embedding_bag expert_linear segment_matmul quantize_rowwise dequantize_rowwise"
    assert_conforms("xnnpack_like", names.split(), cases=2)
