"""C programs built as the docs say: delegate-run, the example, and a CMake project, for this CPU and for aarch64."""

import json
import os
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import c_builds
from support.small_graphs import F32, chain, floats, lowered

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.cli import main
from delegate_sdk.ir import Graph, Quantization, TensorType

from . import c_samples

ROOT = Path(__file__).parents[2]
CLASSIFY = ROOT / "examples" / "classify.c"


def run(*command, status=0, **how):
    done = subprocess.run(command, capture_output=True, text=True, **how)
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout + done.stderr


@pytest.fixture
def delegate_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lowered(chain(floats(2, 3, 4), ops.OPS["neg"]()), ["xnnpack_like"]).save("model.dlg")
    command = Path(sysconfig.get_path("scripts")) / "delegate-run"
    return lambda *words, **how: run(command, "--backend", LIBRARY, *words, **how)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
def test_delegate_run_runs_and_times_a_file(delegate_run, order, version):
    x = np.arange(24, dtype=F32).reshape(2, 3, 4).copy(order)
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, x, version)
    printed = delegate_run("model.dlg", "x.npy", "--output", "y", "--runs", "3", "--threads", "2")
    assert re.fullmatch(
        r"  output neg: float32\[2, 3, 4\]\nload .* ms, first call .* median .* over 3 calls\n", printed
    )
    np.testing.assert_array_equal(np.load("y0.npy"), -x, strict=True)


def test_delegate_run_lists_methods(delegate_run):
    c_samples.program(["embedding"]).save("model.dlg")
    assert delegate_run("model.dlg", "--list") == "embedding\n  input ids: int64[?]\n  output take: float32[?, 16]\n"


def test_a_c_program_reads_scales_and_zero_points(delegate_run):
    graph = Graph()
    x = graph.input("x", TensorType(np.dtype("int8"), (4,), Quantization(0.25, -3)))
    result = x.type.with_dtype(x.dtype, Quantization(0.1, 7))
    graph.outputs = [graph.add(ops.Dequantize(), x), graph.add(ops.Rescale(), x, like=result)]
    lowered(graph, ["xnnpack_like"]).save("model.dlg")
    assert [line.partition(": ")[2] for line in delegate_run("model.dlg", "--list").splitlines()[1:]] == [
        "int8[4], scale 0.25, zero point -3",
        "float32[4]",
        "int8[4], scale 0.100000001, zero point 7",
    ]


WRONG_INPUTS = {
    r"must be float32\[2, 3, 4\], and got float64": lambda path: np.save(path, np.ones((2, 3, 4))),
    "big-endian": lambda path: np.save(path, np.ones((2, 3, 4), ">f4")),
    "not a bool or a number": lambda path: np.save(path, np.array(["text"])),
    "cut off": lambda path: (np.save(path, np.ones((2, 3, 4), F32)), os.truncate(path, 140)),
    r"not a \.npy file": lambda path: Path(path).write_text("1, 2, 3, 4, 5, 6"),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("message", WRONG_INPUTS)
def test_delegate_run_names_what_is_wrong_with_an_input(delegate_run, message):
    WRONG_INPUTS[message]("x.npy")
    assert re.search(message, delegate_run("model.dlg", "x.npy", status=1))


@pytest.mark.parametrize(
    "words", [[], ["model.dlg", "--runs", "0"], ["model.dlg", "--fast", "1"], ["model.dlg", "--output"]]
)
def test_delegate_run_refuses_wrong_flags(delegate_run, words):
    assert re.search("usage|--help|positive integer", delegate_run(*words, status=2))


@pytest.fixture
def classifier(tmp_path):
    """An int8 model, whose results are the same on any CPU; its input; and a check of what classify makes of them."""
    graph = c_samples.program(["int8"], backends=[]).methods["int8"].variants[0].steps[0].graph.copy()
    graph.outputs = [graph.add(ops.Dequantize(), graph.outputs[0])]
    labels = [f"class {index}" for index in range(20)]
    lowered(graph, ["xnnpack_like"], strict=True).save(
        tmp_path / "model.dlg", attachments={"labels": "\n".join(labels).encode()}
    )
    (x := np.random.default_rng(0).standard_normal((1, 2, 3, 3), F32)).tofile(tmp_path / "pixels")
    (logits,) = delegate_sdk.load(tmp_path / "model.dlg").run(x)

    def check(*command, backend=LIBRARY):
        printed = run(*command, tmp_path / "model.dlg", backend, tmp_path / "pixels", tmp_path / "logits")
        assert (printed, (tmp_path / "logits").read_bytes()) == (f"{labels[logits.argmax()]}\n", logits.tobytes())
        (tmp_path / "logits").unlink()

    return check


def test_the_example_builds_against_what_delegate_config_finds(tmp_path, capsys, classifier):
    assert main(["config", "--json"]) == 0
    config = json.loads(capsys.readouterr().out)
    assert config["backends"] == {"xnnpack_like": str(LIBRARY)}
    rpath = f"-Wl,-rpath,{Path(config['library']).parent}"
    run(
        "cc",
        "-Wall",
        "-Werror",
        CLASSIFY,
        f"-I{config['include']}",
        config["library"],
        rpath,
        "-o",
        tmp_path / "classify",
    )
    classifier(tmp_path / "classify")
    assert main(["config", "--backend", "nnpi_like"]) == 1 and "only under Python" in capsys.readouterr().err


def test_the_docs_programs_build_and_run(tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    lowered(chain(floats(1, 4), ops.OPS["neg"]()), ["xnnpack_like"]).save(tmp_path / "model.dlg")
    environment = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}
    examples = re.findall(r"^`(app\.\w+)`:\n\n```\w+\n(.*?)^```\n\n```sh\n(.*?)^```", page, re.M | re.S)
    for name, source, commands in examples:
        (tmp_path / name).write_text(source)
        assert run("bash", "-ec", commands, cwd=tmp_path, env=environment) == "-1\n"
    assert [name for name, *_ in examples] == ["app.c", "app.cpp"]


def install(source, prefix, *options):
    build = prefix.parent / f"build-{source.name}"
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_INSTALL_PREFIX={prefix}", "-DCMAKE_INSTALL_LIBDIR=lib", *options)
    run("cmake", "--build", build, "--target", "install")


def test_cmake_installs_libraries_that_cmake_and_pkg_config_find(tmp_path, classifier):
    c_builds.require("cmake", "pkg-config")
    install(
        c_builds.RUNTIME, tmp_path / "first", "-DCMAKE_C_FLAGS=-Wall -Wextra -Wno-unused-parameter -pedantic -Werror"
    )
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    (project := tmp_path / "project").mkdir()
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nfind_package(delegate 0.2 REQUIRED)\n"
        + "".join(
            f"add_executable({name} {CLASSIFY})\ntarget_link_libraries({name} delegate::{library})\n"
            for name, library in (("shared", "delegate"), ("static", "delegate_static"))
        )
    )
    run("cmake", "-S", project, "-B", project, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", project)
    flags = run(
        "pkg-config", "--cflags", "--libs", "delegate", env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    )
    run("cc", CLASSIFY, *flags.split(), f"-Wl,-rpath,{prefix}/lib", "-o", project / "configured")
    for name in ("shared", "static", "configured"):
        classifier(project / name)
    assert "usage" in run(prefix / "bin/delegate-run", "--help")


def test_a_cross_build_for_aarch64_gives_python_s_bits(tmp_path, classifier):
    compiler, prefix = "aarch64-linux-gnu-gcc", tmp_path / "arm"
    c_builds.require("cmake", compiler, "qemu-aarch64")
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_C_COMPILER={compiler}"]
    install(c_builds.RUNTIME, prefix, *cross)
    install(c_builds.PLUGIN, prefix, *cross, "-DCMAKE_C_FLAGS=-DCOMPACT")  # the same kernels, quicker to compile
    run(
        compiler,
        CLASSIFY,
        f"-I{prefix}/include",
        prefix / "lib/libdelegate.a",
        "-pthread",
        "-ldl",
        "-o",
        tmp_path / "classify",
    )
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    classifier(*emulator, tmp_path / "classify", backend=prefix / "lib/libxnnpack_like.so")
