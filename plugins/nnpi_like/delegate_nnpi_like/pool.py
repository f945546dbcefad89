"""The threads that stand for cores. They sleep between calls, and end on close or when nothing refers to them."""

import _thread
import os
import queue
import threading
import weakref
from collections.abc import Callable

from delegate_nnpi_like import blas
from delegate_sdk.hooks import Lock

_CLOSE_WAIT_SECONDS = 1.0
_Inbox = queue.SimpleQueue[Callable[[], None] | None]


def _serve(inbox: _Inbox) -> None:
    blas.limit_worker()
    while job := inbox.get():
        job()
        del job  # it refers to the pool's owner, which must stay collectable


def _start(thread: threading.Thread) -> None:
    """Ctrl-C inside `start` can become a RuntimeError, or leave a lock held. Only the main thread gets Ctrl-C."""
    outcome = queue.SimpleQueue[Exception | None]()

    def start() -> None:
        try:
            thread.start()
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    _thread.start_new_thread(start, ())
    if error := outcome.get():
        raise error


def _stop(inboxes: list[_Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
    inboxes.clear()


class Pool:
    """Hold `lock`, and `settle`, to submit. A forked child starts threads of its own."""

    def __init__(self) -> None:
        self._inboxes: list[_Inbox] = []
        self.lock = Lock("nnpi_like")
        self._forget_threads()
        weakref.finalize(self, _stop, self._inboxes)

    def _forget_threads(self) -> None:
        self._threads: list[threading.Thread] = []
        self._inboxes.clear()
        self.abandon: Callable[[], None] | None = None  # set while the threads may be working on a call
        self._process = os.getpid()

    def submit(self, worker: int, job: Callable[[], None]) -> None:
        while len(self._inboxes) <= worker:
            inbox = _Inbox()
            thread = threading.Thread(target=_serve, args=(inbox,), name="nnpi_like core", daemon=True)
            self._inboxes.append(inbox)
            self._threads.append(thread)
            _start(thread)
        self._inboxes[worker].put(job)

    def settle(self) -> None:
        """Ends the threads of a call that was cut short, which would otherwise write over the next call's values."""
        if self._process != os.getpid():
            self._forget_threads()
        if self.abandon:
            self.abandon()
            self._end_threads()
            self.abandon = None

    def _end_threads(self, seconds: float | None = None) -> None:
        _stop(self._inboxes)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():  # the collector runs on any thread
                thread.join(seconds)
        self._threads.clear()

    def close(self) -> None:
        with self.lock:
            self.settle()
            # The collector may close a session while its thread holds the lock that an ending thread needs.
            self._end_threads(_CLOSE_WAIT_SECONDS)
