"""The executable of a backend that has a library: Python's side of the backend ABI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from delegate_sdk.errors import FormatError, InputError
from delegate_sdk.format.blobs import aligned_bytes
from delegate_sdk.format.limits import LoadLimits, check_limit, check_workspace
from delegate_sdk.format.parts import Step
from delegate_sdk.hooks import Executable, Run, Span
from delegate_sdk.ir import Array, Graph

if TYPE_CHECKING:
    from delegate_sdk import _native


@dataclass(slots=True)
class LibraryRun:
    plan: _native.Plan
    state: Array | None

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.plan.run((*inputs, *outputs), self.state)

    def marks(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[tuple[str, str, str, int]]:
        """Runs, and gives the node, op, kernel and end in nanoseconds of each piece of work."""
        marks: list[tuple[str, str, str, int]] = []
        self.plan.run((*inputs, *outputs), self.state, marks)
        return marks


class Library(Executable):
    thread_safe = True  # the host makes calls take turns if the backend needs that

    def __init__(self, native: _native.Step, step: Step, limits: LoadLimits, updates_in_place: bool) -> None:
        self._native, self._step, self._limits, self.updates_in_place = native, step, limits, updates_in_place
        self._state: Array | None = None

    def plan(self, graph: Graph) -> Run:
        return self.plan_at(graph._sizes)

    def plan_at(self, sizes: Mapping[str, Any]) -> Run:
        """Needs no graph, whose copy would take longer than the library's planning."""
        from delegate_sdk._native import Plan

        shapes = tuple(value.type.substitute(sizes).static_shape for value in (*self._step.inputs, *self._step.outputs))
        try:
            plan = Plan(self._native, shapes, tuple(sizes), np.array([*sizes.values()], np.int64))
        except OverflowError:
            raise InputError(f"the model cannot run with sizes {dict(sizes)}: a size overflows 64 bits") from None
        except InputError as error:
            if sizes:
                raise
            raise FormatError(f"the file's own sizes do not fit its payload ({error}); lower the model again") from None
        check_workspace(self._step, plan.workspace_bytes, sizes, self._limits)
        return LibraryRun(plan, self._state)

    def shortcut(self, run: Run, fallback: Callable[..., Any], single: bool) -> Callable[..., Any] | None:
        return run.plan.shortcut(fallback, single) if isinstance(run, LibraryRun) else None

    def profile(self, run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Span] | None:
        if not isinstance(run, LibraryRun):
            return None
        spans: list[Span] = []
        for node, op, _, end in run.marks(inputs, outputs):
            if spans and spans[-1].node == node:
                spans[-1] = spans[-1]._replace(end_ns=end)
            else:
                spans.append(Span(node, op, spans[-1].end_ns if spans else 0, end))
        return spans

    def device_ns(self, run: Run) -> int | None:
        return run.plan.device_ns() if isinstance(run, LibraryRun) else None

    def close(self) -> None:
        self._native.close()


class StatefulLibrary(Library):
    """One whose backend keeps state for each session."""

    def __init__(self, native: _native.Step, step: Step, limits: LoadLimits, updates_in_place: bool) -> None:
        super().__init__(native, step, limits, updates_in_place)
        check_limit(limits, "arena_bytes", native.state_bytes, f"the bytes of {step.backend}'s state")
        self._state = aligned_bytes(native.state_bytes)
        self.reset()

    def twin(self) -> StatefulLibrary:
        """With the same packed weights, and state of its own. Closing either closes both."""
        return StatefulLibrary(self._native, self._step, self._limits, self.updates_in_place)

    def reset(self) -> None:
        self._native.reset(self._state)
