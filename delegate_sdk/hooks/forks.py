"""The one fork handler. A child has only the thread that forked, so whatever other threads held must be renewed."""

import contextlib
import os
import threading
import time
import weakref
from typing import Any, Protocol

WAIT_SECONDS = 5.0  # bounded, since a call may need a lock that the forking thread holds


class Watcher(Protocol):
    def _before_fork(self, held: contextlib.ExitStack, deadline: float) -> None:
        """May wait until `time.monotonic()` passes the deadline. `held` is closed after the fork, on both sides."""

    def _in_child(self) -> None: ...


_watchers: set[weakref.ref[Watcher]] = set()
_forking = threading.local()


def watch(watcher: Watcher) -> None:
    """For as long as it lives."""
    _watchers.add(weakref.ref(watcher, _watchers.discard))


def alive(references: set[weakref.ref[Any]]) -> list[Any]:
    """Copying a set is atomic, which iterating over a WeakSet is not."""
    return [found for reference in references.copy() if (found := reference()) is not None]


def _before() -> None:
    _forking.held, deadline = contextlib.ExitStack(), time.monotonic() + WAIT_SECONDS
    for watcher in sorted(alive(_watchers), key=id):  # one order, for two threads that fork at once
        watcher._before_fork(_forking.held, deadline)


def _after() -> None:
    _forking.held.close()


def _after_in_child() -> None:
    _after()
    for watcher in alive(_watchers):
        watcher._in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
