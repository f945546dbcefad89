"""A session's locks. Calls run side by side; a reset, a close or a fork waits for them, and holds new ones back."""

import contextlib
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

FORK_WAIT_SECONDS = 5.0  # bounded, since a call may need a lock that the forking thread holds


class _PerThread(threading.local):
    def __init__(self, gate: Any, all_locks: set[weakref.ref[Any]]) -> None:
        self.lock: Any = threading.RLock()
        with gate:
            all_locks.add(weakref.ref(self.lock, all_locks.discard))


class Turns:
    """Each thread holds a lock of its own during a call. Unlike a counter, `with` survives a KeyboardInterrupt."""

    def __init__(self) -> None:
        self.renew()
        _all_turns.add(weakref.ref(self, _all_turns.discard))

    def renew(self) -> None:
        self.process = os.getpid()
        self._gate, self._paused = threading.RLock(), False
        self._calls: set[weakref.ref[Any]] = set()
        self._own = _PerThread(self._gate, self._calls)
        # Look a lock up at each use: a forked child has new ones.
        self.locks: defaultdict[Hashable, Any] = defaultdict(threading.RLock)

    def call(self) -> Any:
        """The lock to hold during a call."""
        lock = self._own.lock
        if self._paused and not lock._is_owned():  # locks are not fair, so a busy thread would starve the waiter
            with self._gate:
                pass
        return lock

    @property
    def in_call(self) -> bool:
        """Whether this very thread is in a call, as it may be in a signal handler."""
        return bool(self._own.lock._is_owned())

    @contextlib.contextmanager
    def alone(self, deadline: float | None = None) -> Iterator[None]:
        """Runs with no other thread in a call; or regardless, once `time.monotonic()` passes the deadline."""
        with contextlib.ExitStack() as held:

            def take(lock: Any) -> bool:
                if taken := lock.acquire(timeout=-1 if deadline is None else max(deadline - time.monotonic(), 0)):
                    held.callback(lock.release)
                return bool(taken)

            if take(self._gate):
                held.callback(setattr, self, "_paused", self._paused)
                self._paused = True
                for lock in _alive(self._calls):
                    take(lock)
            yield


_all_turns: set[weakref.ref[Turns]] = set()
_forking = threading.local()


def _alive(references: set[weakref.ref[Any]]) -> list[Any]:
    """Copying a set is atomic, which iterating over a WeakSet is not."""
    return [found for reference in references.copy() if (found := reference()) is not None]


def _before_fork() -> None:
    """A call in flight would leave the child half its state, and perhaps a locked BLAS."""
    _forking.held, deadline = contextlib.ExitStack(), time.monotonic() + FORK_WAIT_SECONDS
    for turns in sorted(_alive(_all_turns), key=id):  # one order, for two threads that fork at once
        _forking.held.enter_context(turns.alone(deadline))


def _after_fork() -> None:
    _forking.held.close()


def _after_fork_in_child() -> None:
    _after_fork()
    for turns in _alive(_all_turns):
        turns.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
