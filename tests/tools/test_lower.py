import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import module, rounded

import delegate_sdk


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


def test_calibration_for_two_inputs(delegate):
    x, y = torch.randn(2, 2, 4)
    export(module(lambda m, x, y: m.fc(x) + y, fc=torch.nn.Linear(4, 4)), x, y)
    np.savez("samples.npz", x=x, y=y)
    report = delegate("lower", "model.pt2", "--quantize", "static", "--calibration", "samples.npz", "--json")
    assert "quantize" in report.data["steps"][0]["ops"]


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
    export(module(lambda self, x: torch.special.airy_ai(x)), torch.ones(2))
    np.save("x.npy", np.ones(5, np.float32))
    for arguments, words in [
        ([], ["airy_ai", "no implementation"]),
        (["-b", "toi"], ["toi", "did you mean toy"]),
        (["-b", "toy", "--option", "toy.shy=7"], ["shy", "bool"]),
        (["-o", "model.pt2"], ["overwrite"]),
        (["--quantize", "static"], ["--calibration"]),
        (["--quantize", "static", "--calibration", "x.npy"], ["x.npy", "[2]", "[5]"]),
        (["--skip", "fc"], ["--quantize"]),
        (["--include", "recurrent"], ["--quantize"]),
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
        nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU6(), nn.Conv2d(4, 4, 1), nn.Flatten(), nn.Linear(64, 3)
    )
    net[1].running_var.fill_(0.2)
    if outlier:  # one weight takes up the range that all share, and no equalization crosses a relu6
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
    assert [layer["op"] for layer in report["layers"]] == ["quantize", "clamp", "conv", "linear", "dequantize"]
    assert (report["first_wrong"] or {}).get("op") == ("conv" if outlier else None)


def test_compare_allows_for_equalized_channels(delegate):
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1))
    net[0].weight.data[0] *= 100
    net[3].weight.data[:, 0] /= 100
    export(net, x := torch.randn(1, 2, 8, 8))
    np.save("x.npy", x)
    assert delegate("lower", "model.pt2", "--quantize", "static", "--calibration", "x.npy").status == 0
    layers = delegate("compare", "model.dlg", "x.npy", "--against", "model.pt2", "--json").data["layers"]
    assert [layer["op"] for layer in layers if layer["line"].startswith("[equalized along axis -3]")] == ["relu"]
    assert min(layer["snr_db"] for layer in layers) > 25


def cut_off(path):
    export(torch.nn.ReLU(), torch.ones(2))
    path.write_bytes(Path("model.pt2").read_bytes()[:200])


OTHER_FILES = {
    "is an ONNX model": lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.9"),
    "is a checkpoint": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "is a pickle": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "is a TorchScript": lambda path: torch.jit.trace(torch.nn.ReLU(), torch.ones(2)).save(str(path)),
    "only weights": lambda path: path.write_bytes(b"\x08" + bytes(7) + b'{"a":{}}'),
    "already lowered": lambda path: delegate_sdk.lower(torch.export.export(torch.nn.ReLU(), (torch.ones(2),))).save(
        path
    ),
    "is a zip archive": lambda path: zipfile.ZipFile(path, "w").writestr("notes.txt", ""),
    "is not an exported program": lambda path: path.write_text("import torch"),
    "is empty": Path.touch,
    "is cut off or damaged": cut_off,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("words", OTHER_FILES)
def test_another_kind_of_file_is_named_and_not_called_damaged(delegate, words):
    OTHER_FILES[words](Path("given"))
    outcome = delegate("lower", "given")
    outcome.refused(words)
    assert ("damaged" in outcome.err) == ("damaged" in words)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "net",
    [
        torch.nn.Sequential(
            torch.nn.Conv2d(3, 2, 3, 2, 1), torch.nn.MaxPool2d(3, 2, 1), torch.nn.Conv2d(2, 2, 3, 2, 1)
        ),
        module(lambda self, x: x.reshape(x.shape[0], 3, -1, 16, x.shape[3]).sum(3)),
    ],
    ids=["strides", "patches"],
)
def test_bench_and_inspect_pick_sizes_that_a_dynamic_image_model_takes(delegate, net):
    export(net, torch.ones(2, 3, 64, 48), dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO),))
    assert delegate("lower", "model.pt2").status == 0
    outcome = delegate("bench", "model.dlg", "--runs=1", "--json")
    shape = outcome.data["inputs"][0]["shape"]
    assert net(torch.ones(shape)).numel() and shape[0] <= 2 and max(shape) <= 32 and "--size" in outcome.err
    counted_at = delegate("inspect", "model.dlg", "--json").data["variants"][0]["counted_at"]
    assert list(counted_at.values()) == [shape[axis] for axis in (0, 2, 3)]
    height = list(counted_at)[1]
    assert (
        delegate("bench", "model.dlg", "--runs=1", f"--size={height}=80", "--json").data["inputs"][0]["shape"][2] == 80
    )
    delegate("bench", "model.dlg", f"--size={height}=3").refused(f"{height}=3", "--size")


def test_a_model_for_an_integer_chip(delegate):
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    export(net, torch.randn(2, 4))
    np.save("samples.npy", x := torch.randn(16, 4))
    words = ["lower", "model.pt2", "--calibration=samples.npy", "--quantize=static", "--integer-io"]
    words += ["--precision", "2=int16"]
    assert "forward: static quantized 100.0% of the weights" in delegate(*words).out
    report = delegate(*words, "--json").data
    assert report["quantization"]["forward"]["snr"][0] > 25
    edges = report["methods"]["forward"]
    assert [edges[side][0]["dtype"] for side in ("inputs", "outputs")] == ["int8", "int16"]
    np.save("x.npy", x[:2])
    delegate("run", "model.dlg", "x.npy").refused("quantize it first, with scale")


def test_min_snr_names_the_layers_that_it_raised(delegate):
    export(torch.nn.Sequential(torch.nn.Linear(64, 64)), torch.randn(2, 64))
    np.save("samples.npy", torch.randn(16, 64))
    words = ["lower", "model.pt2", "--quantize", "8da4w", "--min-snr", "30"]
    delegate(*words).refused("--min-snr needs typical inputs of forward")
    assert "raised to int8: 0" in delegate(*words, "--calibration", "samples.npy").out
    delegate("lower", "model.pt2", "--min-snr", "0").refused("--min-snr has no effect without --quantize")
    delegate(*words, "--integer-io").refused("--integer-io needs fixed scales")
