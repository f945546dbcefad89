"""Claims, regions, limits and late refusals."""

import random
import sys

import numpy as np
import pytest
from support.fake_backends import F32, backend, codes, graph_of, in_float, lower, lowered, reasons, steps

from delegate_sdk import ops
from delegate_sdk.hooks import Claim, Decline, Limits
from delegate_sdk.ir import Graph, TensorType, symbol
from delegate_sdk.lowering.pipeline import find_targets
from delegate_sdk.lowering.steps import delegate
from delegate_sdk.passes import rule


def claiming(*patterns):
    """A partition hook that claims each group of node names, when it is offered the group's first."""

    def partition(node, graph):
        by_name = {other.name: other for other in graph.nodes}
        found = [names for names in patterns if names[0] == node.name]
        return Claim([by_name[name] for name in found[0]], "pattern") if found else Decline("no pattern")

    return partition


def test_independent_nodes_share_a_region_and_a_host_node_splits_one():
    graph = graph_of("a = relu x; b = relu y; c = tanh a; d = add c b")
    assert steps(lowered(graph, backend(("relu", "add")))) == [("fake", "relu relu"), (None, "tanh"), ("fake", "add")]


def test_backends_take_turns_in_the_order_given():
    graph, first, second = graph_of("a = relu x; b = tanh a"), backend(["relu"], "first"), backend(("relu", "tanh"))
    assert steps(lowered(graph, first, second)) == [("first", "relu"), ("fake", "tanh")]
    assert steps(lowered(graph, second, first)) == [("fake", "relu tanh")]


def test_a_dequantize_goes_with_its_user_so_that_codes_cross_the_edge():
    graph = graph_of("a = relu x; b = tanh a")
    graph.outputs = [
        graph.add(ops.OPS["add"](), *graph.outputs, graph.add(ops.Dequantize(), graph.input("q", codes())))
    ]
    program = lowered(graph, backend(("relu", "add", "dequantize")))
    assert steps(program) == [("fake", "relu"), (None, "tanh"), ("fake", "dequantize add")]


def test_a_claim_becomes_one_fused_node_that_keeps_every_result_in_use():
    seen = []
    fake = backend(partition=claiming("ba"), optimize=lambda graph: seen.extend(graph.nodes))
    assert steps(lowered(graph_of("a = sigmoid x; b = mul a x", "a b"), fake)) == [("fake", "sigmoid mul")]
    assert [(node.op.kind, len(node.outputs)) for node in seen] == [("pattern", 2)]


def test_a_claim_with_a_path_around_it_is_declined():
    program = lowered(graph_of("a = relu x; b = tanh a; c = add a b"), backend(partition=claiming("ac")))
    assert steps(program) == [(None, "relu tanh add")]
    assert "a path leaves it and comes back at c" in reasons(program)["fake", "a"]


def test_of_two_claims_that_would_form_a_cycle_the_second_is_declined():
    graph = graph_of("a = relu x; b = tanh x; c = add b a; d = mul a b", "c d")
    program = lowered(graph, backend(partition=claiming("ad", "bc")))
    assert steps(program) == [(None, "tanh"), ("fake", "relu mul"), (None, "add")]


def test_a_claim_cannot_take_an_earlier_backends_region():
    program = lowered(graph_of("a = relu x; b = tanh a"), backend(["relu"], "first"), backend(partition=claiming("ba")))
    assert reasons(program)["fake", "b"] == "its pattern pattern holds a, which an earlier backend took"


@pytest.mark.parametrize("hook", ["optimize", "serialize"])
def test_a_region_refused_late_goes_to_the_next_backend_with_its_reason(hook):
    def refuse_mul(graph):
        return Decline("the tiler gave up") if "mul" in graph.nodes[0].op.labels else None

    picky = backend(name="picky", partition=claiming("a", "dc"), **{hook: refuse_mul})
    program = lowered(graph_of("a = relu x; b = tanh a; c = mul b b; d = exp c"), picky, backend(("mul", "exp")))
    assert steps(program) == [("picky", "relu"), (None, "tanh"), ("fake", "mul exp")]
    assert reasons(program)["picky", "c"] == reasons(program)["picky", "d"] == "the tiler gave up"


def test_regions_are_cut_to_the_node_and_input_limits():
    graph = graph_of("a = add x y; b = add a z; c = add b w")
    assert [ops for _, ops in steps(lowered(graph, backend(["add"], limits=Limits(max_nodes=2))))] == ["add add", "add"]
    assert [ops for _, ops in steps(lowered(graph, backend(["add"], limits=Limits(max_inputs=2))))] == ["add"] * 3
    program = lowered(graph, backend(["add"], limits=Limits(max_inputs=1)))
    assert reasons(program)["fake", "b"] == "it needs 2 inputs, and a region may have 1"


def test_a_shared_weight_counts_once_toward_the_constant_limit():
    graph = Graph()
    x, shared, large = (
        graph.input("x", TensorType(F32, (2, 4))),
        *(graph.constant(np.ones(s, F32)) for s in (4, (2, 4))),
    )
    for weight in (shared, shared, large):
        x = graph.add(ops.OPS["maximum"](), x, weight)
    graph.outputs = [x]
    program = lowered(graph, backend(["maximum"], limits=Limits(max_constant_bytes=16)))
    assert steps(program) == [("fake", "maximum maximum"), (None, "maximum")]
    assert list(reasons(program).values()) == ["it needs 32 bytes of constants, and a region may have 16"]


def test_small_and_dynamic_regions_are_declined_on_request():
    program = lower(graph_of("a = relu x"), backend(["relu"], limits=Limits(min_arithmetic=9)))
    assert reasons(program) == {("fake", "a"): "its region has 8 operations, and 9 are worth a call"}
    dynamic = graph_of("a = relu x", type_=TensorType(F32, (symbol("n", 1),)))
    assert "buckets" in reasons(lower(dynamic, backend(["relu"], limits=Limits(static_shapes=True))))["fake", "a"]


@rule("sub")
def sub_to_add(graph, node):
    return ops.elementwise(graph, "add", node.inputs[0], ops.elementwise(graph, "neg", node.inputs[1]))


@rule("abs")
def abs_of_neg(graph, node):
    inner = node.inputs[0].made_by("neg")
    return inner and ops.elementwise(graph, "maximum", inner.inputs[0], ops.elementwise(graph, "neg", inner.inputs[0]))


def erratic(name, rng, rules):
    def partition(node, graph):
        near = [*(v.producer for v in node.inputs if v.producer), *node.output.users]
        group = [node, *rng.sample(near, rng.randint(0, min(2, len(near))))]
        return rng.choice([True, True, Decline("no"), Claim(group, "group")])

    return backend(
        name=name,
        partition=partition,
        serialize=lambda: rng.choice([None, None, Decline("late")]),
        prepare=rules,
        limits=Limits(max_nodes=rng.choice([None, 1, 3]), max_inputs=rng.choice([None, 2])),
    )


@pytest.mark.parametrize("quantized", [False, True])
def test_any_mix_of_claims_forms_limits_and_refusals_keeps_the_results(quantized):
    for seed in range(40):
        rng, names, lines = random.Random(seed), ["x", "y"], []
        for index in range(14):
            op, arity = rng.choice([("relu", 1), ("neg", 1), ("abs", 1), ("tanh", 1), ("add", 2), ("sub", 2)])
            lines.append(f"v{index} = {op} {' '.join(rng.choices(names[-5:], k=arity))}")
            names.append(f"v{index}")
        graph = graph_of(";".join(lines), " ".join(names[-3:]), codes(0.125, 0) if quantized else None)
        rules = [] if quantized else [sub_to_add, abs_of_neg]  # they give floats
        backends = erratic("first", rng, rules), erratic("second", rng, rules)
        for step in lowered(graph, *backends).methods["forward"].variants[0].steps:
            assert step.outputs


def test_the_work_grows_linearly_with_nodes_and_partitions():
    def fuse_pairs(node, graph):
        user = graph.sole_user(node.output)
        pair = node.op.name == "add" and not node.output.quant and user
        return Claim([node, user], "pair") if pair else in_float("relu")(node)

    def calls_made(blocks):
        text = ";".join(f"a{i} = add v{i} v0; b{i} = relu a{i}; v{i + 1} = tanh b{i}" for i in range(blocks))
        graph, count = graph_of(text, type_=codes()), [0]
        targets = find_targets([backend(partition=fuse_pairs), backend(["tanh"], "second")], None)

        def tally(frame, event, argument):
            count[0] += 1

        sys.setprofile(tally)
        try:
            variant = delegate(graph, targets)
        finally:
            sys.setprofile(None)
        assert len(variant.steps) > 2 * blocks
        return count[0]

    assert calls_made(160) < 8.5 * calls_made(20)
