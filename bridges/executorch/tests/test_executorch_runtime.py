"""The C++ backend: building it, registering it, and its errors."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import delegate_executorch
import pytest
import torch
from delegate_executorch import registration
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

from delegate_sdk import DelegateError, PluginError


def config(*flags):
    return subprocess.check_output([sys.executable, "-m", "delegate_sdk.cli", "config", *flags], text=True).strip()


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


@pytest.fixture
def inside(lowered, model):
    return lowered(export(model, (torch.randn(3, 8),), dynamic_shapes=[{0: Dim("rows", min=3, max=9)}]))


def test_a_missing_backend_is_named_and_loaded_methods_go_on(inside, model, capfd):
    run, x = inside.load(), torch.randn(4, 8)
    delegate_executorch.register(libraries=[])
    with pytest.raises(RuntimeError):
        inside.load()
    assert "xnnpack_like" in capfd.readouterr().err
    assert_close(run(x), [model(x)])


def test_a_damaged_payload_is_an_error_in_words(inside, model, capfd):
    start, weight = inside.file.index(inside.payloads[0]), model[0].weight.detach().numpy().tobytes()
    for at in (start + 4, start + 200, inside.file.index(weight, start)):
        damaged = bytearray(inside.file)
        damaged[at] ^= 0xFF
        with pytest.raises(RuntimeError):
            inside.load(bytes(damaged))
        assert "damaged" in capfd.readouterr().err


def test_a_size_out_of_bounds_is_an_error_in_words_and_the_next_call_works(inside, model, capfd):
    run, x = inside.load(), torch.randn(4, 8)
    with pytest.raises(RuntimeError):
        run(x[:2])
    assert "rows" in capfd.readouterr().err
    assert_close(run(x), [model(x)])


def test_regions_share_one_pool_of_threads(lowered, declining):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    inside = lowered(export(model, (x := torch.randn(256, 256),)), declining("tanh"))
    inside.load()(x)  # ExecuTorch starts threads of its own
    before = set(os.listdir("/proc/self/task"))
    delegate_executorch.register(threads=4)
    runs = [inside.load(), inside.load()]
    assert_close([run(x) for run in runs], [[model(x)]] * 2)
    assert len(set(os.listdir("/proc/self/task")) - before) == 3


def test_wrong_arguments_of_register_are_refused(tmp_path):
    with pytest.raises(DelegateError, match="threads must be a whole number from 1 to 1024"):
        delegate_executorch.register(0)
    with pytest.raises(PluginError, match=r"absent\.so"):
        delegate_executorch.register(libraries=[tmp_path / "absent.so"])


def test_the_backend_compiles_with_no_warning_and_says_what_it_lacks(tmp_path, monkeypatch):
    host = registration._host()
    core = config("--include"), config("--library")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(DelegateError, match=r"has no C\+\+ headers"):
        registration._compiled(tmp_path, *core)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(DelegateError, match=r"name a C\+\+17 compiler in CXX"):
        registration._compiled(host, *core)
    monkeypatch.setenv("CXX", "c++ -Wall -Wextra -Wshadow -Werror")
    assert [registration._compiled(host, *core)] == [*tmp_path.glob("delegate_executorch/*")]


def test_the_native_template_runs_unchanged(lowered, model, tmp_path, monkeypatch):
    new = [sys.executable, "-m", "delegate_sdk.cli", "new", "mychip", "--native"]
    subprocess.run(new, cwd=tmp_path, check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "mychip"], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    delegate_executorch.register(threads=1)

    model, x = nn.Sequential(*model, nn.Tanh()), torch.randn(3, 8)
    inside = lowered(export(model, (x,)), delegate_executorch.DelegatePartitioner(["mychip"]))
    assert (len(inside.regions), inside.left) == (1, ["tanh"])
    assert_close(inside.load()(x), [model(x)])


@pytest.mark.skipif("EXECUTORCH_CPP" not in os.environ, reason="run make check-executorch-cpp")
def test_a_program_with_no_python_runs_a_region(inside, model, tmp_path):
    cmake, build = shutil.which("cmake", path=sysconfig.get_path("scripts")), tmp_path / "build"
    prefix = f"-DCMAKE_PREFIX_PATH={os.environ['EXECUTORCH_CPP']}"
    subprocess.run([cmake, "-S", Path(__file__).parent / "device", "-B", build, prefix], check=True)
    subprocess.run([cmake, "--build", build], check=True)
    (tmp_path / "model.pte").write_bytes(inside.file)
    library = config("--backend", "xnnpack_like")
    printed = subprocess.check_output([build / "app", library, tmp_path / "model.pte", "5"], text=True)
    wanted = model(torch.arange(40.0).reshape(5, 8) / 8).flatten().repeat(2)
    assert_close(torch.tensor([*map(float, printed.split())]), wanted)
    assert not re.search("libpython|libtorch", subprocess.check_output(["ldd", build / "app"], text=True))
