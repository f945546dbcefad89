"""Feeds a session only the tokens that its cache lacks."""

import threading
import weakref

import numpy as np

from delegate_sdk.ir import Array
from delegate_sdk.runtime.session import Session

_CHUNK = 512  # tokens in a call; working memory grows with it


class Reader:
    """What one session's cache holds. Conversations that share a session share this, and so stay right."""

    def __init__(self) -> None:
        self._held: list[int] = []
        self._changes = 0  # the session's count when it held those
        self._lock = threading.Lock()

    def read(self, session: Session, ids: list[int], can_go_back: bool) -> tuple[Array, int]:
        """The logits after `ids`, and how many of them had to be read."""
        with self._lock:
            if session._state.changes != self._changes:  # someone has called or reset it since
                self._held = []
            start = min(_shared(self._held, ids), len(ids) - 1)
            if start < len(self._held) and not can_go_back:
                start = 0
            self._held = []
            try:
                for at in range(start, len(ids), _CHUNK):
                    chunk = np.array([ids[at : at + _CHUNK]], np.int64)
                    logits = session.run(chunk, np.arange(at, at + chunk.shape[1]))
            except BaseException:
                session.reset()  # a call that was cut short leaves the state half changed
                raise
            self._held, self._changes = ids.copy(), session._state.changes
            return logits[0, -1], len(ids) - start


def _shared(held: list[int], ids: list[int]) -> int:
    if ids[: len(held)] == held:
        return len(held)
    return next((at for at, (old, new) in enumerate(zip(held, ids, strict=False)) if old != new), len(ids))


_readers: weakref.WeakKeyDictionary[Session, Reader] = weakref.WeakKeyDictionary()


def reader_of(session: Session) -> Reader:
    return _readers.setdefault(session, Reader())
