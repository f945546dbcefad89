"""inspect, compare and bench, on graphs built by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from delegate_sdk import ops
from delegate_sdk.hooks import Span, Tolerance
from delegate_sdk.ir import Graph, Source, TensorType, Value, symbol
from delegate_sdk.tools import timing
from delegate_sdk.tools.compare.measures import error, within


def test_inspect_counts_arithmetic_and_bytes_and_gives_reasons(delegate, save, mlp):
    save(mlp(symbol("batch", 1, 64)))
    report = delegate("inspect", "model.dlg", "--size", "batch=4", "--json").data
    linear, pointwise = 2 * 4 * 8 * 8, 4 * 8
    assert [(step["backend"], step["arithmetic"]) for step in report["steps"]] == [
        ("toy", 3 * (linear + pointwise)),
        (None, pointwise),
        ("toy", linear),
    ]
    assert report["variants"][0]["delegated_share"] == pytest.approx(1 - pointwise / (4 * (linear + pointwise)))
    assert {edge["bytes"] for step in report["steps"] for edge in step["inputs"] + step["outputs"]} == {4 * 8 * 4}
    out = delegate("inspect", "model.dlg").out
    assert "counted at batch=1" in out
    assert "toy: no kernel for tanh\n    squash (tanh) in step 1, at net.py:16: x = self.squash(x)" in out
    delegate("inspect", "model.dlg", "--size", "batch=65").refused("from 1 to 64")
    delegate("inspect", "model.dlg", "--size", "length=2").refused("length", "batch")


FUSSY = """
from delegate_sdk.hooks import Backend, Decline, hookimpl

@hookimpl
def delegate_backend():
    return Backend("fussy", "1")

@hookimpl
def delegate_partition(node):
    made = node.output
    return Decline(f"no kernel for {node.op.name}" if made.dtype == "float32" else f"{made.name} is {made.type}")

@hookimpl
def delegate_serialize(graph):
    return b""
"""


def test_inspect_gives_each_cause_once_whichever_values_the_reasons_name(delegate, install, save):
    install("fussy", FUSSY)
    graph = Graph()
    for size, (dtype, names) in enumerate(
        [
            ("float32", ["tanh", "sin", "tanh_1"]),  # as export names them
            ("float16", ["cos", *(f"cos_{index}" for index in range(1, 40))]),
            ("float16", ["exp", "log", "erf", "tan", "sinh", "cosh"]),
            ("float64", ["sqrt"]),
        ],
        1,
    ):
        x = graph.input(f"x{size}", TensorType(np.dtype(dtype), (size,)))
        for name in names:
            with graph.deriving(name, [Source(name)]):
                x = graph.add(ops.OPS[name.partition("_")[0]](), x)
        graph.outputs = [*graph.outputs, x]
    save(graph, backends=["fussy"])
    causes = delegate("inspect", "model.dlg", "--json").data["variants"][0]["causes"]
    assert [(cause["reasons"][0]["reason"], len(cause["nodes"]), cause["arithmetic"]) for cause in causes] == [
        ("... is float16[...]", 46, 40 * 2 + 6 * 3),
        ("sqrt is float64[4]", 1, 4),
        ("no kernel for tanh", 2, 2),
        ("no kernel for sin", 1, 1),
    ]
    out = delegate("inspect", "model.dlg").out
    assert (
        "46 nodes, with 93.3% of the arithmetic\n  fussy: ... is float16[...]\n    cos (cos) in step 0, and 39" in out
    )
    assert out.count("fussy:") == 4 and "and 2 other nodes" in out


def test_inspect_counts_an_opaque_steps_arithmetic_as_it_was_lowered(delegate, save, mlp):
    variants = []
    for opaque in (False, True):
        save(mlp(), opaque=opaque)
        variants += delegate("inspect", "model.dlg", "--json").data["variants"]
    assert variants[1]["uncounted_steps"] == []
    assert variants[1]["delegated_share"] == variants[0]["delegated_share"] > 0.5


def test_inspect_does_not_guess_the_arithmetic_that_format_1_did_not_record(delegate):
    old = str(Path(__file__).parents[1] / "format/golden/format1-vendor.dlg")
    assert delegate("inspect", old, "--json").data["variants"][0]["uncounted_steps"] == [0]
    assert "at least 0.0%" in delegate("inspect", old, "--html", "page.html").out


def test_names_cannot_steer_the_terminal(delegate, save):
    graph = Graph()
    graph.outputs = [graph.add(ops.OPS["tanh"](), graph.input("\x1b[2J", TensorType(np.dtype("float32"), (2,))))]
    save(graph)
    out = delegate("inspect", "model.dlg").out
    assert "\x1b" not in out and "\\x1b[2J" in out


@pytest.mark.parametrize("batch", [2, symbol("batch", 1, 4)], ids=str)
def test_compare_blames_only_the_layer_that_makes_the_error(delegate, save, mlp, x, batch):
    save(mlp(batch), wrong="act1")
    arguments = ("compare", "model.dlg", "x.npy", "--lowering-option", "toy.wrong=act1")
    outcome = delegate(*arguments, "--json")
    layers = outcome.data["layers"]
    assert outcome.status == 1
    assert [(layer["node"], layer["op"], layer["wrong"]) for layer in layers] == [
        ("act0", "linear+relu", False),
        ("act1", "linear+relu", True),
        ("act2", "linear+relu", False),
        ("head", "linear", False),
    ]
    assert layers[1]["snr_db"] == pytest.approx(40, abs=0.01)  # 1% off
    assert layers[2]["snr_db"] == "inf" and layers[2]["accumulated_snr_db"] < 60
    assert "is act1 (linear+relu, step 0, on toy).\n  at net.py:12" in delegate(*arguments).out


def test_compare_passes_a_right_delegate(delegate, save, mlp, x):
    save(mlp())
    outcome = delegate("compare", "model.dlg", "x.npy")
    assert outcome.status == 0 and "Every layer" in outcome.out


def test_a_fault_that_hides_from_taps_is_caught_at_the_edge(delegate, save, mlp, x):
    save(mlp(), wrong="act1", shy=True)
    options = ("--lowering-option", "toy.wrong=act1", "--lowering-option", "toy.shy=true")
    report = delegate("compare", "model.dlg", "x.npy", *options, "--json").data
    assert (report["first_wrong"]["node"], report["first_wrong"]["op"]) == ("act2", "(whole step)")
    assert "results change" in report["edges_only"][0]["reason"]


def test_an_opaque_payload_is_compared_at_its_edges(delegate, save, mlp, x):
    save(mlp(), wrong="head", opaque=True)
    save(mlp(), "host.dlg", backends=[])
    delegate("compare", "model.dlg", "x.npy").refused("opaque", "--against")
    report = delegate("compare", "model.dlg", "x.npy", "--against", "host.dlg", "--min-snr", "60", "--json").data
    assert [(layer["node"], layer["wrong"]) for layer in report["layers"]] == [
        ("act2", False),
        ("squash", False),
        ("head", True),
    ]


def test_layers_are_matched_across_layouts_even_when_all_sizes_are_equal(delegate, save):
    for path, turned in (("first.dlg", False), ("last.dlg", True)):
        graph = Graph()
        x = graph.input("x", TensorType(np.dtype("float32"), (1, 3, 3, 3)))
        y = graph.add(ops.Permute((0, 2, 3, 1)), x) if turned else x
        with graph.deriving("pool", [Source("pool")]):
            y = graph.add(ops.Softmax(3 if turned else 1), y)
        graph.outputs = [graph.add(ops.Permute((0, 3, 1, 2)), y) if turned else y]
        save(graph, path)
    np.save("x.npy", np.random.default_rng(0).standard_normal(x.shape, np.float32))
    report = delegate("compare", "last.dlg", "x.npy", "--against", "first.dlg", "--json").data
    assert [(layer["node"], layer["wrong"]) for layer in report["layers"]] == [("pool", False)]


def test_a_layer_split_into_chunks_is_compared_where_they_join(delegate, save, x):
    for path, cuts in (("whole.dlg", [(0, 2)]), ("split.dlg", [(0, 1), (1, 2)])):
        graph = Graph()
        rows = graph.input("x", TensorType(x.dtype, x.shape))
        with graph.deriving("act", [Source("act")]):
            parts = [graph.add(ops.Take(0), rows, graph.constant(np.arange(*cut))) for cut in cuts]
            parts = [graph.add(ops.OPS["tanh"](), part) for part in parts]
            graph.outputs = [graph.add(ops.Concat(0), *parts)] if parts[1:] else parts
        save(graph, path, backends=[])
    report = delegate("compare", "split.dlg", "x.npy", "--against", "whole.dlg", "--json").data
    assert [(layer["op"], layer["max_error"]) for layer in report["layers"]] == [("concat", 0)]


@pytest.mark.parametrize(
    ("gains", "blamed"), [((1.3, 1 / 1.3, 1, 1), None), ((1.3, 1 / 1.3, 1.3, 1), "c"), ((2, 0.5, 1, 1), "a")]
)
def test_a_dip_that_heals_is_not_blamed_unless_it_is_deep(delegate, save, x, gains, blamed):
    for path, factors in (("float.dlg", (1, 1, 1, 1)), ("half.dlg", gains)):
        graph = Graph()
        y = graph.add(ops.Convert(np.dtype("float16")), graph.input("x", TensorType(x.dtype, x.shape)))
        for name, factor in zip("abcd", factors, strict=True):
            with graph.deriving(name, [Source(name)]):
                weight, bias = (graph.constant(data, y.dtype) for data in (np.eye(8)[::-1] * factor, np.zeros(8)))
                y = graph.add(ops.Linear(), y, weight, bias)
        graph.outputs = [y]
        save(graph, path)
    report = delegate("compare", "half.dlg", "x.npy", "--against", "float.dlg", "--json").data
    assert (report["first_wrong"] or {}).get("node") == blamed


def test_compare_refuses_another_model(delegate, save, mlp, x):
    save(mlp())
    save(mlp(3), "other.dlg")
    delegate("compare", "model.dlg", "x.npy", "--against", "other.dlg").refused("not the same model")


def test_masks_and_nans_do_not_hide_errors():
    value, want = Value("v", TensorType(np.dtype("float32"), (4,))), np.float32([-3e38, -3e38, -3e38, 1])
    assert within(want, want, value, Tolerance())
    assert error(np.float32([np.nan, np.inf]), np.float32([np.nan, np.inf])) == (0, np.inf)
    for last in (1.1, np.nan):
        got = np.float32([*want[:3], last])
        assert not within(got, want, value, Tolerance())
        assert error(got, want).snr_db < 21


def test_bench_profiles_ops_and_writes_a_trace(delegate, save, mlp):
    save(mlp(symbol("batch", 1, 8)))
    arguments = ("bench", "model.dlg", "--size", "batch=4", "--runs", "5", "--trace", "trace.json")
    report = delegate(*arguments, "--json").data
    latency = report["latency_ms"]
    assert (report["runs"], report["inputs"][0]["shape"]) == (5, [4, 8])
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert {(entry["backend"], entry["op"], entry["count"]) for entry in report["profile"]["ops"]} == {
        ("toy", "(whole step)", 2),
        ("host", "tanh", 1),
        ("host", "(between ops)", 1),
    }
    assert sum(entry["share"] for entry in report["profile"]["ops"]) == pytest.approx(1)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    steps, spans = ([event for event in events if event["name"] == name] for name in ("step 1: host", "tanh"))
    assert len(spans) == 5
    for step, span in zip(steps, spans, strict=True):
        assert step["ts"] <= span["ts"] <= span["ts"] + span["dur"] <= step["ts"] + step["dur"]
    assert "linear+relu" in delegate(*arguments, "--reference").out


def test_threads_working_at_once_count_once():
    spans = [Span("a", "conv", 0, 4_000_000, 0), Span("a", "conv", 1_000_000, 6_000_000, 1)]
    call = timing.CallTime(0, 8_000_000, [timing.StepTime(0, "chip", 0, 8_000_000, spans)])
    assert [(entry["op"], entry["ms"]) for entry in timing.summarize([call, call])["ops"]] == [
        ("conv", 6),
        ("(between ops)", 2),
    ]
