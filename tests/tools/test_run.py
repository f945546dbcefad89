import json
import os
import pickle
import pkgutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from delegate_sdk import InputError, ops
from delegate_sdk.cli import commands
from delegate_sdk.format.replacing import replacing
from delegate_sdk.ir import Graph, TensorType, symbol
from delegate_sdk.tools.tensor_files import Slot, read_samples

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 3), 0.5, np.float32)


@pytest.fixture
def subtract(save):
    graph = Graph()
    a, b = (graph.input(name, TensorType(A.dtype, A.shape)) for name in "ab")
    graph.outputs = [graph.add(ops.OPS["sub"](), a, b)]
    save(graph)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.fixture
def echo(save):
    def echo(dtype, outputs=1):
        graph = Graph()
        graph.outputs = [graph.input("x", TensorType(np.dtype(dtype), (2,)))] * outputs
        save(graph, backends=[])

    return echo


WAYS = {
    "in order": (lambda: None, ["a.npy", "b.npy"]),
    "by name": (lambda: None, ["b=b.npy", "a=a.npy"]),
    "a name takes its place first": (lambda: None, ["b.npy", "a=a.npy"]),
    "files after a flag": (lambda: None, ["a.npy", "--threads", "1", "b.npy"]),
    "spaces and accents": (lambda: np.save("données lr=1 é.npy", A), ["données lr=1 é.npy", "b.npy"]),
    "Fortran order": (lambda: np.save("a.npy", np.asfortranarray(A)), ["a.npy", "b.npy"]),
    "big-endian": (lambda: np.save("a.npy", A.astype(">f4")), ["a.npy", "b.npy"]),
    "compressed": (lambda: np.savez_compressed("in.npz", b=B, a=A), ["in.npz"]),
    "positional names": (lambda: np.savez("in.npz", A, B), ["in.npz"]),
    "positional names, shuffled": (lambda: np.savez("in.npz", arr_1=B, arr_0=A), ["in.npz"]),
    "a wrong suffix": (lambda: os.rename("a.npy", "a.bin"), ["a.bin", "b.npy"]),
}


@pytest.mark.parametrize(("prepare", "arguments"), WAYS.values(), ids=WAYS)
def test_tensor_files_as_people_have_them(delegate, subtract, prepare, arguments):
    prepare()
    outcome = delegate("run", "model.dlg", *arguments, "-o", "résultat 1.npy")
    assert (outcome.status, outcome.err) == (0, "")
    np.testing.assert_array_equal(np.load("résultat 1.npy"), A - B, strict=True)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("float32", [0.1, np.inf]),
        ("float32", [1, 2]),
        ("float16", np.array([0.1, 2], ">f8")),
        ("int8", [-128, 127]),
        ("int64", [3.0, 4.0]),
        ("bool", [0, 1]),
    ],
)
def test_default_dtypes_are_cast_with_a_note(delegate, echo, dtype, given):
    echo(dtype)
    np.save("x.npy", given)
    assert f"to {dtype}" in delegate("run", "model.dlg", "x.npy", "-o", "y.npy").err
    np.testing.assert_array_equal(np.load("y.npy"), np.array(given, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "words"),
    [
        ("float32", [1e39, 0], "1e+39"),
        ("float16", [70000, 0], "70000"),
        ("int8", [0, 128], "128"),
        ("uint64", [-1, 0], "-1"),
        ("int64", [0.5, 1], "0.5"),
        ("int64", [np.nan, 1], "nan"),
        ("bool", [0, 2], "2"),
        ("float32", np.ones(2, np.uint8), "astype"),
        ("float32", ["a", "b"], "astype"),
    ],
)
def test_a_cast_that_loses_more_than_rounding_is_refused(delegate, echo, dtype, given, words):
    echo(dtype)
    np.save("x.npy", given)
    delegate("run", "model.dlg", "x.npy").refused("x.npy", dtype, words)


def test_bfloat16_comes_in_as_numpy_saves_it_and_leaves_as_float32(delegate, echo):
    echo(ml_dtypes.bfloat16, outputs=2)
    np.save("x.npy", np.array([1.5, -3], ml_dtypes.bfloat16))
    assert delegate("run", "model.dlg", "x.npy", "-o", "y.npz").status == 0
    with np.load("y.npz") as results:
        assert {name: array.tolist() for name, array in results.items()} == {f"output.{i}": [1.5, -3] for i in (0, 1)}
    delegate("run", "model.dlg", "x.npy", "-o", "y.npy").refused("2 outputs", ".npz")


def test_json_stays_valid_with_infinities(delegate, echo):
    echo("float32")
    np.save("x.npy", np.float32([1, np.inf]))
    assert delegate("run", "model.dlg", "x.npy", "--json").data["outputs"][0]["first"] == [1, "inf"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def _zip_of_text():
    with zipfile.ZipFile("bad.npy", "w") as archive:
        archive.writestr("a", "text")


BAD = {
    "missing": (lambda: None, ["bad.npy", "b.npy"], ["bad.npy", "No such file"]),
    "empty": (lambda: Path("bad.npy").touch(), ["bad.npy"], ["not an .npy"]),
    "cut": (lambda: Path("bad.npy").write_bytes(Path("a.npy").read_bytes()[:-3]), ["bad.npy"], ["cut off"]),
    "pickle": (lambda: Path("bad.npy").write_bytes(pickle.dumps(Trap())), ["bad.npy"], ["numpy.save"]),
    "objects": (lambda: np.save("bad.npy", np.array([Trap()])), ["bad.npy"], ["pickled"]),
    "objects in an archive": (lambda: np.savez("bad.npz", a=np.array([Trap()])), ["bad.npz"], ["pickled"]),
    "another zip": (_zip_of_text, ["bad.npy"], ["other than arrays"]),
    "too few": (lambda: None, ["a.npy"], ["no file gives input_1", "float32[2, 3]"]),
    "too many": (lambda: None, ["a.npy", "b.npy", "b.npy"], ["too many"]),
    "twice": (lambda: None, ["a=a.npy", "a=b.npy"], ["twice"]),
    "unknown name": (lambda: np.savez("in.npz", a=A, c=B), ["in.npz"], ["called c"]),
    "a gap": (lambda: np.savez("in.npz", arr_1=A), ["in.npz", "b.npy"], ["arr_0"]),
    "wrong shape": (lambda: np.save("a.npy", A.T), ["a.npy", "b.npy"], ["[2, 3]", "[3, 2]"]),
    "unknown method": (lambda: None, ["--method", "decode"], ["decode", "forward"]),
    "unknown option": (lambda: None, ["a.npy", "b.npy", "--option", "toy.fast=1"], ["fast"]),
}


@pytest.mark.parametrize(("prepare", "arguments", "words"), BAD.values(), ids=BAD)
def test_bad_input_is_named(delegate, subtract, prepare, arguments, words):
    prepare()
    delegate("run", "model.dlg", *arguments, "-o", "out.npy").refused(*words)
    assert not {"out.npy", "unpickled"} & set(os.listdir())


@pytest.mark.parametrize("command", ["run", "inspect", "bench", "compare", "lower"])
def test_a_missing_or_foreign_model_is_named(delegate, command):
    delegate(command, "nowhere").refused("nowhere", "No such file")
    Path("notes").write_text("hello")
    delegate(command, "notes").refused("notes is not")


@pytest.mark.parametrize("command", ["run", "bench"])
def test_the_weights_checksum_can_be_skipped(delegate, save, command):
    graph, weight = Graph(), np.arange(1000, dtype=np.float32)
    graph.outputs = [graph.add(ops.OPS["add"](), graph.input("x", TensorType(A.dtype, (1,))), graph.constant(weight))]
    save(graph)
    np.save("x.npy", weight[:1])
    model, runs = Path("model.dlg"), ["--runs", 1] if command == "bench" else []
    model.write_bytes(model.read_bytes().replace(weight.tobytes(), (-weight).tobytes()))
    delegate(command, model, "x.npy", *runs).refused("damaged")
    assert delegate(command, model, "x.npy", *runs, "--no-check-weights").status == 0


@pytest.mark.parametrize(
    ("command", "flag"), [("run", "--output"), ("run", "--method"), ("compare", "--against"), ("bench", "--trace")]
)
def test_an_empty_value_is_not_taken_for_the_default(delegate, subtract, command, flag):
    outcome = delegate(command, "model.dlg", "a.npy", "b.npy", flag, "")
    assert (outcome.status, outcome.out) == (2, "") and f"{flag[2:]} is empty" in outcome.err


def test_a_full_disk_under_standard_output_is_named():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "delegate_sdk.cli", "backends"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot write to standard output: No space left" in done.stderr


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_standard_error_that_cannot_be_written_stops_nothing(echo, redirection):
    def run(*arguments):
        command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "delegate_sdk.cli", "run"]
        return subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=False)

    echo("float32")
    np.save("x.npy", np.float64([0.1, 2]))  # which is rounded, with a note
    done = run("model.dlg", "x.npy", "-o", "y.npy", "--json")
    assert (done.returncode, json.loads(done.stdout)["file"]) == (0, "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.float32([0.1, 2]))
    assert [(done.returncode, done.stdout) for done in (run("absent.dlg"), run("--absent"))] == [(1, ""), (2, "")]


@pytest.mark.parametrize("command", ["run x.npy", "compare x.npy", "bench x.npy --runs=1", "bench --runs=1", "inspect"])
def test_limits_bound_the_file_and_the_call(delegate, save, mlp, x, command):
    save(mlp(symbol("batch", 1, 8)))
    name, *rest = command.split()
    assert delegate(name, "model.dlg", *rest, "--limit=nodes=100", "--limit=arena_bytes=10000").status == 0
    delegate(name, "model.dlg", *rest, "--limit=nodes=3").refused("over the limit of 3")
    if rest:
        np.save("x.npy", np.tile(x, (4, 1)))
        sized = [] if "x.npy" in rest else ["--size=batch=8"]
        delegate(name, "model.dlg", *rest, *sized, "--limit=arena_bytes=500").refused("'batch': 8", "limit of 500")


@pytest.mark.parametrize(("given", "words"), [("size=1", "arena_bytes"), ("nodes=0", "positive"), ("rank=1e3", "1e3")])
def test_a_malformed_limit_is_named(delegate, given, words):
    outcome = delegate("inspect", "model.dlg", "--limit", given)
    assert outcome.status == 2 and words in outcome.err


def test_a_calibration_file_with_no_samples_is_named(tmp_path):
    np.save(path := str(tmp_path / "none.npy"), np.zeros((0, *A.shape), A.dtype))
    with pytest.raises(InputError, match=r"none\.npy holds no samples"):
        read_samples(path, [Slot("a", "a", TensorType(A.dtype, A.shape))], print)


def test_outputs_never_clobber_inputs(delegate, subtract):
    os.symlink("a.npy", "soft.npy")
    os.link("b.npy", "hard.npy")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    for output in ("a.npy", "./a.npy", "soft.npy", "hard.npy", "model.dlg"):
        delegate("run", "model.dlg", "a.npy", "b=b.npy", "-o", output).refused("overwrite")
        delegate("bench", "model.dlg", "a.npy", "b.npy", "--trace", output).refused("overwrite")
    delegate("inspect", "model.dlg", "--html", "model.dlg").refused("overwrite")
    delegate("inspect", "model.dlg", "--html", ".").refused("folder")
    delegate("inspect", "model.dlg", "--html", "no/page.html").refused("does not exist")
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(str(path)) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("out", "old")]


def test_backends_reports_broken_plugins_and_goes_on(delegate, install):
    install("broken", "print('noise'); import no_such_driver")
    install("quitter", "raise SystemExit('no card')")
    install(
        "future",
        "from plugin_toy import *\n@hookimpl\ndef delegate_backend(): return Backend('future', hook_version=99)",
    )
    found = {entry["name"]: entry for entry in delegate("backends", "--json").data["backends"]}
    assert "no_such_driver" in found["broken"]["error"]
    assert "no card" in found["quitter"]["error"]
    assert "99" in found["future"]["error"]
    assert (found["toy"]["error"], found["toy"]["version"], found["toy"]["options"]["shy"]) == (None, "2.5", False)
    assert "toy 2.5 (plugin-toy)" in delegate("backends").out


@pytest.mark.parametrize("command", [found.name for found in pkgutil.iter_modules(commands.__path__)])
def test_help_has_an_example_and_json(delegate, command):
    status, out, _ = delegate(command, "--help")
    assert status == 0 and f"example:\n  delegate {command}" in out and "--json" in out


def test_only_lowering_imports_torch(subtract):
    script = """
import sys
from delegate_sdk.cli import main
assert main(["run", "model.dlg", "a.npy", "b.npy", "--reference"]) == 0
assert main(["bench", "model.dlg", "--reference", "--profile", "--runs", "1"]) == 0
assert main(["compare", "model.dlg", "a.npy", "b.npy", "--reference", "--against", "model.dlg"]) == 0
assert main(["inspect", "model.dlg", "--html", "page.html"]) == 0
assert main(["lower", "missing.pt2"]) == 1
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
