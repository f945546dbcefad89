"""Holds BLAS to one thread during calls. With more, a chunk would leave its core, and be summed in another order."""

import functools
import os
import threading
from typing import Any

import threadpoolctl

from delegate_sdk.hooks import Lock


@functools.cache
def _libraries() -> list[Any]:
    """Found once: the search takes milliseconds. numpy's is loaded by now."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def _is_per_thread(library: Any) -> bool:
    """Whether threadpoolctl's limit is the calling thread's alone, and not the process's."""
    api = library.internal_api
    return bool(api == "mkl" or (api == "openblas" and library.threading_layer == "openmp"))


def _set_threads(library: Any, count: int) -> None:
    """For OpenBLAS, this goes around the public method while threadpoolctl lets it.

    That one ignores all threads but the first that asked, until told to forget, and Ctrl-C can leave its lock held.
    """
    if direct := getattr(library, "_real_set_num_threads", None):
        direct(count)
        return
    forget = getattr(library, "clear_controlling_thread", lambda force: None)
    forget(force=True)
    library.set_num_threads(count)
    forget(force=True)


def limit_worker() -> None:
    for library in filter(_is_per_thread, _libraries()):
        _set_threads(library, 1)


class _SingleThreaded:
    """A thread's own limits are restored when its call ends, and the process's when the last call does."""

    def __init__(self) -> None:
        self._lock = Lock("nnpi_like")
        # Threads, not a count, so that a thread's next call repairs what an interrupt left.
        self._process, self._holders = os.getpid(), set[int]()
        self._restore: list[tuple[int | None, Any, int]] = []  # (whose limit, or None for all; library; count)

    def __enter__(self) -> None:
        with self._lock:
            if self._process != os.getpid():  # a forked child has none of its parent's threads
                self._process, self._holders = os.getpid(), set()
            self._holders.add(me := threading.get_ident())
            for library in _libraries():
                if (count := library.get_num_threads() or 1) > 1:
                    self._restore.append((me if _is_per_thread(library) else None, library, count))
                    _set_threads(library, 1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders.discard(me := threading.get_ident())
            for entry in self._restore.copy():
                owner, library, count = entry
                if owner == me or (owner is None and not self._holders):
                    _set_threads(library, count)
                    self._restore.remove(entry)


single_threaded = _SingleThreaded()
