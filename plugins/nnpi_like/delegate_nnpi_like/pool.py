"""The threads that stand for cores. They sleep between calls, and end on close or when nothing refers to them."""

import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import threadpoolctl

_Inbox = queue.SimpleQueue[Callable[[], None] | None]


def _serve(inbox: _Inbox) -> None:
    while job := inbox.get():
        job()
        del job  # it refers to the pool's owner, which must stay collectable


def _stop(inboxes: list[_Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
    inboxes.clear()


class Pool:
    """Hold `lock` to submit. A forked child starts threads of its own."""

    def __init__(self) -> None:
        self._inboxes: list[_Inbox] = []
        self.forget_threads()
        _pools.add(self)
        weakref.finalize(self, _stop, self._inboxes)

    def forget_threads(self) -> None:
        self.lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._inboxes.clear()
        self.abandon: Callable[[], None] | None = None  # set while the threads may be working on a call

    def submit(self, worker: int, job: Callable[[], None]) -> None:
        while len(self._inboxes) <= worker:
            inbox = _Inbox()
            thread = threading.Thread(target=_serve, args=(inbox,), name="nnpi_like core", daemon=True)
            self._inboxes.append(inbox)
            self._threads.append(thread)
            thread.start()
        self._inboxes[worker].put(job)

    def settle(self) -> None:
        """Ends the threads of a call that was cut short, which would otherwise write over the next call's values."""
        if self.abandon:
            self.abandon()
            self._end_threads()
            self.abandon = None

    def _end_threads(self) -> None:
        _stop(self._inboxes)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():  # the collector runs on any thread
                thread.join()
        self._threads.clear()

    def close(self) -> None:
        with self.lock:
            self.settle()
            self._end_threads()


@functools.cache
def _blas_libraries() -> list[Any]:
    """Found once: the search takes milliseconds. numpy's is loaded by now."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreadedBlas:
    """Keeps a chunk on its own thread while any call runs. The last call to end restores the process's setting."""

    def __init__(self) -> None:
        self.after_fork()
        self._restore: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                counts = ((library, library.get_num_threads()) for library in _blas_libraries())
                self._restore += [(library, count) for library, count in counts if count and count > 1]
                for library, _ in self._restore:
                    library.set_num_threads(1)
            self._holders.add(threading.get_ident())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders.discard(threading.get_ident())
            while self._restore and not self._holders:
                library, count = self._restore.pop()
                library.set_num_threads(count)

    def after_fork(self) -> None:
        # Threads, not a count, so that a thread's next call repairs what an interrupt left.
        self._lock, self._holders = threading.Lock(), set[int]()


single_threaded_blas = _SingleThreadedBlas()
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _after_fork() -> None:
    single_threaded_blas.after_fork()
    for pool in _pools:
        pool.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
