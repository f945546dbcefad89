"""The commands, on programs with branches, loops, sizes from data, random numbers and complex numbers."""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.ctrl_c import ctrl_c_after
from support.flow_graphs import F32, branch, masked, named, repeated, scanned

from delegate_sdk import ops
from delegate_sdk.ir import Graph, TensorType, dims, symbol
from delegate_sdk.ir.formulas import Derived
from delegate_sdk.ir.signature import GENERATOR, Guard, Signature, Tree
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.tools import timing
from delegate_sdk.tools.compare import baseline, tapping


def given(**arrays):
    np.savez("in.npz", *arrays.values())
    return "model.dlg", "in.npz"


def rows(report, *keys):
    return [tuple(layer[key] for key in keys) for layer in report["layers"]]


def test_inspect_nests_bodies_and_counts_a_scan_for_each_row(delegate, save):
    save(scanned(symbol("length", 1, 9)))
    report = delegate("inspect", "model.dlg", "--size", "length=5", "--json").data
    (variant,) = report["variants"]
    inner = {"control": 1, "bodies": {"true": [{"step": 1}], "false": [{"step": 2}]}}
    assert variant["outline"] == [{"control": 0, "bodies": {"body": [{"step": 0}, inner, {"step": 3}]}}]
    assert [(step["repeats"], step["arithmetic"]) for step in report["steps"][1:]] == [(5, 20)] * 3
    assert variant["delegated_share"] == pytest.approx(1 - 20 / variant["arithmetic"])
    out = delegate("inspect", "model.dlg").out
    assert "scan walk, for each row:" in out and "| branch pick, if false:" in out and "| | tanh" in out
    assert "Both sides of a branch are counted" in out and "A loop is counted" not in out
    assert "toy: no kernel for tanh\n    squash (tanh) in step 2" in out


def test_control_is_not_host_work(delegate, save):
    save(repeated(), backends=["xnnpack_like"])
    out = delegate("inspect", "model.dlg").out
    assert "100.0% of the arithmetic delegated" in out and "host" not in out and "It runs from C." in out
    assert "A loop is counted for one iteration" in out
    assert "It runs from C." in delegate("upgrade", "model.dlg").out
    assert "= 8 8 8 8" in delegate("run", *given(x=np.ones(4, F32), n=3)).out


def test_a_size_from_data_is_named_and_can_be_set(delegate, save):
    save(masked())
    out = delegate("inspect", "model.dlg").out
    assert "The size kept (at least 0, at most 4) follows from the data: the value of count." in out
    assert "It is counted at 4.\n  at net.py" in out
    assert delegate("inspect", "model.dlg", "--size", "kept=3", "--json").data["steps"][-1]["outputs"][0]["bytes"] == 12
    delegate("bench", "model.dlg", "--size", "kept=3").refused("follows from the data")


def test_example_sizes_meet_a_guard_on_a_derived_dimension(delegate):
    graph, n, scaled = Graph(), symbol("n", 1, 99), dims.Symbol("scaled", 0, 69)
    x = graph.input("x", TensorType(F32, (n, 1)))
    graph.outputs = [graph.add(ops.Expand((n, dims.symbol(*scaled))), x)]
    signature = positional_signature(graph)._replace(
        derived=(Derived(scaled, ("floor", ("mul", n, 0.7))),),
        guards=(Guard(dims.apply("le", 7, dims.symbol(*scaled)), "scaled >= 7"),),
    )
    lower_graphs({"forward": (graph, signature)}, {}, [], False).save("model.dlg")
    assert delegate("bench", "model.dlg", "--runs", "1", "--json").data["inputs"][0]["shape"] == [10, 1]
    assert "floor(mul(n, 0.7)). It is counted at 14." in delegate("inspect", "model.dlg", "--size", "n=20").out
    delegate("bench", "model.dlg", "--size", "n=9").refused("scaled >= 7")
    delegate("inspect", "model.dlg", "--size", "scaled=9").refused("follows from floor")


def test_compare_blames_a_node_in_a_loop_and_gives_its_worst_iteration(delegate, save):
    save(repeated(0.5), wrong="gain", nudge=0.01)
    call = ("compare", *given(x=np.full(4, 8, F32), n=5), "--lowering-option", "toy.wrong=gain")
    call += ("--lowering-option", "toy.nudge=0.01")
    report = delegate(*call, "--json").data
    assert [layer["node"] for layer in report["layers"] if layer["wrong"]] == ["gain"]
    first = report["first_wrong"]
    assert (first["runs"], first["iteration"], first["within"]) == (5, [4], ["repeat: body"])
    # The nudges add up to 0.01 * (1 + 1/2 + ... + 1/16), beside four results of 0.25.
    assert first["accumulated_snr_db"] == pytest.approx(20 * np.log10(0.5 / 0.019375), abs=0.01)
    assert "is gain (mul, step 2, on toy), from iteration 0." in delegate(*call).out


def test_compare_counts_iterations_of_the_loop_and_not_runs_of_the_branch(delegate, save):
    save(scanned(4), wrong="grow")
    x = np.float32([-1, -1, 1, -1])[:, None].repeat(4, 1)
    first = delegate("compare", *given(x=x), "--lowering-option", "toy.wrong=grow", "--json").data["first_wrong"]
    assert (first["node"], first["runs"], first["iteration"]) == ("grow", 1, [2])


def test_compare_lists_what_was_not_reached(delegate, save):
    save(branch(), wrong="grow")
    outcome = delegate("compare", *given(x=-np.ones(4, F32)), "--lowering-option", "toy.wrong=grow")
    assert outcome.status == 0 and "Not reached: step 1, in pick: true." in outcome.out


def test_a_wrong_layer_is_reported_though_the_call_then_fails(delegate, save):
    save(repeated(), wrong="next", nudge=-1)
    options = ("--lowering-option", "toy.wrong=next", "--lowering-option", "toy.nudge=-1")
    report = delegate("compare", *given(x=np.ones(4, F32), n=2), *options, "--limit", "iterations=9", "--json").data
    assert report["first_wrong"]["node"] == "next" and "limit of 9 iterations" in report["failure"]
    save(repeated())
    delegate("compare", *given(x=np.ones(4, F32), n=10), "--limit", "iterations=9").refused("--limit iterations=N")


@pytest.mark.parametrize(
    ("build", "inputs", "said"),
    [
        (branch, {}, "The branch pick has the condition true here, and false in other.dlg."),
        (masked, {}, "The size kept is 3 here, and 1 in other.dlg.\nSo output.0 has the shape [3] here, and [1] there"),
        (lambda shift=0: repeated(2, shift), {"n": 3}, "The loop repeat makes 3 iterations here, and 1 in other.dlg."),
    ],
)
def test_a_baseline_that_takes_another_course_is_said_to(delegate, save, build, inputs, said):
    save(build())
    save(build(), "same.dlg", backends=[])
    save(build(2), "other.dlg", backends=[])
    call = ("compare", *given(x=np.float32([3, 1, -4, 1]), **inputs), "--against")
    same = delegate(*call, "same.dlg", "--json")
    assert (same.status, same.data["differences"]) == (0, [])
    assert same.data["layers"][-1]["node"] in ("grow", "gain")
    other = delegate(*call, "other.dlg")
    assert other.status == 1 and said in other.out


def test_a_long_loop_is_compared_whole_in_bounded_memory(delegate, save, monkeypatch):
    save(repeated(1.001))
    save(repeated(1.002), "other.dlg", backends=[])
    alive, most, observed = weakref.WeakValueDictionary(), [], tapping.Observed

    def counted(step, graph, values, *rest):
        alive[len(most)] = values[graph.outputs[0]]
        most.append(len(alive))
        return observed(step, graph, values, *rest)

    monkeypatch.setattr(tapping, "Observed", counted)
    monkeypatch.setattr(baseline, "KEPT_BYTES", 100_000)
    report = delegate("compare", *given(x=np.ones(4, F32), n=80), "--against", "other.dlg", "--json").data
    assert ("gain", 80, [79]) in rows(report, "node", "runs", "iteration")
    assert max(most) < 60


def test_the_profile_sums_a_loop_and_the_trace_is_bounded(delegate, save, monkeypatch):
    monkeypatch.setattr(timing, "TRACED_STEPS", 10)
    save(repeated(), backends=[])
    call = ("bench", *given(x=np.ones(4, F32), n=30), "--runs", "2", "--trace", "trace.json")
    outcome = delegate(*call, "--json")
    profile = outcome.data["profile"]
    inside = [(step["within"], step["runs_per_call"]) for step in profile["steps"] if step["within"]]
    assert inside == [(["repeat: test"], 31), (["repeat: body"], 30)]
    assert [node["runs_per_call"] for node in profile["nodes"] if node["node"] == "gain"] == [30]
    assert sum(node["ms"] for node in profile["nodes"]) == pytest.approx(sum(step["ms"] for step in profile["steps"]))
    steps = [
        event["args"]
        for event in json.loads(Path("trace.json").read_text())["traceEvents"]
        if event.get("cat") == "step"
    ]
    assert len(steps) == 20 and {"within": ["repeat: body"], "run": 3} in steps and "first 10" in outcome.err
    assert "Not reached: step 2, in repeat: body." in delegate("bench", "model.dlg", "--runs", "1", "--profile").out


@pytest.mark.parametrize("command", ["run", "bench", "compare"])
def test_a_runaway_loop_ends_at_the_limit_or_at_ctrl_c(delegate, save, command):
    save(repeated(1))
    call = (command, *given(x=np.ones(4, F32), n=2**60), "--limit")
    delegate(*call, "iterations=5").refused("limit of 5 iterations")
    with ctrl_c_after(0.3):
        assert delegate(*call, "iterations=10000000") == (130, "", "delegate: interrupted\n")


def test_a_dump_names_the_body_of_each_step(tmp_path):
    lower_graphs({"forward": (graph := branch(), positional_signature(graph))}, {}, [], False, dump=tmp_path)
    files = sorted(tmp_path.iterdir())
    assert "true: graph(" in files[0].read_text() and files[-1].name.endswith("step2-host-in-pick-false.txt")


def test_the_seed_decides_random_numbers(delegate):
    graph = Graph()
    generator = graph.input(GENERATOR, TensorType(np.dtype("int64"), (2,)))
    noise = named(graph, "noise", ops.Random((4,)), generator)
    graph.outputs = [named(graph, "grow", "exp", noise), named(graph, "moved", "add", generator, [0, 1])]
    signature = Signature(Tree("dict"), 0, Tree("tensor"), (GENERATOR,), (GENERATOR,))
    state = {GENERATOR: np.zeros(2, np.int64)}
    lower_graphs({"forward": (graph, signature)}, state, find_targets(["toy"], None), False).save("model.dlg")
    want = np.exp(ops.Random((4,)).evaluate(np.int64([7, 0])))
    assert delegate("run", "model.dlg", "--seed", 7, "--json").data["outputs"][0]["first"] == pytest.approx(want)
    for against in ((), ("--against", "model.dlg")):
        outcome = delegate("compare", "model.dlg", "--seed", 7, *against)
        assert outcome.status == 0 and "with --seed 7. PyTorch's own would not match" in outcome.out
    assert delegate("bench", "model.dlg", "--seed", 7, "--runs", 1, "--profile").status == 0
    assert delegate("run", "model.dlg", "--seed", 2**64).status == 2
    assert "It draws random numbers" in delegate("inspect", "model.dlg").out


def test_complex_tensors_go_in_and_out(delegate):
    for path, factors in (("model.dlg", [1, -1]), ("other.dlg", [1, 1])):
        graph = Graph()
        graph.outputs = [named(graph, "conj", "mul", graph.input("z", TensorType(F32, (9, 2))), factors)]
        signature = Signature(Tree("dict", (Tree("complex"),), ("z",)), 1, Tree("complex"))
        lower_graphs({"forward": (graph, signature)}, {}, [], False).save(path)
    z = np.arange(9) * (3 + 4j)
    out = delegate("run", *given(z=z), "-o", "out.npy").out
    assert "complex64[9] = 0-0j 3-4j 6-8j" in out and "magnitudes from 0 to 40" in out
    np.testing.assert_array_equal(np.load("out.npy"), z.conj().astype(np.complex64), strict=True)
    assert delegate("run", *given(z=z), "--json").data["outputs"][0]["first"][1] == [3, -4]
    assert delegate("compare", *given(z=z), "--against", "other.dlg", "--json").data["outputs"][0]["max_error"] == 64
    delegate("run", *given(z=z.real)).refused("must be complex64", "astype")
    delegate("run", *given(z=z * 1e300)).refused("cannot hold")
    assert delegate("bench", "model.dlg", "--runs", 1, "--json").data["inputs"][0]["dtype"] == "complex64"
    assert "real and imaginary part: z, conj" in delegate("inspect", "model.dlg").out
