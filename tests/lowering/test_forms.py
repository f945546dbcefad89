"""The forms in which a node is offered, and taking them back."""

import numpy as np
import pytest
from support.fake_backends import F32, backend, codes, graph_of, in_float, load, lower, lowered, reasons, steps

from delegate_sdk import PluginError, ops
from delegate_sdk.hooks import Decline, Limits, Qdq
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.passes import rule

SOFTMAX_PARTS = ("max", "sub", "exp", "sum", "div")


def refuse(graph):
    return Decline("out of registers")


def one_node(op, type_=None):
    graph = Graph()
    graph.outputs = [graph.add(op, graph.input("x", type_ or TensorType(F32, (2, 4))))]
    return graph


def quantized_layer():
    graph = Graph()
    weight = graph.constant(np.arange(-8, 8).reshape(4, 4), np.int8, Quantization(0.125))
    y = graph.add(ops.Linear(), graph.input("x", codes()), weight, graph.constant(np.ones(4, F32)), like=codes(0.1))
    graph.outputs = [graph.add(ops.OPS["relu"](), y, like=y.type)]
    return graph


def test_a_folded_node_is_offered_first_and_codes_cross_the_edge():
    program = lowered(quantized_layer(), backend(("linear", "relu", "quantize", "dequantize")))
    (step,) = program.describe()["steps"]
    assert step["ops"] == ["linear", "relu"]
    assert [(v["external_id"], v["dtype"]) for v in step["inputs"] + step["outputs"]] == [(0, "int8"), (1, "int8")]


def test_a_float_backend_gets_layer_and_clamp_between_one_dq_and_q():
    program = lowered(quantized_layer(), backend(partition=in_float("linear", "relu")), atol=1)
    assert steps(program) == [(None, "dequantize"), ("fake", "linear relu"), (None, "quantize")]
    names = [v["name"] for step in program.describe()["steps"] for v in step["outputs"]]
    assert len(set(names)) == 3 and names[-1] == "relu"


def test_qdq_hook_can_skip_either_form():
    everything = ("linear", "relu", "quantize", "dequantize")
    unfolded = backend(everything, qdq=lambda: Qdq(folded=False))
    assert steps(lowered(quantized_layer(), unfolded, atol=1)) == [("fake", "dequantize linear relu quantize")]
    only_folded = backend(partition=in_float(*everything), qdq=lambda: Qdq(explicit=False))
    assert steps(lowered(quantized_layer(), only_folded)) == [(None, "linear relu")]


def test_the_reason_is_the_backends_own_where_it_saw_only_the_float_form():
    program = lowered(graph_of("a = tanh x", type_=codes()), backend(["dequantize"], qdq=lambda: Qdq(folded=False)))
    assert steps(program) == [(None, "tanh")]
    assert reasons(program) == {("fake", "a"): "no kernel for tanh"}


@pytest.mark.parametrize(
    ("edge", "expected"),
    [
        ("inside", [("fake", "quantize tanh dequantize")]),
        ("outside", [(None, "quantize"), ("fake", "tanh"), (None, "dequantize")]),
    ],
)
def test_qdq_hook_chooses_the_side_of_the_edge(edge, expected):
    graph = Graph()
    x = graph.add(ops.Quantize(), graph.input("x", TensorType(F32, (2, 4))), like=codes())
    graph.outputs = [graph.add(ops.Dequantize(), graph.add(ops.OPS["tanh"](), x, like=codes(0.01)))]
    assert steps(lowered(graph, backend(("quantize", "tanh", "dequantize"), qdq=lambda: Qdq(edge=edge)))) == expected


def test_a_form_refused_late_reaches_the_next_backend_folded():
    first = backend(name="first", partition=in_float("linear", "relu"), serialize=refuse)
    program = lowered(quantized_layer(), first, backend(("linear", "relu"), "second"))
    assert steps(program) == [("second", "linear relu")]
    assert reasons(program) == {("first", "linear"): "out of registers", ("first", "relu"): "out of registers"}


def test_a_big_op_is_expanded_unless_a_later_backend_takes_it_whole():
    graph, parts = one_node(ops.Softmax(1)), backend(SOFTMAX_PARTS)
    assert steps(lowered(graph, parts)) == [("fake", "max sub exp sum div")]
    assert steps(lowered(graph, parts, backend(["softmax"], "second"))) == [("second", "softmax")]


def test_an_expansion_that_mostly_falls_to_the_host_is_taken_back():
    program = lowered(one_node(ops.Softmax(1)), backend(["exp"]))
    assert steps(program) == [(None, "softmax")]
    assert reasons(program) == {("fake", "softmax"): "no kernel for softmax"}


def test_a_half_precision_op_is_expanded_in_float32():
    graph = Graph()
    x = graph.input("x", TensorType(np.dtype("float16"), (4,)))
    graph.outputs = [graph.add(ops.RmsNorm(1e-5), x, graph.constant(np.ones(4, np.float16)))]
    fake = backend(("convert", "mul", "mean", "add", "rsqrt"))
    program = lower(graph, fake, strict=True)
    # 300 squared overflows float16.
    assert load(program, fake).run(np.full(4, 300, np.float16))[0].tolist() == [1, 1, 1, 1]


def test_another_backends_fused_op_is_offered_as_its_body():
    graph = graph_of("a = sigmoid x; b = mul a x")
    ops.fuse(graph, graph.nodes, "mylib::swish")
    assert steps(lowered(graph, backend(("sigmoid", "mul")))) == [("fake", "sigmoid mul")]


@rule("mul")
def to_silu(graph, node):
    gate = node.inputs[0].made_by("sigmoid")
    return gate and graph.add(ops.OPS["silu"](), gate.inputs[0])


def test_a_prepare_rule_leaves_nothing_that_it_bypassed():
    program = lowered(graph_of("a = sigmoid x; b = mul a x"), backend(["silu"], prepare=[to_silu]), strict=True)
    assert steps(program) == [("fake", "silu")] and not reasons(program)


@pytest.mark.parametrize("settings", [{}, {"takes": ["silu"], "optimize": refuse}], ids=["unclaimed", "refused"])
def test_a_prepared_form_that_is_not_compiled_leaves_no_trace(settings):
    program = lowered(graph_of("a = sigmoid x; b = mul a x"), backend(prepare=[to_silu], **settings))
    assert steps(program) == [(None, "sigmoid mul")]


def test_a_form_stays_when_what_it_bypassed_has_been_compiled_away():
    def serialize(graph):
        return Decline("no") if graph.nodes[0].op.name == "silu" else None

    graph = graph_of("a = sigmoid x; c = tanh a; b = mul a x", "b c")
    fake = backend(("sigmoid", "tanh", "silu"), prepare=[to_silu], serialize=serialize, limits=Limits(max_nodes=2))
    assert sorted(steps(lowered(graph, fake)), key=str) == [("fake", "sigmoid tanh"), (None, "silu")]


def test_prepare_rules_that_undo_each_other_end():
    swap = rule("add")(lambda graph, node: graph.add(node.op, *node.inputs[::-1]))
    graph = graph_of("a = add x y")
    assert steps(lowered(graph, backend(prepare=[swap]))) == [(None, "add")]


def test_a_faulty_prepare_rule_is_named():
    @rule("relu")
    def shrink(graph, node):
        return graph.add(ops.Reshape((8,)), node.inputs[0])

    with pytest.raises(PluginError, match=r"plugin fake, in its rule shrink on a, .*replaced a"):
        lower(graph_of("a = relu x"), backend(prepare=[shrink]))
