"""A refused region costs only the nodes at fault; delegate_link; and lowering a graph with no torch."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from support.fake_backends import F32, backend, graph_of, lowered, reasons, steps
from support.small_graphs import chain, floats

import delegate_sdk
from delegate_sdk import DelegateError, GraphError, PluginError, ops, passes, toolkit
from delegate_sdk.hooks import Decline, Limits, Payload, hookimpl
from delegate_sdk.ir import Graph, symbol

OPS = ("sin", "cos", "tanh", "add", "exp", "permute", "concat", "expand", "sum")


def long_chain(names):
    return graph_of("; ".join(f"v{i + 1} = {name} v{i}" for i, name in enumerate(names)))


def refusing(names_them, hook="serialize"):
    calls = []

    def answer(graph):
        calls.append(len(graph.nodes))
        if bad := [node for node in graph.nodes if "tanh" in node.op.labels]:
            return Decline("no table for it", nodes=bad[:1] * names_them)

    return backend(OPS, **{hook: answer}), calls


@pytest.mark.parametrize("hook", ["optimize", "serialize"])
@pytest.mark.parametrize("names_them", [False, True])
@pytest.mark.parametrize("bad", [(0,), (39,), (17,), (5, 6, 30)])
def test_one_bad_node_costs_one_node(bad, names_them, hook):
    chip, calls = refusing(names_them, hook)
    program = lowered(long_chain("tanh" if i in bad else "sin" for i in range(40)), chip)
    assert reasons(program) == {("fake", f"v{i + 1}"): "no table for it" for i in bad}
    owners = [owner for owner, _ in steps(program)]
    assert ("fake", "fake") not in itertools.pairwise(owners)
    assert len(calls) <= (3 if names_them else 15) * len(bad)


def test_a_backend_that_refuses_everything_compiles_each_node_once_more():
    chip, calls = refusing(names_them=False)
    assert steps(lowered(long_chain(["tanh"] * 20), chip)) == [(None, " ".join(["tanh"] * 20))]
    assert calls == [20, *[1] * 20]


def test_a_named_node_is_found_after_the_backend_has_rewritten_it():
    @passes.rule("tanh")
    def spell_out(graph, node):
        return ops.elementwise(graph, "div", *(ops.elementwise(graph, f, *node.inputs) for f in ("sinh", "cosh")))

    def optimize(graph):
        passes.rewrite(graph, [spell_out])

    def serialize(graph):
        return next((Decline("no cosh", nodes=[node]) for node in graph.nodes if node.op.name == "cosh"), None)

    chip = backend(OPS, optimize=optimize, serialize=serialize)
    program = lowered(graph_of("a = sin x; b = tanh a; c = cos a; d = add b c"), chip)
    assert steps(program) == [("fake", "sin cos"), (None, "tanh"), ("fake", "add")]


def test_a_piece_must_still_be_worth_a_call():
    chip, _ = refusing(names_them=False)
    chip.delegate_backend = backend(limits=Limits(min_arithmetic=20)).delegate_backend
    program = lowered(long_chain(["sin", "tanh", "sin", "cos", "sin"]), chip)
    assert steps(program) == [(None, "sin tanh"), ("fake", "sin cos sin")]


def test_a_region_over_the_memory_limit_is_cut():
    """A long skip connection keeps a tensor alive beside two others, unless the host holds it."""
    graph, turn = Graph(), ops.Permute((1, 0))
    y = skip = ops.elementwise(graph, "sin", graph.input("x", floats(16, 16)))
    for _ in range(4):
        y = graph.add(ops.CumSum(0), graph.add(turn, y))
    graph.outputs = [ops.elementwise(graph, "add", y, skip)]
    assert toolkit.plan_memory(graph).size == 3072
    program = lowered(graph, backend((*OPS, "cumsum"), limits=Limits(max_working_bytes=2048)), atol=1e-3)
    assert [owner for owner, _ in steps(program)] in (["fake"] * 2, ["fake"] * 3)
    assert max(toolkit.plan_memory(region).size for region, _ in program.payloads("fake")) == 2048


def test_a_node_over_the_memory_limit_is_declined_alone():
    graph = chain(floats(4), ops.OPS["sin"](), ops.Expand((100, 4)), ops.OPS["sum"]((0,)), ops.OPS["cos"]())
    program = lowered(graph, backend(OPS, limits=Limits(max_working_bytes=1000)))
    assert steps(program) == [("fake", "sin"), (None, "expand sum"), ("fake", "cos")]
    assert set(reasons(program).values()) == {"it needs 1616 bytes of working memory, and a region may have 1000"}
    unbounded = delegate_sdk.lower(
        chain(floats(symbol("n")), ops.OPS["sin"]()), [backend(OPS, limits=Limits(max_working_bytes=1000))]
    )
    assert "has no upper bound" in reasons(unbounded)["fake", "sin"]


def sharing_methods():
    weight, methods = np.random.default_rng(0).standard_normal((64, 64), F32), {}
    for name, rows in (("prefill", 8), ("decode", 1)):
        graph = methods[name] = Graph()
        x = graph.input("x", floats(rows, 64))
        graph.outputs = [graph.add(ops.Linear(), x, graph.constant(weight), graph.constant(weight[0]))]
    return methods


def linking(link, **hooks):
    chip = backend(["linear"], **hooks)
    chip.delegate_link = hookimpl(link)
    return chip


def test_linking_lets_methods_share_compiled_weights(tmp_path):
    def link(regions):
        assert [(region.method, region.payload.data) for region in regions] == [("prefill", b"own"), ("decode", b"own")]
        packed = regions[0].graph.nodes[0].inputs[1].data.T.copy()
        return [Payload(region.method.encode(), blobs={"weights": packed}, keep_graph=False) for region in regions]

    chip = linking(link, serialize=lambda: Payload(b"own", keep_graph=False))
    program = delegate_sdk.lower(sharing_methods(), [chip])
    program.save(tmp_path / "model.dlg")
    assert (tmp_path / "model.dlg").stat().st_size < 1.5 * 64 * 64 * 4
    assert [program.payloads("fake", method)[0][1].data for method in ("prefill", "decode")] == [b"prefill", b"decode"]


@pytest.mark.parametrize("answer", [[Payload()], [b"", b""], [Payload(keep_graph=False)] * 2, Payload()])
def test_a_wrong_answer_from_linking_is_the_plugins_fault(answer):
    with pytest.raises(PluginError, match="in delegate_link, gave a wrong answer"):
        delegate_sdk.lower(sharing_methods(), [linking(lambda: answer)])


def test_a_graph_is_lowered_saved_and_run_without_torch(tmp_path):
    script = """if True:
        import sys, numpy as np
        sys.modules["torch"] = None
        import delegate_sdk
        from delegate_sdk import ir, ops
        graph = ir.Graph()
        x = graph.input("x", ir.TensorType(np.dtype("float32"), (ir.symbol("n", 1, 8),)))
        graph.outputs = [ops.elementwise(graph, "mul", x, 2)]
        delegate_sdk.lower(graph, ["xnnpack_like"], strict=True).save("model.dlg")
        print(delegate_sdk.load("model.dlg").run(np.ones(3, "float32")), len(graph.nodes))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "(array([2., 2., 2.], dtype=float32),) 1\n"


def test_a_graph_that_cannot_run_is_refused():
    with pytest.raises(GraphError, match="has no outputs"):
        delegate_sdk.lower(Graph())
    with pytest.raises(GraphError, match="no input of forward gives the dimension n"):
        delegate_sdk.lower(chain(floats(1), ops.Expand((symbol("n"),))))
    with pytest.raises(DelegateError, match="cannot hold exported programs too"):
        delegate_sdk.lower({"a": chain(floats(1)), "b": None})
