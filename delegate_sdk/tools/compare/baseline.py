"""The call that another is compared with, frame by frame, in bounded memory."""

import contextlib
from collections.abc import Callable
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.parts import ControlStep
from delegate_sdk.tools.compare.frames import SIZE, Course, Frame, Path, iterations
from delegate_sdk.tools.compare.tapping import Call

KEPT_BYTES = 256 << 20  # of bodies' frames; the call is made again for those that did not fit
_NODE_BYTES = 1000  # roughly, for the Python objects


class _Full(DelegateError):
    """Ends a repeated call early."""


class Baseline:
    """`run(finished)` makes the call, always with the same outcome. `differences` says where the other one parts."""

    def __init__(self, run: Callable[[Callable[[Frame], None]], Call]) -> None:
        self._run, self._room = run, KEPT_BYTES
        self._kept: dict[Path, Frame] = {}
        self._courses: dict[Path, Course] = {}
        self.differences: dict[str, dict[str, Any]] = {}  # the first for each control step
        self.call = run(self._note)
        self._courses[()] = self.call.frame.course

    def _note(self, frame: Frame) -> None:
        if frame.course:
            self._courses[frame.path] = frame.course
        self._keep(frame)

    def _keep(self, frame: Frame) -> None:
        if self._room > 0:
            self._kept[frame.path] = frame
            self._room -= _NODE_BYTES * (1 + sum(len(seen.graph.nodes) for seen in frame.steps))
            self._room -= sum(array.nbytes for seen in frame.steps for array in seen.values.values())

    def _refill(self, first: Path) -> None:
        def finished(frame: Frame) -> None:
            if self._kept or frame.path == first:
                self._keep(frame)
            if self._room <= 0:
                raise _Full

        self._kept, self._room = {}, KEPT_BYTES
        with contextlib.suppress(_Full):
            self._run(finished)

    def beside(self, ours: Frame) -> Frame | None:
        """The same run of the same body, if the baseline made it."""
        self._compare_courses(ours)
        if not ours.path:
            return self.call.frame
        name, role, count = ours.path[-1]
        if count >= self._courses.get(ours.path[:-1], {}).get(name, {}).get(role, 0):
            return None
        if ours.path not in self._kept:
            self._refill(ours.path)
        return self._kept.pop(ours.path, None)

    def _compare_courses(self, ours: Frame) -> None:
        theirs = self._courses.get(ours.path, {}) if ours.whole and not self.call.failure else {}
        for step in (step for step in ours.variant.steps if isinstance(step, ControlStep)):
            name = step.outputs[0].name
            if name in theirs and (mine := ours.course[name]) != theirs[name]:
                shown = step.defines[0].name if step.kind == "measure" else name
                found = {"kind": step.kind, "name": shown, "iteration": iterations(ours.path), "times": 0}
                found |= {"ours": _outcome(mine), "theirs": _outcome(theirs[name])}
                self.differences.setdefault(name, found)["times"] += 1


def _outcome(runs: dict[str, int]) -> int | bool:
    """The size, the number of iterations, or the branch's condition."""
    return runs.get(SIZE, runs.get("body", bool(runs.get("true"))))
