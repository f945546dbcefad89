"""An installed backend with faults that its options plant, and the command as a function."""

import json
import sys
from typing import NamedTuple

import numpy as np
import pytest

from delegate_sdk import ops
from delegate_sdk.cli import main
from delegate_sdk.ir import Graph, Source, TensorType
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature

TOY = """
import dataclasses, json
import numpy as np
from delegate_sdk import ops
from delegate_sdk.hooks import Backend, Decline, Executable, Payload, hookimpl
from delegate_sdk.ir import Graph, Node

@dataclasses.dataclass
class Options:
    wrong: str = ""  # the node whose result is 1% off
    shy: bool = False  # the fault hides when that result is an output, as an arena's would
    nudge: float = 0  # added to that result's first element instead
    opaque: bool = False

@hookimpl
def delegate_backend():
    return Backend("toy", "2.5", options=Options)

@hookimpl
def delegate_partition(node):
    return node.op.name not in ("tanh", "sort") or Decline(f"no kernel for {node.op.name}")

@hookimpl
def delegate_optimize(graph):
    for node in graph.nodes:
        if node.op.name == "relu" and (layer := node.inputs[0].made_by("linear")) and graph.sole_user(layer.output):
            ops.fuse(graph, [layer, node], "linear_relu")

GRAPHS = []

@hookimpl
def delegate_serialize(graph, options):
    GRAPHS.append(graph)
    return Payload(json.dumps([vars(options), len(GRAPHS) - 1]).encode(), keep_graph=not options.opaque)

@hookimpl
def delegate_load(payload):
    options, number = json.loads(payload.data)

    class Toy(Executable):
        def plan(self, graph):
            graph = GRAPHS[number] if options["opaque"] else graph

            def kernel_for(node):
                kernel = node.op.kernel(node)
                if node.name != options["wrong"] or (options["shy"] and graph.is_output(node.output)):
                    return kernel

                def wrong(*operands):
                    result = kernel(*operands)[0].copy()
                    if not options["nudge"]:
                        return [result * np.float32(1.01)]
                    result.flat[0] += options["nudge"]
                    return [result]

                return wrong

            def run(inputs, outputs):
                for output, result in zip(outputs, ops.interpreter(graph, kernel_for)(*inputs), strict=True):
                    output[...] = result

            return run

    return Toy()
"""


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """install(name, source) makes a plugin discoverable, as pip would."""
    site = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(site)

    def install(name, source):
        (site / f"plugin_{name}.py").write_text(source)
        (info := site / f"plugin_{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[delegate_sdk]\n{name} = plugin_{name}\n")
        sys.modules.pop(f"plugin_{name}", None)

    return install


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out, parse_constant=lambda text: pytest.fail(f"{text} is not JSON"))

    def refused(self, *words):
        assert (self.status, self.out) == (1, "")
        assert "Traceback" not in self.err
        for word in words:
            assert word in self.err


@pytest.fixture
def delegate(tmp_path, monkeypatch, capsys, install):
    """Runs the command in an empty folder, with the backend toy installed."""
    install("toy", TOY)
    monkeypatch.chdir(tmp_path)

    def delegate(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return delegate


@pytest.fixture
def save(delegate):
    def save(graph, path="model.dlg", backends=("toy",), **options):
        targets = find_targets(backends, {"toy": options} if options else None)
        lower_graphs({"forward": (graph, positional_signature(graph))}, {}, targets, False).save(path)

    return save


@pytest.fixture
def mlp():
    """x[batch, 8] -> (fc, act) three times -> squash, which toy declines -> head."""

    def mlp(batch=2):
        graph, random = Graph(), np.random.default_rng(0)
        x = graph.input("x", TensorType(np.dtype("float32"), (batch, 8)))
        names = ["fc0", "act0", "fc1", "act1", "fc2", "act2", "squash", "head"]
        for line, name in enumerate(names, 10):
            with graph.deriving(name, [Source(name, f"net.py:{line}: x = self.{name}(x)")]):
                if name.startswith(("fc", "head")):
                    weight, bias = (graph.constant(random.normal(0.1, 0.4, s), x.dtype) for s in ((8, 8), (8,)))
                    x = graph.add(ops.Linear(), x, weight, bias)
                else:
                    x = graph.add(ops.OPS["tanh" if name == "squash" else "relu"](), x)
        graph.outputs = [x]
        return graph

    return mlp


@pytest.fixture
def x(delegate):
    """The contents of x.npy."""
    np.save("x.npy", array := np.random.default_rng(1).standard_normal((2, 8), np.float32))
    return array
