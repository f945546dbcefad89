"""One backend library serves both runtimes, whichever version of the ABI it was built for."""

import contextlib
import ctypes
import dataclasses
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support.flat_tables import falsify
from support.small_graphs import F32, chain, floats, lowered

import delegate_sdk
from delegate_sdk import DelegateError, PluginError, ops
from delegate_sdk.cli import main
from delegate_sdk.hooks import Backend, Payload, hookimpl
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.ir import Graph, symbol
from delegate_sdk.runtime import c_files
from delegate_sdk.testing.c_runtime import CSession

ROOT = Path(__file__).parents[2]
NEG, X = ops.OPS["neg"](), np.array([1, 2], F32)
each_runtime = pytest.mark.parametrize("runtime", ["python", "c"])


class Counter:
    def __init__(self, library, version="1", **fields):
        self.library, self.backend = library, Backend("counter", version, library=library, **fields)

    @hookimpl
    def delegate_backend(self):
        return self.backend

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name == "neg"


@pytest.fixture
def build(tmp_path):
    def built(*macros):
        command = ["cc", "-shared", "-fPIC", f"-I{c_files.INCLUDE}", *(f"-D{macro}" for macro in macros)]
        subprocess.run([*command, Path(__file__).with_name("counter.c"), "-o", tmp_path / "counter.so"], check=True)
        return Counter(tmp_path / "counter.so")

    return built


@contextlib.contextmanager
def opened(runtime, plugin, graph=None):
    path = plugin.library.with_suffix(".dlg")
    lowered(graph or chain(floats(symbol("n")), NEG), [plugin, "xnnpack_like"], strict=True).save(path)
    with (
        CSession(path, [plugin.library, LIBRARY])
        if runtime == "c"
        else delegate_sdk.load(path, backends=[plugin]) as session
    ):
        yield session


@each_runtime
def test_a_library_s_state_errors_and_memory_are_looked_after(runtime, build):
    plugin = build()
    with opened(runtime, plugin) as session:
        assert [session.run(X)[0].tolist() for _ in range(2)] == [[100, 99], [101, 100]]
        with pytest.raises(DelegateError, match="the backend counter failed with status 77"):
            session.run(np.ones(13, F32))
        for size in range(14, 60):  # old plans make way
            session.run(np.ones(size, F32))
        with pytest.raises(DelegateError, match="the chip caught fire"):
            session.run(np.array([666], F32))
        with pytest.raises(DelegateError, match="stopped while it was changing the state"):
            session.run(X)
    alive = (ctypes.c_int.in_dll(ctypes.CDLL(plugin.library), f"live_{kind}") for kind in ("executables", "plans"))
    assert [count.value for count in alive] == [0, 0]


@each_runtime
def test_a_table_that_is_older_and_shorter_loads(runtime, build):
    with opened(runtime, build("SIZE=offsetof(dlg_backend, reset)")) as session:
        assert session.run(X)[0].tolist() == [0, -1]  # the reset that lies past its size was not called


@each_runtime
def test_a_table_that_is_newer_and_longer_loads(runtime, build):
    with opened(runtime, build("SIZE=sizeof whole")) as session:
        assert session.run(X)[0].tolist() == [100, 99]


@each_runtime
@pytest.mark.parametrize(
    ("macro", "message"),
    [
        ("MAJOR=2", r"counter\.so: .*built for ABI version 2\.0, and this runtime has 1\.0; upgrade the runtime"),
        ("MAJOR=0", "upgrade the backend"),
        ("OLDEST_HOST=2", "needs a newer ABI"),
        ("SIZE=offsetof(dlg_backend, run)", "lacks its size, name, create, reshape or run"),
        ("dlg_backend_entry=misspelt", "does not export dlg_backend_entry"),
        ('NAME="other"', "needs the backend counter|is called other"),
    ],
)
def test_a_library_that_does_not_fit_is_refused_in_words(runtime, build, macro, message):
    with pytest.raises(DelegateError, match=message), opened(runtime, build(macro)):
        pass


@each_runtime
def test_a_missing_library_is_named(runtime, tmp_path):
    with (
        pytest.raises(DelegateError, match=r"cannot load a backend.*gone\.so"),
        opened(runtime, Counter(tmp_path / "gone.so")),
    ):
        pass


@each_runtime
def test_values_pass_between_the_steps_of_two_backends(runtime, build):
    graph = Graph()
    values = [graph.input("x", floats(symbol("n")))]
    for _ in range(4):  # each is read two steps on, so their places must not be reused too soon
        values.append(graph.add(ops.OPS["add"](), graph.add(NEG, values[-1]), values[max(len(values) - 2, 0)]))
    graph.outputs = values[-1:]
    with opened(runtime, build(), graph) as session:
        for size in (40, 3):
            want = [np.arange(size, dtype=F32)]
            for _ in range(4):
                want.append(101 + (size == 3) - want[-1] + want[max(len(want) - 2, 0)])
            assert session.run(want[0])[0].tolist() == want[-1].tolist()


def test_clones_have_their_own_state_and_take_turns_at_a_library_that_is_not_thread_safe(build):
    def count(session):
        return [session.run(np.zeros(100_000, F32))[0][0] for _ in range(20)]

    with opened("python", build()) as session, ThreadPoolExecutor(4) as callers:
        session.run(X)
        assert list(callers.map(count, [session.clone() for _ in range(4)])) == [[*range(101, 121)]] * 4
        assert session.run(X)[0][0] == 101
        session.reset()
        assert session.run(X)[0][0] == 100


def test_only_another_version_s_payload_is_upgraded(build, tmp_path):
    class Upgrading(Counter):
        @hookimpl
        def delegate_upgrade(self, graph, payload):
            seen.append([node.op.name for node in graph.nodes])
            return Payload(b"new")

    seen, library = [], build().library
    lowered(chain(floats(2), NEG), [Counter(library)]).save(tmp_path / "model.dlg")
    for version, calls in (("1", []), ("2", [["neg"]])):
        assert delegate_sdk.load(tmp_path / "model.dlg", backends=[Upgrading(library, version)]).run(X)[0][0] == 100
        assert seen == calls


def test_load_options_that_a_library_would_never_see_are_refused():
    with pytest.raises(PluginError, match="load options"):
        lowered(chain(floats(2), NEG), [Counter("any.so", load_options=dataclasses.make_dataclass("O", ["a"]))])


def test_every_copy_of_a_header_is_the_runtime_s():
    copies = [*ROOT.glob("plugins/*/native/delegate_backend.h"), *c_files.INCLUDE.iterdir()]
    assert len(copies) > 2
    assert [path for path in copies if path.read_bytes() != (ROOT / "runtime/include" / path.name).read_bytes()] == []


@pytest.mark.parametrize("header", ["delegate.h", "delegate_backend.h"])
@pytest.mark.parametrize("language", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]], ids=["c", "c++"])
def test_a_header_compiles_alone_with_no_warning(header, language):
    warnings = ["-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
    source = f'#include "{c_files.INCLUDE / header}"\n'
    subprocess.run([*language, *warnings, "-fsyntax-only", "-"], input=source, text=True, check=True)


@each_runtime
def test_two_loads_of_a_backend_that_is_not_thread_safe_take_turns(runtime, build):
    plugin, x = build(), np.ones(1 << 18, F32)
    with opened(runtime, plugin) as first, opened(runtime, plugin) as second, ThreadPoolExecutor(2) as pool:
        lasts = pool.map(lambda session: [session.run(x)[0][0] for _ in range(100)][-1], (first, second))
        assert list(lasts) == [199, 199]


def test_upgrade_keeps_a_file_whose_payload_the_library_cannot_read(tmp_path, capsys):
    program = lowered(chain(floats(2), NEG), ["xnnpack_like"])
    program.save(path := tmp_path / "model.dlg")
    falsify(path, "methods.0.variants.0.steps.0.payload.data", b"of another version")
    falsify(path, "methods.0.variants.0.steps.0.backend_version", "9.0")
    before = path.read_bytes()
    assert main(["upgrade", str(path)]) == 1 and path.read_bytes() == before
    assert "install xnnpack_like '9.0', which wrote it" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "found"), [("sizeof(dlg_backend)", [1.5]), ("offsetof(dlg_backend, device_ns)", [])])
def test_bench_shows_the_time_that_a_library_reports_for_its_device(build, size, found, monkeypatch, capsys):
    plugin = build(f"SIZE={size}")
    lowered(chain(floats(2), NEG), [plugin]).save(path := plugin.library.with_suffix(".dlg"))
    monkeypatch.setattr("delegate_sdk.runtime.loader._installed_plugin", lambda step: find_plugin(plugin))
    assert main(["bench", str(path), "--runs", "3"]) == 0
    assert list(map(float, re.findall(r"counter reports ([\d.]+) ms on its device", capsys.readouterr().out))) == found
