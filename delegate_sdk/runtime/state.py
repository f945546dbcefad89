"""What a session's methods share. It lives as long as any of them, which may be longer than the Session."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Array
from delegate_sdk.runtime.step import LoadedStep
from delegate_sdk.runtime.turns import Turns

CLOSED = "the session is closed; load the file again"


class OutOfMemoryError(DelegateError, MemoryError):
    """Handlers of either kind catch it."""


def out_of_memory(doing: str, error: MemoryError, advice: str = "free some") -> DelegateError:
    details = f" ({error})" if str(error) else ""
    return OutOfMemoryError(f"out of memory while {doing}{details}; {advice}, or give the process more")


class State:
    def __init__(self, program: Program) -> None:
        self.steps: list[LoadedStep] = []
        self.arrays: dict[str, Array] = {}
        self.turns, self.closed, self.torn = Turns(), False, False
        self.program = program

    def fill(self) -> None:
        for name, initial in self.program.state.items():
            if name in self.arrays:  # in place, so that a large cache is never held twice
                np.copyto(self.arrays[name], initial)
            else:
                self.arrays[name] = np.array(initial, order="C")

    def reset(self) -> None:
        self.torn = True
        self.fill()
        for step in self.steps:
            step.reset()
        self.torn = False

    def free(self) -> None:
        self.program.release_pages()  # now, since graphs are cycles and keep the file mapped until a collection
        steps, self.steps, self.arrays, self.program = self.steps, [], {}, Program({}, {})
        with contextlib.ExitStack() as closing:  # one that fails must not keep the others' threads alive
            for step in steps:
                closing.callback(step.close)

    def __reduce__(self) -> NoReturn:
        raise DelegateError("a session cannot be pickled or copied; pass the file's path, and load it there")

    # Not weakref.finalize: an executable that keeps its shortcut's fallback would then keep us for ever.
    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # Joining a thread would hang at exit, and in a child that is dropping its parent's thread-locals.
        if not exiting() and self.turns.process == os.getpid():
            self.free()
