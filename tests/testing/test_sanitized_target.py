"""What a sanitizer finds on a target fails the kit's checks, though every result is right."""

import sys
import types
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import c_builds
from support.small_graphs import F32, chain, floats

from delegate_sdk import ops
from delegate_sdk.hooks import Backend, Payload, hookimpl
from delegate_sdk.testing import check, verify


def check_sloppy(mode):
    sources = c_builds.RUNTIME / "tools" / "run.c", Path(__file__).with_name("sloppy.c")
    target = c_builds.program("sanitized", *sources, flags=("-DDLG_LINKED_BACKEND", "-Ddlg_backend_entry=sloppy_entry"))
    backend = types.SimpleNamespace(
        delegate_backend=hookimpl(lambda: Backend("sloppy", library=sources[1].with_suffix(".so"))),
        delegate_partition=hookimpl(lambda node: True),
        delegate_serialize=hookimpl(lambda graph: Payload(target=mode)),
    )
    check(backend, chain(floats(4), ops.OPS["relu"]()), [np.array([-1, 2, -3, 4], F32)], target=target)


@pytest.mark.parametrize(
    ("mode", "problem"),
    [("leaks", r"failed as it exited: .*byte\(s\) leaked"), ("overreads", "delegate-run stopped: its status was 1")],
)
def test_check_fails(mode, problem):
    check_sloppy("sound")
    with pytest.raises(AssertionError, match=problem):
        check_sloppy(mode)


@pytest.mark.parametrize("jobs", [0, 1])
def test_verify_reports_a_target_that_fails_as_it_exits(jobs):
    run = Path(sys.executable).with_name("delegate-run")
    target = ["sh", "-c", '"$@"; echo leaked >&2; exit 23', "-", run, "--backend", LIBRARY]
    failures = verify("xnnpack_like", ["erf"], cases=1, target=target, jobs=jobs).failures
    assert {(failure.op, failure.problem) for failure in failures} == {
        ("erf", "on the target, delegate-run failed as it exited: its status was 23; leaked")
    }
