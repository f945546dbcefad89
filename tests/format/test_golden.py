"""Files that earlier releases saved still load, and still give their outputs."""

import ctypes
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import control_samples, format_samples

import delegate_sdk
from delegate_sdk.format.container import FORMAT_VERSION
from delegate_sdk.format.reader import read_program
from delegate_sdk.testing.c_runtime import CSession, call

GOLDEN = Path(__file__).parent / "golden"
each_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
since_format_2 = pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))


def check_calls(path, methods):
    with np.load(path.with_suffix(".npz")) as stored:
        calls = dict.fromkeys(tuple(key.split(".")[:2]) for key in stored)  # in the order that they were made
        assert set(methods) == {name for name, _ in calls}
        for name, turn in calls:
            inputs, outputs = (
                [stored[key] for key in stored if key.startswith(f"{name}.{turn}.{side}.")] for side in ("in", "out")
            )
            results = (*methods[name](*inputs), *inputs[: name == "mutating"])  # which changes its first input
            for got, want in zip(results, outputs, strict=True):
                # Sums may be ordered differently, on another CPU or backend. Codes must be the same.
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


def check(path, backend, **settings):
    assert backend in {step["backend"] or "host" for step in read_program(path).describe()["steps"]}
    with delegate_sdk.load(path, **settings) as session:
        check_calls(path, session.methods)


@pytest.mark.filterwarnings("ignore:the sizes .* are in none of the buckets")
@pytest.mark.parametrize("reference", [False, True], ids=["plugin", "reference"])
@pytest.mark.parametrize("backend", format_samples.BACKENDS)
@each_version
def test_golden_file_gives_its_outputs(version, backend, reference):
    check(GOLDEN / f"format{version}-{backend}.dlg", backend, reference=reference)


@each_version
def test_golden_opaque_payload_reaches_its_plugin_whole(version):
    path = GOLDEN / f"format{version}-vendor.dlg"
    check(path, "vendor", backends=[format_samples.Vendor])
    with pytest.raises(delegate_sdk.PluginError, match="install the package delegate-vendor"):
        delegate_sdk.load(path)


@pytest.mark.parametrize("reference", [False, True], ids=["plugin", "reference"])
@since_format_2
def test_golden_branches_loops_and_caches_run_from_python(version, reference):
    path = GOLDEN / f"format{version}-flow.dlg"
    check(path, "xnnpack_like", reference=reference)
    assert read_program(path).attachments == control_samples.ATTACHMENTS


@since_format_2
def test_golden_branches_loops_and_caches_run_from_c(version):
    path, data, size = GOLDEN / f"format{version}-flow.dlg", ctypes.c_void_p(), ctypes.c_size_t()
    with CSession(path, [LIBRARY]) as session:
        check_calls(path, {name: partial(session.run, method=name) for name in read_program(path).methods})
        for name, stored in control_samples.ATTACHMENTS.items():
            call("dlg_model_attachment", session.model, name.encode(), ctypes.byref(data), ctypes.byref(size))
            assert ctypes.string_at(data, size.value) == stored
