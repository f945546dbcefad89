import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from delegate_cuda_dq import cpu
from delegate_cuda_dq.gpu import choice, compiler, driver, pipeline

REAL_GPU = bool(os.environ.get("DELEGATE_REAL_GPU"))  # `make gpu-check` sets it; having no GPU is then a failure


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    monkeypatch.setattr(choice, "_devices", fresh := choice._Devices())
    cpu._isa.cache_clear()
    yield
    for opened in fresh.opened.values():
        opened.close()


@pytest.fixture(params=cpu.ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, request.param)


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    if not shutil.which("g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs g++: apt-get install g++")
    program = tmp_path_factory.mktemp("kernel") / "host_launch"
    flags = ["-std=c++17", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    source = Path(__file__).with_name("host_launch.cpp")
    subprocess.run(["g++", *flags, "-I", Path(str(compiler.SOURCE)).parent, source, "-o", program], check=True)
    return program


@pytest.fixture
def fake(launcher, monkeypatch):
    from .fake_driver import FakeDriver

    double, real = FakeDriver(launcher), driver.bindings
    monkeypatch.setattr(driver, "bindings", lambda name: double if name == "driver" else real(name))
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 1 << 20)
    return double


@pytest.fixture
def gpu(request):
    """The real GPU under `make gpu-check`, and otherwise the double."""
    if not REAL_GPU:
        request.getfixturevalue("fake")


@pytest.fixture
def real_gpu():
    if not REAL_GPU:
        pytest.skip("needs an NVIDIA GPU: run make gpu-check on a machine with one")


@pytest.fixture
def no_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
