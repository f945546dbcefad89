"""The tosa backend, with Arm's reference model and Vela. Run by `make test-tosa`."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import delegate_sdk
from delegate_sdk import DelegateError, ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.testing import verify

delegate_tosa = pytest.importorskip("delegate_tosa", reason="Arm's tools need their own environment: make test-tosa")
U85 = {"tosa": {"accelerator": "ethos-u85-256"}}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x)


def normalized(*arguments, **settings):
    layer = nn.Conv2d(*arguments, bias=False, **settings)
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels, momentum=1))


def resnet():
    block = normalized(16, 8, 1), nn.ReLU(), normalized(8, 8, 3, padding=1), nn.ReLU(), normalized(8, 16, 1)
    stem = normalized(3, 16, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return *stem, Residual(*block), nn.ReLU(), normalized(16, 16, 1, 2)


def mobilenet():
    gate = Gate(nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 8, 1), nn.ReLU(), nn.Conv2d(8, 32, 1), nn.Hardsigmoid())
    block = normalized(16, 32, 1), nn.ReLU6(), normalized(32, 32, 5, padding=2, groups=32), nn.Hardswish(), gate
    return normalized(3, 16, 3, 2, 1), nn.Hardswish(), Residual(*block, normalized(32, 16, 1)), nn.AvgPool2d(2)


def network(layers):
    torch.manual_seed(0)
    net = nn.Sequential(*layers(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    net(images := torch.randn(8, 3, 32, 32))
    return net.eval(), [(x,) for x in images.split(1)]


def coded(scale, *shape, dtype="int8"):
    return TensorType(np.dtype(dtype), shape, Quantization(scale, 0, np.iinfo(dtype).min, np.iinfo(dtype).max))


def one_op(op, given, result):
    graph = Graph()
    graph.outputs = [graph.add(op, graph.input("x", given), like=result)]
    return graph


@pytest.mark.parametrize("scheme", ["static", "static_int16"])
@pytest.mark.parametrize("layers", [resnet, mobilenet])
def test_a_network_is_one_region_that_is_exact_and_all_on_the_npu(layers, scheme, tmp_path):
    net, calls = network(layers)
    quantized = delegate_sdk.quantize(
        torch.export.export(net, calls[0]), scheme, calls, backend="tosa", integer_io=True
    )
    program = delegate_sdk.lower(quantized, ["tosa"], U85, strict=True)
    ((graph, payload),) = program.payloads("tosa")
    assert [node.op.name for node in graph.nodes].count("permute") == 1
    assert payload.target == "ethos-u85-256" and bytes(payload.blobs["tosa"][4:8]) == b"TOSA"
    assert np.load(io.BytesIO(payload.blobs["vela"]))["cmd_data"].nbytes > 100
    program.save(tmp_path / "model.dlg")
    (codes,), session = quantized.example_inputs[0], delegate_sdk.load(tmp_path / "model.dlg")
    got, (result,) = session.run(codes), session.signature()["outputs"]
    np.testing.assert_array_equal(got, delegate_sdk.load(tmp_path / "model.dlg", reference=True).run(codes))
    want = net(*calls[0]).detach().numpy()
    assert np.linalg.norm((got.astype(float) - result["zero_point"]) * result["scale"] - want) < 0.05 * np.linalg.norm(
        want
    )


def test_floats_are_converted_on_the_host_and_bench_shows_velas_estimate(tmp_path):
    net, calls = network(resnet)
    quantized = delegate_sdk.quantize(torch.export.export(net, calls[0]), "static", calls, backend="tosa")
    program = delegate_sdk.lower(quantized, ["tosa"], U85)
    assert [step["backend"] for step in program.describe()["steps"]] == [None, "tosa", None]
    program.save(tmp_path / "model.dlg")
    command = [sys.executable, "-m", "delegate_sdk.cli", "bench", tmp_path / "model.dlg", "--runs", "2", "--json"]
    ((_, payload),) = program.payloads("tosa")
    estimate = delegate_tosa.vela.SCHEMA.read(payload.data).estimated_ns / 1e6
    assert json.loads(subprocess.check_output(command))["devices"]["tosa"]["device_ms"] == estimate > 0


def test_it_conforms():
    rows = []
    for names, cases in (((), 3), (["adaptive_avg_pool"], 12)):  # most of those pools have uneven windows
        verdict = verify("tosa", names, cases=cases, jobs=1)
        assert verdict.passed, str(verdict)
        rows += [row for row in verdict.describe()["support"] if row["taken"]]
    for scheme in ("static int8", "static int16"):
        assert delegate_tosa.compiler.QUANTIZED_OPS - {"resize", "conv_transpose"} <= {
            row["op"] for row in rows if row["scheme"] == scheme
        }


@pytest.mark.parametrize(("given", "result"), [("int8", "int16"), ("int16", "int8")])
def test_a_table_can_change_the_width(given, result):
    limits = np.iinfo(given)
    codes = np.arange(limits.min, limits.max + 1, dtype=given)
    types = coded(4 / limits.max, len(codes), dtype=given), coded(1 / np.iinfo(result).max, dtype=result)
    delegate_sdk.testing.check("tosa", one_op(ops.OPS["tanh"](), *types), [codes])


DECLINED = {
    "would be off by up to": (ops.OPS["tanh"](), coded(0.01, 4, dtype="int16"), coded(2**-15, dtype="int16")),
    "no lowering for softmax": (ops.Softmax(0), coded(0.1, 4), coded(0.1)),
    "not quantized to int8 or int16": (ops.OPS["relu"](), coded(0.1, 4, dtype="uint8"), coded(0.1, dtype="uint8")),
    "divisor varies": (ops.AvgPool((3,), (1,), (1,), (1,), count_padding=False), coded(0.1, 1, 2, 5), coded(0.1)),
    "rescaling can overflow": (ops.Rescale(), coded(1e4, 4), coded(1e-3)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_would_be_wrong_is_declined_in_words(reason):
    (declined,) = delegate_sdk.lower(one_op(*DECLINED[reason]), ["tosa"]).describe()["declined"]
    assert reason in declined["reason"]


def test_an_unknown_accelerator_is_refused():
    with pytest.raises(DelegateError, match=r"one of ethos-u55-32, .* not 'u85'"):
        delegate_sdk.lower(one_op(ops.Rescale(), coded(1, 4), coded(2)), ["tosa"], {"tosa": {"accelerator": "u85"}})


def test_the_plugin_has_at_most_a_thousand_lines():
    assert sum(len(path.read_text().splitlines()) for path in Path(delegate_tosa.__file__).parent.glob("*.py")) <= 1000
