"""Locks that survive Ctrl-C, for sessions and for backends."""

import _thread
import contextlib
import operator
from collections.abc import Callable
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.hooks import forks

_RLock: Any = _thread.RLock


class ReentrantLock(_RLock):  # type: ignore[misc]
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


class Lock:
    """A lock for a backend's own threads or device, to hold by `with`. Ctrl-C or a fork never leaves it held.

    A thread that already holds it, as in a signal handler, gets a DelegateError that names `backend`.
    """

    def __init__(self, backend: str) -> None:
        self._backend, self._lock = backend, ReentrantLock()
        forks.watch(self)

    def __enter__(self) -> None:
        if self._lock._is_owned():
            raise DelegateError(f"this thread is already in a call to {self._backend}; call again once that returns")
        self._lock.__enter__()

    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))

    def _before_fork(self, held: contextlib.ExitStack, deadline: float) -> None:
        """Sessions already wait for their calls."""

    def _in_child(self) -> None:
        self._lock = ReentrantLock()
