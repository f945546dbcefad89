"""What a session's methods share. It lives as long as any of them, which may be longer than the Session."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.blobs import aligned_bytes
from delegate_sdk.format.container import aligned
from delegate_sdk.ir import Array
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.runtime.model import Model
from delegate_sdk.runtime.plans import Plans
from delegate_sdk.runtime.step import LoadedStep, close_all
from delegate_sdk.runtime.turns import Turns

CLOSED = "the session is closed; load the file again"


class OutOfMemoryError(DelegateError, MemoryError):
    """Handlers of either kind catch it."""


def out_of_memory(doing: str, error: MemoryError, advice: str = "free some") -> DelegateError:
    details = f" ({error})" if str(error) else ""
    return OutOfMemoryError(f"out of memory while {doing}{details}; {advice}, or give the process more")


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
        raise DelegateError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r:.60}")
    return int(seed)


class State:
    def __init__(self, model: Model, seed: int) -> None:
        self.model, self.seed, self._token = model, seed, object()
        self._own_steps: dict[int, LoadedStep] = {}
        self.plans: dict[str, Plans] = {}
        self.arrays: dict[str, Array] = {}
        self.changes = 0  # calls that used the state, and resets
        self.turns, self.closed, self.torn = Turns(), False, False

    def open(self) -> None:
        self.plans = self.model.join(self._token, self._own_steps)
        # One aligned block, so that many small caches together get huge pages, which stream faster.
        state = self.model.program.state
        rest = aligned_bytes(sum(aligned(initial.nbytes) for initial in state.values()))
        for name, initial in state.items():
            self.arrays[name] = rest[: initial.nbytes].view(initial.dtype).reshape(initial.shape)
            rest = rest[aligned(initial.nbytes) :]
        self._fill()

    def _fill(self) -> None:
        for name, initial in self.model.program.state.items():
            np.copyto(self.arrays[name], initial)
        if GENERATOR in self.arrays:
            self.arrays[GENERATOR].view(np.uint64)[0] = self.seed

    def reset(self) -> None:
        self.torn, self.changes = True, self.changes + 1
        self._fill()
        for step in (step for plans in self.plans.values() for step in plans.steps.values()):
            step.reset()
        self.torn = False

    def free(self) -> None:
        self.plans, self.arrays = {}, {}
        try:
            close_all(self._own_steps)
        finally:
            self.model.leave(self._token)

    def __reduce__(self) -> NoReturn:
        raise DelegateError("a session cannot be pickled or copied; pass the file's path, and load it there")

    # Not weakref.finalize: an executable that keeps its shortcut's fallback would then keep us for ever.
    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Joining a thread would hang at exit, and in a child that is dropping its parent's thread-locals.
        if not exiting() and self.turns.process == os.getpid():
            self.free()
