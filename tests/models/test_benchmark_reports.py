"""The arithmetic, tables and chart of the latency benchmark, on made-up records."""

import importlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def record(row, ratio, threads=1, snr=30.0):
    """The fastest peer is ONNX Runtime's second file, and OpenVINO failed."""
    tried = [
        ("ours", 1, snr),
        ("ExecuTorch", 3 * ratio, 30),
        ("ONNX Runtime", 2 * ratio, 9),
        ("ONNX Runtime", ratio, 8),
    ]
    tried = [{"engine": engine, "seconds": ms / 1e3, "snr": decibels} for engine, ms, decibels in tried]
    return {
        "row": row,
        "threads": threads,
        "tried": tried,
        "failures": {"OpenVINO": "No such op"},
        "share_of_peak": 0.5,
    }


RECORDS = [
    record("resnet18:fp32", 2),
    record("resnet18:fp32", 3, threads=2),
    record("minilm:fp32", 8),
    record("unet:static", 0.5),
    record("tiny_linear:dynamic", 100),
]


def test_means_are_by_set_and_threads_and_leave_out_the_cost_of_a_call(load):
    lines = load("latency_report").report(RECORDS).splitlines()
    assert [line for line in lines if "geometric" in line] == [
        "The main set, 1 thread, geometric mean 4.00 over 2 of its 7 rows:",
        "The main set, 2 threads, geometric mean 3.00 over 1 of its 7 rows:",
        "The other set, 1 thread, geometric mean 0.50 over 1 of its 8 rows:",
    ]
    assert "| tiny_linear:dynamic | 1.00 | 300.00 | 100.00 | failed | 100.00 | 50% |" in lines
    assert "| unet:static | 30.0 | 30.0 | 8.0 | failed |" in lines
    assert "unet:static: OpenVINO failed. No such op" in lines
    assert not any("LESS ACCURATE" in line for line in lines)


@pytest.mark.parametrize("snr", [26.0, float("nan")])
def test_a_less_accurate_result_is_flagged_in_the_tables_and_the_chart(load, snr):
    records = [record("unet:static", 2, snr=snr)]
    assert "unet:static: OURS IS LESS ACCURATE" in load("latency_report").report(records)
    assert ">unet:static *<" in load("chart").chart({"machine": "", "records": records})


def test_bars_are_to_the_scale_of_the_line_and_the_machine_stays_text(load):
    machine = "<script>A & B</script>"
    svg = ElementTree.fromstring(load("chart").chart({"machine": machine, "records": RECORDS}))
    bars, line = svg.findall("{*}rect"), svg.find("{*}line")
    unit = float(line.get("x1")) - float(bars[0].get("x"))
    assert [float(bar.get("width")) / unit for bar in bars] == pytest.approx([2, 3, 8, 0.5], rel=0.01)  # 0.1 px steps
    assert bars[0].get("fill") == bars[2].get("fill") != bars[1].get("fill")
    assert machine in [text.text for text in svg.findall("{*}text")]


def test_rows_are_chosen_by_set_model_or_name(load):
    choose = load("latency_report").chosen_rows
    assert choose(["overhead", "unet", "unet:fp32"]) == ["unet:fp32", "unet:static", "tiny_linear:dynamic"]
    assert choose([]) == choose(["main", "other", "overhead"])


def test_engines_alternate_and_each_gets_the_median_of_all_its_turns(load, monkeypatch):
    turns, times = load("turns"), iter([[1, 2], [10], [9], [30]])
    monkeypatch.setattr(turns, "PAUSE_SECONDS", 0)
    assert turns.take_turns({"a": lambda: next(times), "b": lambda: next(times)}, rounds=2) == {"a": 2, "b": 20}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["latency.py", "resnet18:int3"], "no row is named 'resnet18:int3'; give a set (main, other, overhead)"),
        (["latency.py", "--runs", "0"], "1 or more, not '0'"),
        (["chart.py", "absent.json"], "`make bench-latency` writes them"),
    ],
)
def test_bad_arguments_are_explained(command, message):
    done = subprocess.run([sys.executable, *command], cwd=BENCHMARKS, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
