import json
import os
import subprocess
import sys
import types
from importlib.metadata import entry_points
from pathlib import Path

import delegate_onnxruntime
import numpy as np
import onnxruntime
import pytest

import delegate_sdk
from delegate_sdk import ir, ops
from delegate_sdk.hooks import Backend, Payload, hookimpl

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def delegate():
    module = entry_points(group="console_scripts")["delegate"].module

    def command(*words, cwd=None):
        words = [sys.executable, "-m", module, *words, "--json"]
        return json.loads(subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE).stdout)

    return command


@pytest.fixture(scope="session")
def config(delegate):
    return delegate("config")


@pytest.fixture(scope="session")
def cc(config):
    def compile_(source, output, *flags):
        command = [os.environ.get("CC", "cc"), "-Wall", "-Werror", f"-I{config['include']}", source, "-o", output]
        subprocess.run([*command, *flags], check=True)
        return output

    return compile_


@pytest.fixture(scope="session")
def provider():
    return delegate_onnxruntime.register()


@pytest.fixture
def open_session(provider):
    def open_(model, settings=None, **options):
        return onnxruntime.InferenceSession(model, settings, providers=[(provider, options)])

    return open_


@pytest.fixture(scope="session")
def lowered(tmp_path_factory):
    """Saves a program as model.dlg, in a new folder."""

    def save(exported, backend="xnnpack_like", **settings):
        path = tmp_path_factory.mktemp("model") / "model.dlg"
        delegate_sdk.lower(exported, [backend], strict=True, **settings).save(path)
        return path

    return save


@pytest.fixture(scope="session")
def wrapped(lowered):
    def wrap(*arguments, **settings):
        path = lowered(*arguments, **settings)
        delegate_onnxruntime.wrap(path, path.with_suffix(".onnx"))
        return path.with_suffix(".onnx")

    return wrap


@pytest.fixture(scope="session")
def relu():
    graph = ir.Graph()
    x = graph.input("x", ir.TensorType(np.dtype("float32"), (ir.symbol("rows", 1, 8), 4)))
    graph.outputs = [graph.add(ops.OPS["relu"](), x)]
    return graph


@pytest.fixture(scope="session")
def embedded(wrapped, relu):
    return wrapped(relu)


@pytest.fixture(scope="session")
def beside(lowered, relu):
    path = lowered(relu)
    delegate_onnxruntime.wrap(path, path.with_suffix(".onnx"), embed=False)
    return path.with_suffix(".onnx")


@pytest.fixture(scope="session")
def probe(cc, tmp_path_factory):
    """Makes a backend that is not installed, and whose relu does what probe.c says for a mode."""
    library = cc(HERE / "probe.c", tmp_path_factory.mktemp("probe") / "libprobe.so", "-shared", "-fPIC")

    def backend(mode, keep_graph=True):
        return types.SimpleNamespace(
            delegate_backend=hookimpl(lambda: Backend("probe", library=library)),
            delegate_partition=hookimpl(lambda node: True),
            delegate_serialize=hookimpl(lambda graph: Payload(target=mode, keep_graph=keep_graph)),
        )

    backend.library = library
    return backend
