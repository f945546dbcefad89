"""One session, many threads: calling, planning, resetting and closing at once."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from delegate_sdk import DelegateError
from delegate_sdk.runtime.step import MAX_PLANS

from .served_models import (
    ROWS,
    WAIT,
    Hold,
    assert_right,
    each_runner,
    eventually,
    expected,
    noise,
    program,
    scripted,
    serve,
    stateful_program,
)

ONES, FIRST = np.ones(3, np.float32), np.array([0])


@each_runner
def test_each_thread_gets_its_own_answer(runner):
    with serve(program(runner)) as session, ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda i: assert_right(session.run, runner, i % 8), range(200)))


@each_runner
@pytest.mark.filterwarnings("ignore:the sizes")
def test_threads_plan_and_evict_while_others_run(runner):
    sizes = [size for rows in range(1, 2 * MAX_PLANS) for size in (rows, ROWS, rows)]
    with serve(program(runner, True)) as session, ThreadPoolExecutor(6) as callers:
        list(callers.map(lambda rows: assert_right(session.run, runner, 0, rows), sizes))


def test_a_known_shape_does_not_wait_for_planning():
    session, executable = scripted()
    session.run(ONES)
    executable.planning = hold = Hold()
    with ThreadPoolExecutor(1) as other:
        planned = other.submit(session.run, ONES[:2])
        assert hold.reached.wait(WAIT)
        assert session.run(ONES)[0].tolist() == [-1] * 3 and not planned.done()
        hold.released.set()
        assert planned.result()[0].tolist() == [-1] * 2


@each_runner
def test_stateful_calls_take_turns(runner):
    x = noise()
    with serve(stateful_program(runner)) as session, ThreadPoolExecutor(6) as callers:
        results = list(callers.map(lambda i: session.run(x, FIRST), range(100)))
    assert sorted(count[0] for _, count, _ in results) == list(range(1, 101))
    for y, count, cache in results:
        assert cache[0] == count[0]
        np.testing.assert_allclose(y, expected(runner, 0, ROWS), 1e-4, 1e-4)


@each_runner
def test_a_reset_among_busy_threads_is_whole(runner):
    x, seen, done = noise(), [], threading.Event()

    def call(slot):
        while not done.is_set():
            _, count, cache = session.run(x, np.array([slot]))
            assert cache[slot] == cache.max() == count[0]  # a cache from before the reset would hold more
            seen.append(count[0])

    with serve(stateful_program(runner)) as session, ThreadPoolExecutor(3) as callers:
        busy = [callers.submit(call, slot) for slot in range(3)]
        try:
            for resets in range(1, 11):
                eventually(lambda: seen.count(3) == resets)  # noqa: B023
                session.reset()
        finally:
            done.set()
        assert [future.result() for future in busy] == [None] * 3


@each_runner
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.filterwarnings("ignore:the sizes")
def test_closing_under_load_gives_right_answers_and_then_a_clear_error(runner, dynamic):
    session, calls = serve(program(runner, dynamic)), []

    def call(run):
        with pytest.raises(DelegateError, match=r"^the session is closed"):
            for i in itertools.count():
                assert_right(run, runner, 0, 1 + i % 50 if dynamic else ROWS)
                calls.append(i)

    with ThreadPoolExecutor(4) as callers:
        busy = [callers.submit(call, session.run) for _ in range(4)]
        try:
            eventually(lambda: len(calls) > 20)
        finally:
            session.close()
        assert [future.result() for future in busy] == [None] * 4
    session.close()
    with pytest.raises(DelegateError, match="closed"):
        session.reset()


@pytest.mark.parametrize("stage", ["during", "planning"])
def test_an_executable_is_never_closed_under_a_call(stage):
    (session, executable), hold = scripted(), Hold()
    setattr(executable, stage, hold)
    with ThreadPoolExecutor(2) as others:
        call = others.submit(session.run, ONES)
        assert hold.reached.wait(WAIT)
        closing = others.submit(session.close)
        time.sleep(0.05)
        early = executable.closes
        hold.released.set()
        closing.result()
    assert (early, executable.closes, call.result()[0].tolist()) == (0, 1, [-1] * 3)


def test_an_executable_that_is_not_thread_safe_has_one_caller_at_a_time():
    (session, executable), inside = scripted(thread_safe=False), threading.Lock()

    def alone():
        assert inside.acquire(blocking=False)
        time.sleep(0.001)
        inside.release()

    executable.during = executable.planning = alone
    with ThreadPoolExecutor(4) as callers:
        totals = list(callers.map(lambda n: session.run(np.ones(n % 10, np.float32))[0].sum(), range(40)))
    assert totals == [-(n % 10) for n in range(40)]


def test_a_signal_handler_may_close_the_session_that_it_interrupted():
    session, executable = scripted(thread_safe=False)
    executable.during = lambda: signal.raise_signal(signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, lambda *_: session.close())
    try:
        assert session.run(ONES)[0].tolist() == [-1] * 3 and executable.closes == 0
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(DelegateError, match="closed"):
        session.run(ONES)
    session.close()
    assert executable.closes == 1
