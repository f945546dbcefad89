"""Ctrl-C may land anywhere in a call or a reset. It leaves whole state or asks for a reset, and never a held lock."""

import contextlib
import itertools
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

from delegate_sdk import DelegateError

from .served_models import ROWS, WAIT, each_runner, expected, noise, scripted, serve, stateful_program

# An interrupt that lands in a finalizer is reported, and not raised.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
FIRST = np.array([0])


def interrupted(call, after):
    """Whether `call` got as far as a KeyboardInterrupt, raised as the `after`th function in it starts or C returns."""

    def count(frame, event, argument):
        nonlocal after
        after -= event in ("call", "c_return")
        if after < 0:
            raise KeyboardInterrupt  # which also ends the profiling

    try:
        sys.setprofile(count)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt as error:
        return error  # whose frames live on, as they do at a prompt, so no finalizer tidies up for us
    return after < 0


def assert_usable(session):
    """On another thread, which this one's locks would hold up."""
    counts = []

    def use():
        session.reset()
        counts.append(session.run(noise(), FIRST)[1][0])

    other = threading.Thread(target=use, daemon=True)
    other.start()
    other.join(WAIT / 6)
    assert counts == [1]


@each_runner
def test_an_interrupt_at_any_point_leaves_whole_state_or_asks_for_a_reset(runner):
    x, other, outcomes = noise(), noise(1), set()
    with serve(stateful_program(runner)) as session:
        for after in range(10_000):
            session.reset()
            session.run(x, FIRST)
            if not interrupted(lambda: session.run(other, FIRST + 1), after):
                break
            try:
                y, _, cache = session.run(x, FIRST + 2)
            except DelegateError as error:
                assert "reset()" in str(error)
                outcomes.add("torn")
            else:
                np.testing.assert_allclose(y, expected(runner, 0, ROWS), 1e-4, 1e-4)
                outcomes.add(tuple(cache[:3].tolist()))
    assert outcomes == {(1, 0, 2), "torn", (1, 2, 3)}


@pytest.mark.parametrize("action", ["run", "reset"])
def test_an_interrupt_at_any_point_holds_up_no_other_thread(action):
    session, _ = scripted(stateful=True, thread_safe=False)
    x = noise()
    call = session.reset if action == "reset" else lambda: session.run(x, FIRST)
    for after in itertools.count():
        session.reset()
        if not (_error := interrupted(call, after)):
            break
        assert_usable(session)
    assert after > 5


@each_runner
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs signal.setitimer: run it on Linux")
def test_real_signals_leave_no_lock_held(runner, signals=1500):
    session, x, rng = serve(stateful_program(runner)), noise(), random.Random(0)

    def turn():
        session.reset()
        session.run(x, FIRST)

    turn()
    start = time.perf_counter()
    turn()
    seconds, before = min(time.perf_counter() - start, 1e-3), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(signals):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, seconds))
                turn()
                signal.setitimer(signal.ITIMER_REAL, 0)
                time.sleep(0)  # a signal that came in time is raised here at the latest
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert_usable(session)
    session.close()
