"""The lock that backends share."""

import os
import signal
import threading

import pytest

from delegate_sdk import DelegateError
from delegate_sdk.hooks import Lock


def test_a_second_thread_waits():
    lock, order = Lock("chip"), []

    def enter():
        with lock:
            order.append("second")

    other = threading.Thread(target=enter)
    with lock:
        other.start()
        other.join(0.05)
        order.append("first")
    other.join()
    assert order == ["first", "second"]


def test_its_holder_is_refused_by_the_backends_name():
    lock = Lock("chip")
    for _ in range(2):  # the refusal leaves it free afterwards
        with lock, pytest.raises(DelegateError, match="already in a call to chip"), lock:
            pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_it_though_another_thread_held_it():
    lock, held, done = Lock("chip"), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    other = threading.Thread(target=hold)
    other.start()
    held.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            with lock:
                os._exit(0)
        finally:
            os._exit(1)
    done.set()
    other.join()
    assert os.waitpid(child, 0)[1] == 0
