"""The library of `delegate new --native`, under sanitizers, on payloads that are damaged or extreme."""

import contextlib
import runpy
import subprocess
import types

import numpy as np
import pytest
from support import c_builds
from support.flat_tables import as_dicts, change
from support.small_graphs import F32, I8, chain, coded, floats, linear, lowered

from delegate_sdk import ops
from delegate_sdk.cli import main
from delegate_sdk.hooks import Payload, hookimpl
from delegate_sdk.ir import Graph, Quantization

INT32 = np.iinfo(np.int32)
DEPTH = 8


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with contextlib.chdir(folder):
        assert main(["new", "chip", "--native"]) == 0
    backend = types.SimpleNamespace(**runpy.run_path(str(folder / "chip/delegate_chip/__init__.py")))
    compile_ = ["cc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared", "-fPIC"]
    subprocess.run([*compile_, folder / "chip/native/backend.c", "-o", backend.delegate_backend().library], check=True)
    return backend


@pytest.fixture
def run(backend, tmp_path):
    """Runs an int8 linear and relu, with the payload's fields and blobs changed. Gives its outputs, or its error."""

    def changed(changes):
        @hookimpl
        def delegate_serialize(graph):
            payload = backend.delegate_serialize(graph)
            root, blobs = as_dicts(backend.SCHEMA.read(payload.data)), dict(payload.blobs)
            layer = root["instructions"][0]
            positions = {"weight": layer["weight"], "bias": layer["bias"], "scales": layer["rescale"]["scales"]}
            for place, value in changes.items():
                if place in positions:
                    blobs[list(blobs)[positions[place]]] = value
                else:
                    change(root, place, value)
            return Payload(backend.SCHEMA.write(root), blobs=blobs)

        graph = Graph()
        hidden = linear(graph, np.random.default_rng(0), graph.input("x", coded(0.1, -128, 1, DEPTH)), 2, coded(0.5))
        graph.outputs = [graph.add(ops.OPS["relu"](), hidden, like=coded(0.5))]
        damaging = types.SimpleNamespace(**vars(backend) | {"delegate_serialize": delegate_serialize})
        lowered(graph, [damaging], strict=True).save(tmp_path / "model.dlg")
        np.save(tmp_path / "x.npy", np.full((1, DEPTH), 127, I8))
        command = c_builds.program("sanitized", c_builds.RUNTIME / "tools/run.c")
        arguments = ["model.dlg", "x.npy", "--output", "y", "--backend", backend.delegate_backend().library]
        done = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
        return done.stderr if done.returncode else np.load(tmp_path / "y0.npy").ravel().tolist()

    return changed


def pairs(multiplier, shift):
    return np.array([[multiplier, shift]] * 2, np.int32)


DAMAGE = {
    "an input that is not made yet": {"instructions.0.input": 1},
    "no such weight": {"instructions.0.weight": 9},
    "no bias": {"instructions.0.bias": -1},
    "no such scales": {"instructions.0.rescale.scales": 2**32 - 1},
    "floats from an int8 input": {"instructions.0.rescale": None},
    "floats from an int8 result": {"instructions.1.rescale": None},
    "no such output": {"outputs": [3]},
    "an output of another size": {"outputs": [0]},
    "too many outputs": {"outputs": [2, 2]},
    "an empty bias": {"bias": b""},
    "a weight of another depth": {"weight": np.zeros((2, DEPTH + 1), I8)},
    "too few scales": {"scales": pairs(1, 31)[:1]},
    "a shift of 0": {"scales": pairs(1, 0)},
    "a shift of 63": {"scales": pairs(1, 63)},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_payload_is_refused(run, damage):
    assert "the chip payload is damaged" in run(DAMAGE[damage])


@pytest.mark.parametrize("shift", [1, 62])
@pytest.mark.parametrize("multiplier", [INT32.min, INT32.max])
def test_the_largest_numbers_overflow_nothing(run, multiplier, shift):
    weight, bias = np.array([[127] * DEPTH, [0] * DEPTH], I8), np.array([INT32.max, INT32.min], np.int32)
    sums = [INT32.max + 255 * 127 * DEPTH - 2**32, INT32.min]  # the first wraps
    expected = [min(max((total * multiplier + 2 ** (shift - 1)) >> shift, 0), 127) for total in sums]
    assert run({"weight": weight, "bias": bias, "scales": pairs(multiplier, shift)}) == expected


def test_a_tie_rounds_upward(run):
    halves = {"weight": np.zeros((2, DEPTH), I8), "bias": np.array([-5, 5], np.int32), "scales": pairs(2**30, 31)}
    assert run(halves | {"instructions.1.rescale.low": -128}) == [-2, 3]


def layer(depth, zero_point):
    graph = Graph()
    weight = graph.constant(np.full((1, depth), 127), I8, Quantization(0.1, zero_point))
    x, bias = graph.input("x", coded(0.1, -128, 1, depth)), graph.constant(np.zeros(1), F32)
    graph.outputs = [graph.add(ops.Linear(), x, weight, bias, like=coded(100))]
    return graph


DECLINED = {
    "its sums can overflow 32 bits": layer(70_000, 0),
    "its weight needs a zero point of 0": layer(4, 3),
    "float32 or quantized int8 only": chain(floats(4, dtype=I8), ops.OPS["relu"]()),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_it_declines_what_its_kernel_would_get_wrong(backend, reason):
    assert backend.delegate_partition(DECLINED[reason].nodes[0]).reason == reason
