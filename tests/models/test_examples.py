"""The examples and the lowering benchmark, on tiny random models."""

import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def classify(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["classify.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/classify.py"), run_name="__main__")


def test_the_demo_runs_a_local_model(monkeypatch, capsys, tmp_path):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    classify(
        monkeypatch, "--model", tmp_path, "--backend=none", "--runs=1", "--threads=1", "--output", tmp_path / "m.dlg"
    )
    printed = capsys.readouterr().out
    assert "host: 1 quantize, 5 conv" in printed
    assert (printed.count("LABEL_"), printed.count(" ms")) == (10, 2)


def test_the_demo_explains_a_missing_network_and_photograph(monkeypatch, tmp_path):
    import transformers

    def offline(name):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModelForImageClassification, "from_pretrained", offline)
    with pytest.raises(SystemExit, match=r"(?s)network.*--model"):
        classify(monkeypatch)
    with pytest.raises(SystemExit, match=r"Cannot read the photograph.*absent\.jpg"):
        classify(monkeypatch, tmp_path / "absent.jpg")


@pytest.mark.parametrize("broken", [False, True], ids=["nodes", "partitions"])
def test_lowering_makes_a_linear_number_of_calls(broken):
    scale = runpy.run_path(str(ROOT / "benchmarks/lowering_scale.py"))
    programs = [scale["export"](nodes, broken) for nodes in (24, 240)]
    scale["lower"](programs[0], scale["Dense"]())
    small, large = (scale["count_calls"](program, scale["Dense"]()) for program in programs)
    assert large < 11 * small
