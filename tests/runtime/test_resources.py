"""Threads and memory: bounded while a session serves, and given back when it ends."""

import ctypes
import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import delegate_sdk
from delegate_sdk import DelegateError
from delegate_sdk.runtime.cpus import MAX_THREADS, thread_count, usable_cpus
from delegate_sdk.runtime.step import MAX_PLANS

from .served_models import (
    assert_right,
    each_runner,
    eventually,
    noise,
    on_linux,
    program,
    resident_bytes,
    scripted,
    serve,
    tasks,
)

threaded = pytest.mark.parametrize("runner", ["xnnpack_like", "nnpi_like"])


def with_workers(runner):
    lowered = program(runner, rows=256, width=256)
    serve(lowered, reference=True).run(noise(0, 256, 256))  # BLAS starts its own first
    before, session = tasks(), serve(lowered, threads=3)
    session.run(noise(0, 256, 256))
    eventually(lambda: len(tasks() - before) <= 2)  # the thread that started a worker may still be ending
    workers = tasks() - before
    assert 1 <= len(workers) <= 2
    return session, workers


@on_linux
@threaded
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_threads_end_with_the_session(runner, how):
    session, workers = with_workers(runner)
    session.close() if how == "closed" else (session := None)
    eventually(lambda: workers.isdisjoint(tasks()))


@on_linux
@threaded
def test_idle_threads_sleep(runner):
    session, workers = with_workers(runner)

    def activity():
        lines = [
            line for worker in workers for line in Path(f"/proc/self/task/{worker}/status").read_text().split("\n")
        ]
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    def asleep():
        before = activity()
        time.sleep(0.1)
        return activity() == before and all("sleeping" in line for line in before if line.startswith("State"))

    eventually(asleep)
    assert session.run(noise(0, 256, 256))[0].shape == (256, 256)


@each_runner
def test_run_outlives_its_session(runner):
    run = serve(program(runner)).run
    gc.collect()
    assert_right(run, runner)
    assert_right(lambda x: run(x=x), runner)


def test_an_executable_is_closed_once_when_the_last_method_is_dropped():
    session, executable = scripted()
    run = session.run
    del session
    assert run(np.ones(1, np.float32))[0] == -1 and executable.closes == 0
    del run
    assert executable.closes == 1


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_heap", "g", "h")]


def allocated_bytes():
    """By malloc, for numpy and native code alike."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Mallinfo
    return (info := ask()).mapped + info.in_heap


@on_linux
@threaded
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_packed_weights_are_freed_with_the_session(runner, how):
    lowered, weights = program(runner, rows=4, width=1024), 2 * 4 << 20
    serve(lowered).run(noise(0, 4, 1024))
    gc.collect()
    before, session = allocated_bytes(), serve(lowered)
    run = session.run
    run(noise(0, 4, 1024))
    loaded = allocated_bytes() - before
    session.close() if how == "closed" else (session := None, run := None)
    gc.collect()
    assert allocated_bytes() - before < min(weights / 50, loaded)


@on_linux
@each_runner
def test_closing_lets_go_of_the_file_at_once(tmp_path, runner):
    program(runner).save(tmp_path / "served.dlg")
    session = delegate_sdk.load(tmp_path / "served.dlg")
    run = session.run
    run(noise())
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    session.close()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(DelegateError, match="closed"):
        run(noise())


def growth(job):
    """In Python's small objects, and in resident bytes, which also sees native code."""
    before = resident_bytes(), sys.getallocatedblocks()
    job()
    return resident_bytes() - before[0], sys.getallocatedblocks() - before[1]


@on_linux
@each_runner
def test_memory_is_flat_over_many_calls(runner):
    run, x = serve(program(runner, rows=2, width=8)).run, noise(0, 2, 8)

    def call(times):
        for _ in range(times):
            run(x)

    call(500)
    # `make soak` gives every runner 100,000. The least that malloc gives, leaked on each of them, is 3 MiB.
    calls = int(os.environ.get("SOAK_CALLS", 100_000 if runner == "xnnpack_like" else 3000))
    # A leak grows in both rounds. The kernel may at any moment turn a few pages into a huge one, which adds 2 MiB once.
    resident, objects = zip(*(growth(lambda: call(calls)) for _ in range(2)), strict=True)
    assert min(resident) < 1 << 20 and max(objects) < 1000


@on_linux
@each_runner
@pytest.mark.filterwarnings("ignore:the sizes")
def test_memory_is_flat_over_1_000_shapes(runner):
    session, warm = serve(program(runner, True, width=32)), 4 * MAX_PLANS
    x = noise(0, 1300 + warm, 32)

    def call(sizes):
        for rows in sizes:
            assert len(session.run(x[:rows])[0]) == rows

    call(range(1300 + warm, 1300, -1))  # the largest first: working memory stays at its peak
    resident, objects = growth(lambda: call(range(1300, 300, -1)))
    assert resident < 2 << 20 and objects < 1000


V1 = "30 1 0:1 {root} {at} rw - cgroup cgroup rw,cpu,cpuacct\n31 1 0:2 / {at}/set rw - cgroup cgroup rw,cpuset"
V2 = "30 1 0:1 {root} {at} rw shared:4 - cgroup2 cgroup2 rw"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


CGROUPS = {
    "v2 in a container": (V2, "/", "0::/", {"cpu.max": "300000 100000\n"}, 3),
    "v2 without a quota": (V2, "/", "0::/", {"cpu.max": "max 100000\n"}, 16),
    "a fraction": (V2, "/", "0::/", {"cpu.max": "250000 100000"}, 2),
    "less than one": (V2, "/", "0::/", {"cpu.max": "10000 100000"}, 1),
    "more than the affinity": (V2, "/", "0::/", {"cpu.max": "6400000 100000"}, 16),
    "a tighter parent": (V2, "/", "0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
    "a tighter child": (V2, "/", "0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "400000 100000"}, 4),
    "v1": (V1, "/", "3:cpuset:/other\n2:cpu,cpuacct:/a\n0::/", v1("a", 500000) | v1("other", 100000), 5),
    "v1 without a quota": (V1, "/", "2:cpu,cpuacct:/", v1(".", -1), 16),
    "v1 under the host's path": (V1, "/docker/1", "2:cpu,cpuacct:/docker/1", v1(".", 200000), 2),
    "nonsense": (V2 + "\n - \nx", "/", "0::/\n?", {"cpu.max": "1 0"}, 16),
    "none": ("", "/", "", {}, 16),
}


@pytest.mark.parametrize(("mounts", "root", "membership", "files", "cpus"), CGROUPS.values(), ids=CGROUPS)
def test_the_default_respects_cgroup_quotas(tmp_path, monkeypatch, mounts, root, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    mount = tmp_path / "c group"
    for name, text in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(text)
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, at=str(mount).replace(" ", r"\040")) + "\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    assert usable_cpus(str(tmp_path)) == cpus


@on_linux
@threaded
def test_the_default_respects_affinity(runner):
    lowered, allowed, x = program(runner, rows=256, width=256), os.sched_getaffinity(0), noise(0, 256, 256)
    serve(lowered, reference=True).run(x)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        before, session = tasks(), serve(lowered, threads=None)
        session.run(x)
        assert thread_count(None) == 1 and tasks() <= before
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("threads", [0, -1, MAX_THREADS + 1, 1 << 70, 2.0, "2", True])
def test_an_absurd_thread_count_is_refused(threads):
    with pytest.raises(DelegateError, match=f"threads must be a positive integer up to {MAX_THREADS}"):
        serve(program("xnnpack_like"), threads=threads)


def test_a_numpy_integer_is_a_thread_count():
    assert_right(serve(program("xnnpack_like"), threads=np.int64(2)).run, "xnnpack_like")
