"""The provider with no Python, as CMake builds it."""

import os
import subprocess
from pathlib import Path

import onnxruntime
import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def headers():
    assert "ONNXRUNTIME_INCLUDE" in os.environ, "set it to ONNX Runtime's headers, or use `make test-onnxruntime`"
    return f"-I{os.environ['ONNXRUNTIME_INCLUDE']}"


@pytest.fixture(scope="module")
def library(headers, tmp_path_factory):
    build = tmp_path_factory.mktemp("cmake")
    subprocess.run(
        ["cmake", "-S", HERE.parent, "-B", build, "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS=-Werror"], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "libdelegate_onnxruntime.so"


@pytest.fixture(scope="module")
def app(cc, headers, library):
    (host,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.1.*")
    library.with_name("libonnxruntime.so.1").symlink_to(host)  # the wheel lacks the name that programs ask for
    program = cc(HERE / "app.c", library.with_name("app"), headers, host, f"-Wl,-rpath,{library.parent}")
    return lambda model, **env: subprocess.run([program, library, model], env=env, capture_output=True, text=True)


def test_a_c_program_runs_a_model_with_backends_from_the_environment(app, config, probe, embedded, beside):
    for model in (embedded, beside):
        done = app(model, DELEGATE_ONNXRUNTIME_BACKENDS=f"{probe.library}:{config['backends']['xnnpack_like']}")
        assert (done.returncode, done.stdout) == (0, "0 2 0 4\n"), done.stderr


def test_a_c_program_with_no_backends_is_told_where_to_name_them(app, embedded):
    done = app(embedded)
    assert done.returncode == 1
    assert "needs the backend xnnpack_like" in done.stderr and "DELEGATE_ONNXRUNTIME_BACKENDS" in done.stderr


def test_an_older_host_gets_an_error(cc, headers, library):
    program = cc(HERE / "old_host.c", library.with_name("old"), headers, library, f"-Wl,-rpath,{library.parent}")
    said = subprocess.check_output([program], text=True)
    assert said.startswith("0 factories") and "needs ONNX Runtime 1.24 or later, and this is 1.23.0" in said


def test_a_build_with_no_headers_says_where_to_get_them(tmp_path):
    done = subprocess.run(["cmake", "-S", HERE.parent, "-B", tmp_path, "-DONNXRUNTIME_INCLUDE="], capture_output=True)
    assert done.returncode and b"onnxruntime-cpp" in done.stderr
