"""Tells someone at a terminal what long work is doing."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.5


@contextmanager
def stage(text: str) -> Iterator[None]:
    """Prints `text` on standard error, if that is a terminal and the block takes a noticeable time."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"{text} ...", file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
