import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import module, rounded


def export(net, *args, path="model.pt2", **how):
    torch.export.save(torch.export.export(net, args, **how), path)


def test_lower_then_run_matches_pytorch(delegate):
    def forward(self, batch, repeat, *, gain):
        return {"file": self.fc(batch["x"]).tanh() * gain * repeat, "rest": (batch["ids"] + 1,)}

    net = module(forward, fc=torch.nn.Linear(4, 3))
    batch, gain = {"x": torch.randn(2, 4), "ids": torch.arange(2)}, torch.tensor(1.5)
    export(net, batch, 3, kwargs={"gain": gain}, path="mon modèle.pt2")
    report = delegate("lower", "mon modèle.pt2", "-b", "toy", "--option", "toy.shy=False", "--dump", "passes", "--json")
    assert [step["backend"] for step in report.data["steps"]] == ["toy", None, "toy"]
    assert "test_lower.py" in report.data["steps"][1]["host_nodes"][0]["line"]
    assert os.listdir("passes")
    np.savez("in.npz", **{"batch.x": batch["x"], "batch_ids": batch["ids"], "gain": 1.5})
    assert delegate("run", "mon modèle.dlg", "in.npz", "-o", "out.npz").status == 0
    with np.load("out.npz") as results, torch.no_grad():
        np.testing.assert_allclose(results["file"], net(batch, 3, gain=gain)["file"], 1e-5, 1e-6)
        assert results["rest.0"].tolist() == [1, 2]
    delegate("lower", "mon modèle.pt2", "-b", "toy", "--strict", "-o", "strict.dlg").refused("no kernel for tanh")
    assert not os.path.exists("strict.dlg")


def test_methods_buckets_state_and_mutated_inputs(delegate):
    def count(self, x):
        self.total.add_(x.sum())
        return x.add_(1) * self.total

    shapes = ({0: torch.export.Dim("batch", max=8)},)
    export(module(count, total=torch.ones(())), torch.ones(2), path="count.pt2", dynamic_shapes=shapes)
    export(module(lambda self, x: -x), torch.ones(2), path="b.pt2", dynamic_shapes=shapes)
    report = delegate("lower", "count.pt2", "negate=b.pt2", "-b", "toy", "--bucket", "x=3x", "--json").data
    assert list(report["methods"]) == ["count", "negate"]
    assert [list(variant["sizes"].values()) for variant in report["variants"]] == [[3], [], [3], []]
    np.save("x.npy", np.float32([1, 2, 3]))
    outputs = delegate("run", "count.dlg", "x.npy", "--method", "count", "--json").data["outputs"]
    assert [(each["name"], each["first"]) for each in outputs] == [("output", [14, 21, 28]), ("x.after", [2, 3, 4])]
    assert delegate("bench", "count.dlg", "--method", "count", "--runs", "2", "--json").data["inputs"][0]["shape"] == [
        3
    ]
    assert delegate("compare", "count.dlg", "x.npy", "--method", "count").status == 0
    np.save("two.npy", np.float32([1, 2]))
    assert delegate("run", "count.dlg", "two.npy", "--method", "negate").err.startswith("note: the sizes")
    assert delegate("inspect", "count.dlg", "--html", "page.html").status == 0
    delegate("run", "count.dlg", "x.npy").refused("count, negate", "--method")


def test_refusals_name_the_thing(delegate):
    export(module(lambda self, x: x + torch.rand_like(x)), torch.ones(2))
    np.save("x.npy", np.ones(5, np.float32))
    for arguments, words in [
        ([], ["rand_like", "random"]),
        (["-b", "toi"], ["toi", "did you mean toy"]),
        (["-b", "toy", "--option", "toy.shy=7"], ["shy", "bool"]),
        (["-o", "model.pt2"], ["overwrite"]),
        (["--quantize", "static"], ["--calibration"]),
        (["--quantize", "static", "--calibration", "x.npy"], ["x.npy", "[2]", "[5]"]),
        (["--skip", "fc"], ["--quantize"]),
        (["--import", "no_such_module"], ["no_such_module"]),
    ]:
        delegate("lower", "model.pt2", *arguments).refused(*words)
    assert sorted(os.listdir()) == ["model.pt2", "x.npy"]


def test_a_fresh_process_loads_quantized_ops_and_names_an_unregistered_one(delegate):
    source = "import torch\n@torch.library.custom_op('cli_test::twice', mutates_args=())\n"
    source += "def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x\ntwice.register_fake(torch.empty_like)\n"
    Path("my_ops.py").write_text(source)
    exec(source, {"__name__": __name__})
    export(module(lambda self, x: torch.ops.cli_test.twice(x)), torch.ones(2), path="custom.pt2")
    export(module(lambda self, x: rounded(x, 0.5)), torch.ones(2))
    script = "from delegate_sdk.cli import main\nfor line in {}: print('status', main(line.split()))"
    lines = ["lower model.pt2", "lower custom.pt2", "lower custom.pt2 --import my_ops"]
    done = subprocess.run([sys.executable, "-c", script.format(lines)], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if "status" in line] == ["status 0", "status 1", "status 1"]
    _, unregistered, unsupported = done.stderr.split("delegate: ")
    assert "cli_test.twice" in unregistered and "--import" in unregistered
    assert "cli_test.twice" in unsupported and "list a backend that defines it" in unsupported
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("outlier", [False, True])
def test_compare_finds_the_layer_that_quantization_ruins(delegate, outlier):
    nn = torch.nn
    net = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(64, 3)
    )
    net[1].running_var.fill_(0.2)
    if outlier:  # one weight takes up the range that all share
        net[3].weight.data[0, 0] = 300
        net[0].bias.data[0] = -100
    export(net.eval(), torch.randn(1, 2, 4, 4))
    samples = torch.randn(8, 2, 4, 4).numpy()
    np.save("samples.npy", samples)
    np.save("x.npy", samples[:1])
    per_tensor = ["--per-tensor"] * outlier
    lowered = delegate(
        "lower", "model.pt2", "-b", "toy", "--quantize", "static", "--calibration", "samples.npy", *per_tensor
    )
    assert lowered.status == 0, lowered.err
    report = delegate("compare", "model.dlg", "x.npy", "--against", "model.pt2", "--json").data
    assert [layer["op"] for layer in report["layers"]] == ["quantize", "relu", "conv", "linear", "dequantize"]
    assert (report["first_wrong"] or {}).get("op") == ("conv" if outlier else None)
