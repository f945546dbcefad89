import numpy as np
import pytest
from support.small_graphs import (
    F16,
    F32,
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

from delegate_sdk import DelegateError, ops
from delegate_sdk.ir import Graph, Quantization, symbol
from delegate_sdk.passes import CostModel, SplitPolicy, parallelize
from delegate_sdk.passes.splitting import chunk_sizes

RELU = ops.OPS["relu"]()


def conv(graph, rng, groups):
    x, bias = graph.input("x", coded(0.1, 3, 7, 14, 5, 5)), graph.constant(rng.standard_normal(28), F32)
    op = ops.Conv((1, 2), (1, 0), (1, 1), (1, 1), groups)
    return graph.add(op, x, weight(graph, rng, 28, 14 // groups, 3, 3, quantized=True), bias, like=coded(0.2, -1))


def whole_numbers(op, *shapes):
    """Scale 1, so that float sums are exact in any order."""
    return lambda graph, rng: graph.add(op, *(graph.input("x", coded(1.0, 0, *shape)) for shape in shapes))


def recode(op, source, target=None):
    return lambda graph, rng: graph.add(op, graph.input("x", source), like=target)


ROWS, COLUMNS = np.linspace(0.1, 0.2, 7, dtype=F32)[:, None], np.linspace(0.1, 0.2, 11, dtype=F32)[None]
NODES = {
    "linear": lambda graph, rng: linear(graph, rng, graph.input("x", coded(0.1, 3, 7, 9)), 11, coded(0.2, 1)),
    "linear of rank 3": lambda graph, rng: linear(graph, rng, graph.input("x", coded(0.1, 3, 7, 2, 9)), 11),
    "conv": lambda graph, rng: conv(graph, rng, 1),
    "grouped conv": lambda graph, rng: conv(graph, rng, 7),
    "matmul": whole_numbers(ops.MatMul(), (7, 7), (7, 7)),
    "matmul with a shared right side": whole_numbers(ops.MatMul(), (7, 7, 7), (7, 7)),
    "matmul with a shared left side": whole_numbers(ops.MatMul(), (7, 7), (7, 7, 7)),
    "batched matmul": whole_numbers(ops.MatMul(), (7, 1, 3, 4), (11, 4, 2)),
    "broadcast": whole_numbers(ops.OPS["sub"](), (7, 1, 2), (11, 2)),
    "quantize": recode(ops.Quantize(), floats(7, 11), coded(COLUMNS, np.arange(11))),
    "dequantize": recode(ops.Dequantize(F16), coded(ROWS, 1, 7, 11)),
    "rescale": recode(ops.Rescale(), coded(ROWS, 1, 7, 11), coded(COLUMNS)),
    "groups of scales": recode(ops.Dequantize(), coded(ROWS * COLUMNS, 1, 7, 44)),
    "convert": recode(ops.Convert(F16), floats(7, 11)),
}


def split(graph, **policy):
    inputs = samples(graph, np.random.default_rng(1))
    before = evaluate(graph, *inputs)
    parallelize(graph, SplitPolicy(**{"cores": 12, **policy}))
    assert_same_bits(evaluate(graph, *inputs), before)
    return names(graph)


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("kind", ["data", "model"])
@pytest.mark.parametrize("build", NODES.values(), ids=NODES)
def test_each_op_splits_either_way_without_changing_a_bit(build, kind, count):
    graph = Graph()
    graph.outputs = [build(graph, np.random.default_rng(0))]
    (node,) = graph.nodes
    assert split(graph, overrides={node.name: (kind, count)}).count(node.op.name) == count
    last = node.output.type.rank - 1
    assert graph.nodes[-1].op == ops.Concat(0 if kind == "data" else last if node.op.name == "linear" else 1)


@pytest.mark.parametrize(
    ("size", "count", "unit", "expected"),
    [
        (190, 3, 1, [64, 63, 63]),
        (140, 3, 64, [64, 64, 12]),
        (129, 2, 64, [128, 1]),
        (2, 3, 1, None),
        (128, 3, 64, None),
    ],
)
def test_chunk_sizes(size, count, unit, expected):
    assert chunk_sizes(size, count, unit) == expected


def tower(rows, depth, width):
    graph = Graph()
    y = linear(graph, np.random.default_rng(0), graph.input("x", coded(0.1, 3, rows, depth)), width, coded(0.2))
    graph.outputs = [graph.add(ops.Rescale(), graph.add(RELU, y, like=y.type), like=coded(0.15, -1))]
    return graph


def test_followers_mirror_an_aligned_split_with_no_concat_in_between():
    graph = tower(8, 3, 140)
    found = split(graph, alignment=64, overrides={"linear": ("model", 3)})
    assert [found.count(name) for name in ("linear", "relu", "rescale", "concat")] == [3, 3, 3, 1]
    assert [part.shape[1] for part in graph.nodes[-1].inputs] == [64, 64, 12]
    assert all(node.inputs[0].is_constant for node in graph.nodes if node.op.name == "slice")


def test_a_split_value_that_is_also_an_output_is_joined_too():
    graph = tower(8, 3, 40)
    graph.outputs = [node.output for node in graph.nodes]
    assert split(graph, chunks=3).count("concat") == 3


def test_weight_codes_outside_their_stated_range_survive():
    graph = Graph()
    matrix = graph.constant(np.full((4, 3), -128), I8, Quantization(ROWS[:4], 0, -127, 127))
    graph.outputs = [
        graph.add(ops.Linear(), graph.input("x", coded(0.1, 0, 1, 3)), matrix, graph.constant([0] * 4, F32))
    ]
    assert split(graph, chunks=2).count("linear") == 2


@pytest.mark.parametrize("shape", [(), (2,), (2, 2, 100), (0, 100)])
def test_a_node_too_small_or_of_too_low_a_rank_stays_whole(shape):
    assert split(chain(floats(*shape), RELU), chunks=3) == ["relu"]


def test_a_dynamic_node_stays_whole():
    graph = chain(floats(symbol("n"), 8), RELU)
    parallelize(graph, SplitPolicy(cores=2, chunks=2))
    assert names(graph) == ["relu"]


def test_the_cost_model_splits_only_where_it_pays():
    assert split(tower(1, 64, 64)).count("linear") == 1
    assert split(tower(64, 512, 512), cores=1).count("linear") == 1
    assert split(tower(64, 512, 512), cores=4).count("linear") == 4
    assert split(tower(64, 512, 512), cost=CostModel(launch_seconds=1)).count("linear") == 1


@pytest.mark.parametrize(("rows", "width", "axis"), [(8, 2048, 1), (2048, 8, 0)])
def test_the_cost_model_divides_the_larger_operand(rows, width, axis):
    graph = tower(rows, 256, width)
    split(graph, cores=2)
    assert graph.nodes[-1].op == ops.Concat(axis)


def test_an_override_wins_and_one_that_cannot_be_met_is_an_error():
    found = split(tower(8, 3, 40), chunks=2, overrides={"relu": 1, "rescale": ("data", 4)})
    assert [found.count(name) for name in ("linear", "relu", "rescale")] == [2, 1, 4]
    with pytest.raises(DelegateError, match=r"linear .* cannot be split as \('data', 9\)"):
        split(tower(8, 3, 40), overrides={"linear": ("data", 9)})


@pytest.mark.parametrize(
    "bad", [{"cores": 0}, {"chunks": 0}, {"alignment": -1}, {"overrides": {"a": ("rows", 2)}}], ids=str
)
def test_a_senseless_policy_is_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        SplitPolicy(**{"cores": 2, **bad})
