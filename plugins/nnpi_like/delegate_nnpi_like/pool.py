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
    while inboxes:
        inboxes.pop().put(None)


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

    def submit(self, worker: int, job: Callable[[], None]) -> None:
        while len(self._inboxes) <= worker:
            inbox = _Inbox()
            thread = threading.Thread(target=_serve, args=(inbox,), name="nnpi_like core", daemon=True)
            thread.start()
            self._threads.append(thread)
            self._inboxes.append(inbox)
        self._inboxes[worker].put(job)

    def close(self) -> None:
        with self.lock:
            _stop(self._inboxes)
            while self._threads:
                self._threads.pop().join()


@functools.cache
def _blas_libraries() -> list[Any]:
    """Found once: the search takes milliseconds. numpy's is loaded by now."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


class _SingleThreadedBlas:
    """Keeps a chunk on its own thread while any call runs. The last call to end restores the process's setting."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._restore: list[tuple[Any, int]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                counts = ((library, library.get_num_threads()) for library in _blas_libraries())
                self._restore = [(library, count) for library, count in counts if count and count > 1]
                for library, _ in self._restore:
                    library.set_num_threads(1)
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            while self._restore and not self._holders:
                library, count = self._restore.pop()
                library.set_num_threads(count)

    def after_fork(self) -> None:
        self._lock, self._holders = threading.Lock(), 0


single_threaded_blas = _SingleThreadedBlas()
_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _after_fork() -> None:
    single_threaded_blas.after_fork()
    for pool in _pools:
        pool.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
