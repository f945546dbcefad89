"""Ctrl-C at the worst moment of starting a thread."""

import contextlib
import signal
import threading
from unittest import mock


@contextlib.contextmanager
def ctrl_c_in_thread_start():
    """Once, as `Thread.start` waits for its thread, between giving up a condition's lock and taking it back."""
    start, main, pressed = threading.Thread.start, threading.get_ident(), threading.Event()

    def wait():
        condition = threading.Condition(threading.Lock())
        restore = condition._acquire_restore

        def interrupted(state):
            if not pressed.is_set():
                pressed.set()
                signal.pthread_kill(main, signal.SIGINT)
            restore(state)

        condition._acquire_restore = interrupted
        with condition:
            condition.wait(0)

    def slow_start(thread):
        start(thread)
        wait()  # the real one is skipped if the new thread is quick

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(threading.Thread, "start", slow_start):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
