"""The checks of exercise.c, under sanitizers, and a seeded minute of `make fuzz-c`."""

import re
import subprocess
from pathlib import Path

import pytest
from support import c_builds, control_samples

from delegate_sdk.runtime import c_files

from . import c_fuzzing, c_samples


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "model.dlg"
    # exercise.c gives one size to every axis that varies.
    c_samples.program([name for name in c_samples.METHODS if name != "derived_size"]).save(path)
    return path


def exercise(build, check, path):
    done = subprocess.run(
        [*c_builds.program(build, Path(__file__).with_name("exercise.c")), check, path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return int(done.stdout)


def test_a_call_with_a_known_shape_allocates_nothing(path):
    assert exercise("sanitized", "allocations", path) == 0


@pytest.mark.parametrize(
    "names",
    [["coded_images", "cached"], ["dynamic_linear", "swapping", "embedding"], [*control_samples.METHODS]],
    ids="+".join,
)
def test_failing_each_allocation_in_turn_gives_an_error_and_no_leak(tmp_path, names):
    c_samples.program(names).save(tmp_path / "model.dlg")
    assert exercise("sanitized", "failures", tmp_path / "model.dlg") > 100


def test_threads_share_a_model_with_no_race(path):
    assert exercise("threads", "threads", path) > 0


@pytest.mark.parametrize("build", ["sanitized", "bare"])
def test_memory_threads_and_files_are_replaceable(path, build):
    assert exercise(build, "platform", path) > 0


def test_the_library_has_at_most_64_kb_of_code_and_needs_only_libc():
    assert int(subprocess.check_output(["size", c_files.LIBRARY], text=True).split()[6]) <= 64_000
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "-d", c_files.LIBRARY], text=True))
    assert set(needed) <= {"libc", "libdl", "libpthread", "ld"}
    imported = subprocess.check_output(["nm", "-Du", c_files.LIBRARY], text=True)
    assert not re.search(r"\b(abort|exit|f?printf|f?puts|fwrite|__assert_fail)\b", imported)


def test_a_minute_of_fuzzing_finds_nothing():
    done = c_fuzzing.fuzz(["-seed=1", "-max_total_time=60"], draws=1, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    refused, _, ran = map(int, re.findall(r"\d+", done.stdout))
    assert min(refused, ran) > 500, "the changes no longer reach the checks and the kernels"
