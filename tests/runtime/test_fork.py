"""A forked child can use, reset and close a session, whatever the parent's other threads were doing with it."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.fake_backends import backend

from delegate_sdk import DelegateError
from delegate_sdk.hooks import forks

from .served_models import (
    WAIT,
    Hold,
    assert_right,
    body,
    each_runner,
    eventually,
    in_child,
    lower,
    noise,
    program,
    scripted,
    serve,
    stateful_program,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:the sizes")
ONES, FIRST = np.ones(3, np.float32), np.array([0])


@each_runner
def test_children_forked_among_busy_threads_work(runner):
    static, dynamic, stateful = map(serve, (program(runner), program(runner, True), stateful_program(runner)))
    done = threading.Event()

    def use(rows):
        assert_right(static.run, runner)
        assert_right(dynamic.run, runner, 0, rows)
        _, count, cache = stateful.run(noise(), FIRST)
        assert count[0] == cache[0]

    def stay_busy():
        while not done.is_set():
            for rows in range(1, 40):
                if not done.is_set():
                    use(rows)

    def child():
        use(50)
        stateful.reset()
        assert stateful.run(noise(), FIRST)[1] == 1
        for session in (static, dynamic, stateful):
            session.close()

    for rows in range(1, 40):  # works out what to expect: OpenBLAS hangs if a fork meets our own numpy product
        use(rows)
    with ThreadPoolExecutor(2) as others:
        busy = [others.submit(stay_busy) for _ in range(2)]
        try:
            for _ in range(4):
                in_child(child)
        finally:
            done.set()
        assert [future.result() for future in busy] == [None] * 2
    use(2)


def test_a_fork_waits_for_a_stateful_call_so_the_child_has_whole_state():
    session, executable = scripted(stateful=True)
    executable.during = hold = Hold()

    def child():
        assert session.run(noise(), FIRST + 1)[2][:2].tolist() == [1, 2]

    with ThreadPoolExecutor(1) as other:
        other.submit(session.run, noise(), FIRST)
        assert hold.reached.wait(WAIT)
        threading.Timer(0.05, hold.released.set).start()
        in_child(child)
    child()  # the child's call was its own


@pytest.mark.parametrize("stage", ["during", "planning", "state"])
def test_locks_that_a_stuck_call_holds_are_free_in_the_child(stage, monkeypatch):
    monkeypatch.setattr(forks, "WAIT_SECONDS", 0.01)
    (session, executable), hold = scripted(stateful=stage == "state", thread_safe=False), Hold()
    setattr(executable, "planning" if stage == "planning" else "during", hold)
    inputs = (noise(), FIRST) if stage == "state" else (ONES,)

    def child():
        if stage == "state":
            with pytest.raises(DelegateError, match=r"call session\.reset"):
                session.run(*inputs)
        session.reset()
        assert abs(session.run(*inputs)[-1][0]) == 1
        session.close()

    with ThreadPoolExecutor(1) as other:
        call = other.submit(session.run, *inputs)
        assert hold.reached.wait(WAIT)
        try:
            in_child(child)
        finally:
            hold.released.set()
        assert abs(call.result()[-1][0]) == 1


@each_runner
def test_a_child_drops_the_sessions_that_only_other_threads_held(runner):
    own = threading.local()

    def use():
        own.session = getattr(own, "session", None) or serve(program(runner, rows=256, width=256))
        return own.session.run(noise(0, 256, 256))[0].tobytes()

    def child():
        assert use() == want

    assert_right(serve(program(runner)).run, runner)  # what this thread ran before must not change the other's bits
    with ThreadPoolExecutor(1) as other:
        want = other.submit(use).result()
        in_child(child)


def test_a_fork_waits_for_a_load_since_the_child_could_not_finish_its_imports(tmp_path, monkeypatch):
    (tmp_path / "slow_driver.py").write_text("import time; time.sleep(0.3)")
    monkeypatch.syspath_prepend(tmp_path)
    plugin = backend(["relu", "linear"], load=lambda: importlib.import_module("slow_driver") and None)
    lowered = lower(body("host"), plugin)
    with ThreadPoolExecutor(1) as other:
        loading = other.submit(serve, lowered, plugin)
        eventually(lambda: "slow_driver" in sys.modules)
        in_child(lambda: assert_right(serve(lowered, plugin).run, "host"))
        assert_right(loading.result().run, "host")


EXITING = """
import os, signal, sys
from runtime.served_models import *
sessions = {runner: serve(program(runner)) for runner in RUNNERS}
for runner, session in sessions.items():
    assert_right(session.run, runner)
for way in ("untouched", "used", "closed", "dropped"):
    if (pid := os.fork()) == 0:
        signal.alarm(WAIT)
        for runner, session in sessions.items():
            if way == "used":
                assert_right(session.run, runner)
            if way == "closed":
                session.close()
        if way == "dropped":
            sessions.clear()
        sys.exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
"""


def test_children_and_their_parent_exit_through_the_interpreter_s_shutdown():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", EXITING]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=5 * WAIT)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["0"] * 4, "")
