"""A session's locks. Calls run side by side; a reset, a close or a fork waits for them, and holds new ones back."""

import _thread
import contextlib
import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any

FORK_WAIT_SECONDS = 5.0  # bounded, since a call may need a lock that the forking thread holds
_RLock: Any = _thread.RLock


class _Lock(_RLock):  # type: ignore[misc]
    """A reentrant lock that `with` never leaves held, wherever a KeyboardInterrupt lands.

    Python raises one as a Python function starts or a C function returns. So `__exit__` must stay the one in C, and
    `__enter__` must not: on 3.14, its return is outside what the block protects.
    """

    def __enter__(self, then: Callable[[], None] | None = None) -> None:
        try:
            self.acquire()
            if then:
                then()
        except BaseException:
            try:  # noqa: SIM105, since `suppress` could itself be interrupted
                self.release()
            except RuntimeError:  # the interrupt came while we waited
                pass
            raise


class _Holding:
    """`with lock`, which runs `then` once it has the lock."""

    def __init__(self, lock: _Lock, then: Callable[[], None]) -> None:
        self.lock, self._then = lock, then

    def __enter__(self) -> None:
        self.lock.__enter__(self._then)

    __exit__: Any = property(operator.attrgetter("lock.__exit__"))


class _Locks(dict[Hashable, _Lock]):
    def __missing__(self, key: Hashable) -> _Lock:
        return self.setdefault(key, _Lock())  # atomic, so two threads get the same one


class _Gate:
    """Whoever holds its lock and has shut it is alone. There is nothing to undo but that lock: a call reopens it."""

    def __init__(self) -> None:
        self.lock, self._is_shut = _Lock(), False
        self.calls: set[weakref.ref[_Lock]] = set()

    def shut(self, deadline: float | None = None) -> None:
        """Waits for the calls in flight; or until `time.monotonic()` passes the deadline."""
        self._is_shut = True
        for call in _alive(self.calls):
            if deadline is None:
                with call:
                    pass
            elif call.acquire(timeout=_left(deadline)):
                call.release()

    def admit(self, call: _Lock) -> None:
        if self._is_shut and not self.lock._is_owned():
            call.release()
            with self.lock:
                self._is_shut = False
                call.acquire()


class _PerThread(threading.local):
    def __init__(self, gate: _Gate) -> None:
        self.lock = _Lock()
        self.admitted = _Holding(self.lock, functools.partial(gate.admit, self.lock))
        with gate.lock:
            gate.calls.add(weakref.ref(self.lock, gate.calls.discard))


class Turns:
    """Each thread holds a lock of its own during a call. Unlike a count of calls, that survives a KeyboardInterrupt."""

    def __init__(self) -> None:
        self.renew()
        _all_turns.add(weakref.ref(self, _all_turns.discard))

    def renew(self) -> None:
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


_all_turns: set[weakref.ref[Turns]] = set()
_forking = threading.local()


def _alive(references: set[weakref.ref[Any]]) -> list[Any]:
    """Copying a set is atomic, which iterating over a WeakSet is not."""
    return [found for reference in references.copy() if (found := reference()) is not None]


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def _before_fork() -> None:
    """A call in flight would leave the child half its state, and perhaps a locked BLAS."""
    _forking.held, deadline = contextlib.ExitStack(), time.monotonic() + FORK_WAIT_SECONDS
    for turns in sorted(_alive(_all_turns), key=id):  # one order, for two threads that fork at once
        if turns.gate.lock.acquire(timeout=_left(deadline)):
            _forking.held.callback(turns.gate.lock.release)
            turns.gate.shut(deadline)


def _after_fork() -> None:
    _forking.held.close()


def _after_fork_in_child() -> None:
    _after_fork()
    for turns in _alive(_all_turns):
        turns.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
