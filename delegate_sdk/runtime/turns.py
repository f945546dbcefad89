"""A session's locks. Calls run side by side; a reset, a close or a fork waits for them, and holds new ones back."""

import contextlib
import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from delegate_sdk.hooks import forks
from delegate_sdk.hooks.locks import ReentrantLock


class _Holding:
    """`with lock`, which runs `then` once it has the lock."""

    def __init__(self, lock: ReentrantLock, then: Callable[[], None]) -> None:
        self.lock, self._then = lock, then

    def __enter__(self) -> None:
        self.lock.__enter__(self._then)

    __exit__: Any = property(operator.attrgetter("lock.__exit__"))


class _Locks(dict[Hashable, ReentrantLock]):
    def __missing__(self, key: Hashable) -> ReentrantLock:
        return self.setdefault(key, ReentrantLock())  # atomic, so two threads get the same one


class _Gate:
    """Whoever holds its lock and has shut it is alone. There is nothing to undo but that lock: a call reopens it."""

    def __init__(self) -> None:
        self.lock, self._is_shut = ReentrantLock(), False
        self.calls: set[weakref.ref[ReentrantLock]] = set()

    def shut(self, deadline: float | None = None) -> None:
        """Waits for the calls in flight; or until `time.monotonic()` passes the deadline."""
        self._is_shut = True
        for call in forks.alive(self.calls):
            if deadline is None:
                with call:
                    pass
            elif call.acquire(timeout=_left(deadline)):
                call.release()

    def admit(self, call: ReentrantLock) -> None:
        if self._is_shut and not self.lock._is_owned():
            call.release()
            with self.lock:
                self._is_shut = False
                call.acquire()


class _PerThread(threading.local):
    def __init__(self, gate: _Gate) -> None:
        self.lock = ReentrantLock()
        self.admitted = _Holding(self.lock, functools.partial(gate.admit, self.lock))
        with gate.lock:
            gate.calls.add(weakref.ref(self.lock, gate.calls.discard))


class Turns:
    """Each thread holds a lock of its own during a call. Unlike a count of calls, that survives a KeyboardInterrupt."""

    def __init__(self) -> None:
        self._renew()
        forks.watch(self)

    def _renew(self) -> None:
        self.process, self.gate = os.getpid(), _Gate()
        self._own = _PerThread(self.gate)
        # Look a lock up at each use: a forked child has new ones.
        self.locks = _Locks()

    def call(self) -> Any:
        """What to hold, by `with`, during a call."""
        own = self._own
        return own.lock if own.lock._is_owned() else own.admitted

    @property
    def in_call(self) -> bool:
        """Whether this very thread is in a call, as it may be in a signal handler."""
        return bool(self._own.lock._is_owned())

    def alone(self) -> Any:
        """What to hold, by `with`, to run with no other thread in a call."""
        return _Holding(self.gate.lock, self.gate.shut)

    def _before_fork(self, held: contextlib.ExitStack, deadline: float) -> None:
        """A call in flight would leave the child half its state, and perhaps a locked BLAS."""
        if self.gate.lock.acquire(timeout=_left(deadline)):
            held.callback(self.gate.lock.release)
            self.gate.shut(deadline)

    def _in_child(self) -> None:
        self._renew()


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
