"""The examples and the lowering benchmark, on tiny random models."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from helpers import reload
from model_cases import on_every_backend

import delegate_sdk

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def gpt2():
    import transformers

    torch.manual_seed(0)
    example = runpy.run_path(str(ROOT / "examples/generate.py"))
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    return example, model, example["export_methods"](model, 16)


@on_every_backend
def test_generation_with_a_cache_gives_pytorchs_tokens(gpt2, backends):
    example, model, methods = gpt2
    session = reload(delegate_sdk.lower(methods, backends))
    for prompt in ([5, 9, 33, 2, 17], [8]):
        expected = example["generate_with_pytorch"](model, prompt, 10)
        assert len(set(expected)) > 2
        assert list(example["generate"](session, prompt, 10)) == expected


def test_xnnpack_like_runs_each_method_of_a_language_model_as_one_step(gpt2):
    program = delegate_sdk.lower(gpt2[2], ["xnnpack_like"], strict=True)
    assert [len(method.variants[0].steps) for method in program.methods.values()] == [1, 1]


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
