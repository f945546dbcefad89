"""Tells someone at a terminal what long work is doing."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_QUIET_SECONDS = 0.5
_Item = TypeVar("_Item")


def is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def stage(text: str) -> Iterator[None]:
    """Prints `text` on standard error, if that is a terminal and the block takes a noticeable time."""
    if not is_watched():
        yield
        return
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"{text} ...", file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def counted(text: str, items: Iterable[_Item], total: int) -> Iterator[_Item]:
    """The items. As for `stage`, a terminal gets a line, which counts those that are done."""
    quiet_until, shown = time.monotonic() + _QUIET_SECONDS, False
    try:
        for done, item in enumerate(items, 1):
            yield item
            if shown := is_watched() and time.monotonic() >= quiet_until:
                print(f"\r{text}: {done} of {total}", end="", file=sys.stderr, flush=True)
    finally:
        if shown:
            print(file=sys.stderr)
