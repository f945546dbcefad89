"""Files that earlier releases saved still load, and still give their outputs."""

from pathlib import Path

import numpy as np
import pytest
from support import format_samples

import delegate_sdk
from delegate_sdk.format.container import FORMAT_VERSION
from delegate_sdk.format.reader import read_program

GOLDEN = Path(__file__).parent / "golden"
each_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def check(path, backend, **settings):
    assert backend in {step["backend"] or "host" for step in read_program(path).describe()["steps"]}
    with np.load(path.with_suffix(".npz")) as stored, delegate_sdk.load(path, **settings) as session:
        assert set(session.methods) == {key.partition(".")[0] for key in stored}
        for name, method in session.methods.items():
            for call in range(2):
                inputs, outputs = (
                    [stored[key] for key in stored if key.startswith(f"{name}.{call}.{side}.")]
                    for side in ("in", "out")
                )
                results = (*method(*inputs), *inputs[: name == "mutating"])  # which changes its first input
                for got, want in zip(results, outputs, strict=True):
                    # Sums may be ordered differently, on another CPU or backend. Codes must be the same.
                    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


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
