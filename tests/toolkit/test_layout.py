"""channels_last, pooling_of, plan_memory and size_tree."""

import itertools
import operator
import random

import numpy as np
import pytest
from support.small_graphs import F32, chain, coded, floats, linear, samples

from delegate_sdk import GraphError, ops, toolkit
from delegate_sdk.ir import Graph, dims, symbol
from delegate_sdk.testing.cases import families
from delegate_sdk.toolkit import layout

rng = np.random.default_rng(0)
SHAPE = (2, 4, 4, 4)  # any order of the last three axes fits, so only the numbers can tell


def conv(graph, x):
    weight, bias = (graph.constant(rng.standard_normal(shape) / 2, F32) for shape in ((4, 4, 1, 1), 4))
    return graph.add(ops.Conv((1, 1), (0, 0), (0, 0), (1, 1)), x, weight, bias)


def pointwise(graph, name, *operands):
    return ops.elementwise(graph, name, *operands)


def permutes(graph):
    return sum(node.op.name == "permute" for node in graph.nodes)


def checked(graph, inputs=None):
    new, inputs = toolkit.channels_last(graph), inputs or samples(graph, rng)
    new.verify()
    assert [x.type for x in (*new.inputs, *new.outputs)] == [x.type for x in (*graph.inputs, *graph.outputs)]
    for got, want in zip(ops.interpreter(new)(*inputs), ops.interpreter(graph)(*inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4)
    return new


def gated(g, x):
    y = conv(g, x)
    return pointwise(g, "add", x, pointwise(g, "mul", y, conv(g, ops.reduce(g, "mean", y, (2, 3)))))


def classified(g, x):
    return linear(g, rng, g.add(ops.Reshape((2, 64)), conv(g, x)), 3)


NETWORKS = {
    "chain": (lambda g, x: conv(g, pointwise(g, "relu", conv(g, x))), 2),
    "gate and residual": (gated, 2),
    "per channel": (lambda g, x: conv(g, pointwise(g, "mul", conv(g, x), g.input("s", floats(4, 1, 1)))), 2),
    "views": (lambda g, x: conv(g, g.add(ops.Slice(1, 2, 4), g.add(ops.Concat(1), conv(g, x), conv(g, x)))), 2),
    "already last": (lambda g, x: g.add(ops.Permute((0, 2, 3, 1)), conv(g, g.add(ops.Permute((0, 3, 1, 2)), x))), 0),
    "pooled": (lambda g, x: g.add(ops.AdaptiveAvgPool((1, 1)), conv(g, x)), 1),
    "flattened": (classified, 1),
    "other inputs": (lambda g, x: conv(g, pointwise(g, "add", x, g.input("y", x.type))), 2),
    "no image ops": (lambda g, x: pointwise(g, "relu", x), 0),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_few_permutes_are_left(name):
    graph, (build, count) = Graph(), NETWORKS[name]
    graph.outputs = [build(graph, graph.input("x", floats(*SHAPE)))]
    assert permutes(checked(graph)) == count


def test_outputs_stay_apart_where_permutes_cancel():
    graph, turn = Graph(), ops.Permute((0, 1, 3, 2))
    y = conv(graph, x := graph.input("x", floats(2, 4, 1, 1)))
    graph.outputs = [y, graph.add(turn, y), graph.add(turn, x)]
    new = checked(graph)
    assert len({*new.inputs, *new.outputs}) == 4


def test_a_fused_layer_keeps_its_parts_and_absorbs_a_flatten():
    graph = Graph()
    y = pointwise(graph, "relu", first := conv(graph, graph.input("x", floats(*SHAPE))))
    z = linear(graph, rng, graph.add(ops.Reshape((2, 64)), y), 3)
    graph.outputs = [pointwise(graph, "relu", z)]
    for nodes in ([first.producer, y.producer], [z.producer, graph.outputs[0].producer]):
        ops.fuse(graph, nodes, "own")
    parts = [[core.op.name for core in toolkit.core_nodes(node)] for node in checked(graph).nodes]
    assert parts == [["permute"], ["conv", "relu"], ["reshape"], ["linear", "relu"]]


@pytest.mark.parametrize("seed", range(60))
def test_no_choice_of_layouts_leaves_fewer(seed):
    chooser, graph = random.Random(seed), Graph()
    values = [graph.input(name, floats(*SHAPE)) for name in "xy"]
    for _ in range(9):
        a, b = chooser.choices(values, k=2)
        makers = lambda: conv(graph, a), lambda: pointwise(graph, "add", a, b), lambda: graph.add(ops.Softmax(1), a)  # noqa: B023
        values.append(chooser.choice(makers)())
    graph.outputs = [value for value in values[2:] if not value.users]
    wanted = {node for node in graph.nodes if node.op.name == "conv"}
    free = [node for node in graph.nodes if node not in wanted]
    choices = (set(some) for count in range(len(free) + 1) for some in itertools.combinations(free, count))
    assert permutes(checked(graph)) == min(
        permutes(layout._Rewriter(graph, wanted, wanted | c).result) for c in choices
    )


@pytest.mark.parametrize(
    "family",
    [f for f in families(True, True) if f.name.startswith("conv") and f.scheme.name in ("float32", "static int8")],
    ids=lambda family: f"{family.name} {family.scheme.name}",
)
def test_generated_graphs_keep_their_results(family):
    assert [checked(case.graph, case.calls[0]) for case in family.cases(6, 0)]


POOLS = [
    (ops.MaxPool((3, 3), (2, 2), (1, 1), (1, 1)), ("max", (3, 3), (2, 2), (1, 1), (0, 1), (1, 1), 9)),
    (ops.MaxPool((3, 3), (2, 2), (0, 0), (1, 1)), ("max", (3, 3), (2, 2), (0, 0), (-1, 0), (1, 1), 9)),
    (ops.AvgPool((2, 2), (2, 2), (0, 0), (1, 1), divisor=3), ("average", (2, 2), (2, 2), (0, 0), (0, -1), (1, 1), 3)),
    (ops.AdaptiveAvgPool((2, 3)), ("average", (4, 3), (4, 3), (0, 0), (0, 0), (1, 1), 12)),
    (ops.OPS["mean"]((2, 3)), ("average", (8, 9), (1, 1), (0, 0), (0, 0), (1, 1), 72)),
    (ops.OPS["max"]((3,)), ("max", (1, 9), (1, 1), (0, 0), (0, 0), (1, 1), 9)),
    (ops.AdaptiveAvgPool((3, 3)), None),
    (ops.OPS["mean"]((1,)), None),
    (ops.OPS["relu"](), None),
]


@pytest.mark.parametrize(("op", "form"), POOLS, ids=str)
def test_pools_have_one_form(op, form):
    assert toolkit.pooling_of(chain(floats(1, 2, 8, 9), op).nodes[0]) == form


def test_a_divisor_that_varies_is_an_array():
    (node,) = chain(floats(1, 1, 3), ops.AvgPool((3,), (1,), (1,), (1,), count_padding=False)).nodes
    assert toolkit.pooling_of(node).divisor.tolist() == [2, 3, 2]


def run_in_place(graph, plan, inputs):
    """With every value at its offset in one block. As on a chip, only an elementwise op may overlap its operand."""
    memory = np.zeros(plan.size, np.uint8)
    views = {x: memory[at : at + x.type.nbytes].view(x.dtype).reshape(x.shape) for x, at in plan.offsets.items()}
    for value, array in zip(graph.inputs, inputs, strict=True):
        views[value][...] = array
    for node in graph.nodes:
        operands = [x.data if x.is_constant else views[x] for x in node.inputs]
        for value, result in zip(node.outputs, node.op.kernel(node)(*operands), strict=True):
            if not node.op.elementwise and node.op.name != "reshape":
                assert not any(np.shares_memory(views[value], x) for x in operands)
            views[value][...] = result
    return [views[value] for value in graph.outputs]


@pytest.mark.parametrize(
    "family",
    [f for f in families(True, True) if "+" in f.name and f.scheme.name in ("float32", "static int8")],
    ids=lambda family: f"{family.name} {family.scheme.name}",
)
def test_a_memory_plan_overwrites_nothing_that_is_needed(family):
    for case in family.cases(6, 0):
        plan = toolkit.plan_memory(case.graph, 32)
        assert not any(offset % 32 for offset in plan.offsets.values())
        results = run_in_place(case.graph, plan, case.calls[0])
        for got, want in zip(results, ops.interpreter(case.graph)(*case.calls[0]), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-4)


def test_memory_is_shared():
    relu, turn = ops.OPS["relu"](), ops.Permute((1, 0))
    graph = chain(floats(10, 10), relu, turn, ops.Reshape((5, 20)), relu, turn, turn, relu)
    assert toolkit.plan_memory(graph).size == 800
    assert toolkit.plan_memory(graph, 64).size == 2 * 448
    assert toolkit.plan_memory(chain(floats(100), relu, relu)).size == 400
    assert toolkit.plan_memory(chain(floats(100), relu, relu), in_place=lambda node: False).size == 800
    assert toolkit.plan_memory(chain(floats(100), relu, relu), edges=False).size == 400
    assert toolkit.plan_memory(chain(coded(1, 0, 32), (ops.Reshape((2, 16)), coded(2)))).size == 64


def test_a_size_that_varies_counts_at_its_bound():
    assert toolkit.plan_memory(chain(floats(symbol("n", 1, 8)))).size == 32
    with pytest.raises(GraphError, match="no upper bound"):
        toolkit.plan_memory(chain(floats(symbol("n"))))


def test_a_size_tree_evaluates_to_the_size():
    def evaluate(tree):
        if not isinstance(tree, tuple):
            return sizes.get(tree, tree)
        return {"min": min, "max": max}.get(tree[0], getattr(operator, tree[0], None))(*map(evaluate, tree[1:]))

    n, m, sizes = symbol("n", 1, 9), symbol("m"), {"n": 7, "m": 12}
    for size in (5, n, 3 * n * m - 2, (n + 1) // 2 + m % n, dims.minimum(n, m), dims.apply("le", m, n)):
        assert evaluate(toolkit.size_tree(size)) == dims.substitute(size, sizes)
    assert (toolkit.size_bounds(2 * n + 1), toolkit.size_bounds(m)) == ((3, 19), (0, np.inf))
