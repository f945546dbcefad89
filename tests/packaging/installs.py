"""Installs dist/, and the committed HEAD by URL, outside the checkout, and uses them. Run by `make check-install`."""

import email
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
PLUGINS = {f"delegate_{path.parent.name}": path.parent for path in sorted(ROOT.glob("plugins/*/pyproject.toml"))}
SOURCES = {"delegate_sdk": ROOT, **PLUGINS, "delegate_executorch": ROOT / "bridges/executorch"}
del PLUGINS["delegate_tosa"]  # Arm's tools pin other versions of our dependencies; `make test-tosa` installs it
NATIVE_MODULES = ("delegate_sdk._native", "delegate_nnpi_like._native", "delegate_cuda_dq._native")
EXTRAS = "[torch,distributed,text]"


def built(package, suffix=".whl"):
    (path,) = ROOT.glob(f"dist/{package}-*{suffix}")
    return path


class Environment:
    def __init__(self, folder, requirements, with_torch=False):
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.delegate = self.python.with_name("delegate")
        venv.create(folder / "venv", symlinks=True)
        if with_torch:
            self._borrow_packages()
        self.install(*requirements)

    def _borrow_packages(self):
        """Saves installing torch again. Our own are left out, so that their entry points cannot stand in."""
        borrowed = self.folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "delegate" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (next(self.folder.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")

    def install(self, *requirements):
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", *requirements)

    def run(self, *command, status=0):
        # OPENBLAS_CORETYPE would force numpy's BLAS to use instructions that an emulated CPU lacks.
        variables = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "OPENBLAS_CORETYPE")}
        done = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    def do_the_main_job(self):
        self.run(self.python, shutil.copy(Path(__file__).with_name("main_job.py"), self.folder))

    def run_the_file_from_c(self):
        config = json.loads(self.run(self.delegate, "config", "--json").stdout)
        library, backend = Path(config["library"]), config["backends"]["xnnpack_like"]
        assert all(Path(path).is_relative_to(self.folder) for path in (config["include"], library, backend))
        assert (library.name, Path(backend).name) == ("libdelegate.so", "libxnnpack_like.so")
        flags = [f"-I{config['include']}", f"-L{library.parent}", "-ldelegate", f"-Wl,-rpath,{library.parent}"]
        self.run("cc", ROOT / "runtime/tools/run.c", *flags, "-o", "own-run")
        installed = self.python.with_name("delegate-run")
        assert installed.read_bytes().startswith(b"\x7fELF")  # auditwheel may swap a program for a Python script
        for prefix, command in {"own": "./own-run", "installed": installed}.items():
            self.run(command, "model.dlg", "image.npy", "--backend", backend, "--output", prefix)
            np.testing.assert_array_equal(*(np.load(self.folder / name) for name in (f"{prefix}0.npy", "result.npy")))

    def check_backends(self):
        self.run(self.python, "-c", "import " + ", ".join(NATIVE_MODULES))
        listed = json.loads(self.run(self.delegate, "backends", "--json").stdout)["backends"]
        assert {row["name"]: row["error"] for row in listed} == {path.name: None for path in PLUGINS.values()}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    wheels = [f"{built('delegate_sdk')}{EXTRAS}", *map(built, PLUGINS)]
    environment = Environment(tmp_path_factory.mktemp("wheels"), wheels, with_torch=True)
    environment.do_the_main_job()
    return environment


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, full):
    environment = Environment(tmp_path_factory.mktemp("runtime"), map(built, ["delegate_sdk", "delegate_xnnpack_like"]))
    for name in ("model.dlg", "model.pt2", "image.npy", "result.npy"):
        shutil.copy(full.folder / name, environment.folder)
    return environment


@pytest.mark.parametrize("package", SOURCES)
def test_a_distribution_is_whole_typed_and_licensed(package):
    tracked = subprocess.check_output(["git", "ls-files", package], cwd=SOURCES[package], text=True).splitlines()
    with zipfile.ZipFile(built(package)) as wheel, tarfile.open(built(package, ".tar.gz")) as sdist:
        names = set(wheel.namelist())
        info = next(name.partition("/")[0] for name in names if ".dist-info/" in name)
        assert {name.partition("/")[0] for name in names} <= {package, info, info.replace(".dist-info", ".data")}
        assert {f"{package}/py.typed", *(name for name in tracked if not name.endswith((".c", ".h")))} <= names
        metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
        assert metadata["License-Expression"] == "Apache-2.0" and metadata["Summary"] and metadata.get_payload()
        licence = (ROOT / "LICENSE").read_bytes()
        assert wheel.read(f"{info}/licenses/LICENSE") == licence
        assert sdist.extractfile(f"{info.removesuffix('.dist-info')}/LICENSE").read() == licence
    if package == "delegate_sdk":
        assert sorted(metadata.get_all("Provides-Extra")) == ["distributed", "generate", "text", "torch"]


@pytest.mark.parametrize("package", SOURCES)
def test_a_wheel_with_compiled_code_is_manylinux(package):
    with zipfile.ZipFile(built(package)) as wheel:
        is_compiled = any(name.endswith(".so") for name in wheel.namelist())
    for tag in built(package).stem.rpartition("-")[2].split("."):
        assert tag.startswith("manylinux") if is_compiled else tag == "any"


def test_the_wheels_do_the_main_job(full):
    full.check_backends()


def test_a_git_url_does_the_main_job(tmp_path):
    url = "git+" + ROOT.as_uri().replace("///", "//localhost/")  # after `name @`, pip wants a host
    plugins = [f"{url}#subdirectory={path.relative_to(ROOT)}" for path in PLUGINS.values()]
    # `make setup` has already built each one in isolation, which is slow.
    requirements = ["--no-build-isolation", f"delegate-sdk{EXTRAS} @ {url}", *plugins]
    environment = Environment(tmp_path, requirements, with_torch=True)
    environment.do_the_main_job()
    environment.run_the_file_from_c()
    environment.check_backends()


def test_the_runtime_runs_the_file_without_torch(runtime):
    assert "No module named 'torch'" in runtime.run(runtime.python, "-c", "import torch", status=1).stderr
    runtime.run(runtime.delegate, "run", "model.dlg", "image.npy", "-o", "again.npy")
    np.testing.assert_array_equal(np.load(runtime.folder / "again.npy"), np.load(runtime.folder / "result.npy"))


def test_the_wheels_run_the_file_from_c(runtime):
    runtime.run_the_file_from_c()


def test_lowering_without_torch_names_the_extra(runtime):
    command = runtime.run(runtime.delegate, "lower", "model.pt2", "-o", "new.dlg", status=1).stderr
    assert "delegate-sdk[torch]" in command and "Traceback" not in command
    function = runtime.run(runtime.python, "-c", "import delegate_sdk; delegate_sdk.lower(None)", status=1).stderr
    assert "delegate-sdk[torch]" in function.splitlines()[-1]


def test_the_other_plugins_declare_what_they_import(runtime):
    runtime.install(*map(built, PLUGINS))
    runtime.check_backends()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="applies only to x86-64, whose older CPUs it emulates")
def test_the_wheels_run_on_a_cpu_without_avx(runtime):
    if not shutil.which("qemu-x86_64"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs QEMU: apt-get install qemu-user")
    runtime.install(*map(built, PLUGINS))
    script = """if True:
        import numpy as np, delegate_sdk, delegate_nnpi_like._native, delegate_cuda_dq._native
        np.save("old.npy", delegate_sdk.load("model.dlg").run(np.load("image.npy")))
    """
    runtime.run("qemu-x86_64", "-cpu", "Nehalem", runtime.python, "-c", script)  # the oldest that numpy runs on
    np.testing.assert_array_equal(np.load(runtime.folder / "old.npy"), np.load(runtime.folder / "result.npy"))
