"""A step and its executable, whose own exceptions become PluginErrors here."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError, GraphError, InputError, PluginError
from delegate_sdk.format.parts import Step
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, Graph, TensorType
from delegate_sdk.runtime.library import Library
from delegate_sdk.runtime.turns import Turns

MAX_PLANS = 32  # for each method, or each step of one with control; the least recently used goes


class LoadedStep:
    def __init__(self, step: Step, executable: Executable, turns: Turns) -> None:
        self.step, self.executable, self._turns = step, executable, turns
        self.owns_state = type(executable).reset is not Executable.reset

    def _turn(self) -> Any:
        return self._turns.locks[id(self.executable)]

    def _sized(self, sizes: Mapping[str, int]) -> Graph:
        graph = self.step.graph.copy(sizes) if sizes else self.step.graph
        if sizes and self.step.payload.keep_graph:
            try:
                graph.verify()
            except GraphError as error:
                raise InputError(f"the model cannot run with sizes {dict(sizes)}: {error}") from None
        return graph

    def plan(self, sizes: Mapping[str, int]) -> Run:
        if isinstance(self.executable, Library):
            try:
                return self.executable.plan_at(sizes)
            except InputError:
                self._sized(sizes)  # the type rules say more about it
                raise
        graph = self._sized(sizes)
        with self._turn():
            run: Run = self._guarded("planning", self.executable.plan, graph)
        if self.executable.thread_safe:
            return run

        def run_in_turn(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            with self._turn():
                run(inputs, outputs)

        return run_in_turn

    def allocate(self, index: int, type_: TensorType) -> Any:
        if self.executable.thread_safe:
            return self.executable.allocate(index, type_)
        with self._turn():
            return self.executable.allocate(index, type_)

    def shortcut(self, run: Run, fallback: Callable[..., Any], single: bool) -> Callable[..., Any]:
        return self._guarded("making a shortcut for", self.executable.shortcut, run, fallback, single) or fallback

    def reset(self) -> None:
        self._guarded("resetting", self.executable.reset)

    def close(self) -> None:
        self._guarded("closing", self.executable.close)

    def _guarded(self, doing: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except (DelegateError, MemoryError):
            raise
        except Exception as error:
            raise self.failure(doing, error) from error

    def failure(self, doing: str, error: Exception) -> DelegateError:
        who = f"the plugin {self.step.backend}" if self.step.backend else "the reference runtime"
        return PluginError(f"{who} failed while {doing} the step that makes {self.step.outputs[0].name}: {error!r}")


def close_all(steps: dict[int, LoadedStep]) -> None:
    """Empties `steps`, so that of two threads, only one closes each."""
    with contextlib.ExitStack() as closing:  # one that fails must not keep the others' threads alive
        for key in list(steps):
            if step := steps.pop(key, None):
                closing.callback(step.close)
