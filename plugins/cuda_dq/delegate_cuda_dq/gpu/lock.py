"""A lock that `with` never leaves held, wherever a KeyboardInterrupt lands."""

import _thread
from typing import Any

from delegate_sdk import DelegateError

_RLock: Any = _thread.RLock  # since it knows its owner


class Lock(_RLock):  # type: ignore[misc]
    """On Python 3.14, an interrupt as a lock's own `__enter__` returns skips `__exit__`, which must stay in C."""

    def __enter__(self) -> None:
        if self._is_owned():  # as in a signal handler
            raise DelegateError("this thread is already in a call to cuda_dq; call again once that returns")
        try:
            self.acquire()
        except BaseException:
            try:  # noqa: SIM105, since `suppress` could itself be interrupted
                self.release()
            except RuntimeError:  # the interrupt came while we waited
                pass
            raise
