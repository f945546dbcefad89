"""Runs a schedule: each thread goes through its tasks, waiting only for those that it reads."""

import time
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delegate_nnpi_like import _native, blas
from delegate_nnpi_like.kernels import task_steps
from delegate_nnpi_like.layout import Layout, Memory
from delegate_nnpi_like.pool import Pool
from delegate_nnpi_like.schedule import Task, assign, dependencies
from delegate_nnpi_like.workspace import Step, Workspace
from delegate_sdk import DelegateError
from delegate_sdk.hooks import Executable, Run, Span
from delegate_sdk.ir import Array, Graph

_LEFT = 1 << 62  # a thread's progress once it has left the call, whether done or failed


class _Entry(NamedTuple):
    task: Task
    waits: list[tuple[int, int]]  # (thread, how many of its tasks must be done)
    steps: list[Step]


class _Call:
    def __init__(self, threads: int, spans: list[Span] | None) -> None:
        self.progress = array("q", bytes(8 * threads))
        self.errors: list[BaseException] = []
        self.spans, self.start_ns = spans, time.perf_counter_ns()

    def work(self, thread: int, entries: Sequence[_Entry]) -> None:
        progress, errors, spans = self.progress, self.errors, self.spans
        try:
            with np.errstate(all="ignore"):
                for done, (task, waits, steps) in enumerate(entries, 1):
                    for other, count in waits:
                        _native.wait_for(progress, other, count)
                    if errors:
                        return
                    start = 0 if spans is None else time.perf_counter_ns() - self.start_ns
                    for step in steps:
                        step()
                    if spans is not None:
                        spans.append(Span(task.name, task.ops, start, time.perf_counter_ns() - self.start_ns, thread))
                    _native.announce(progress, thread, done)
        except BaseException as error:
            errors.append(error)
        finally:
            _native.announce(progress, thread, _LEFT)

    def abandon(self) -> None:
        """Makes every thread leave after its present task, whichever of them ever started."""
        self.errors.append(InterruptedError())
        for thread in range(len(self.progress)):
            _native.announce(self.progress, thread, _LEFT)


class Chip(Executable):
    """All memory and weights are prepared here, at load: a payload has one shape."""

    thread_safe = True  # calls take turns on the pool's lock, which a forked child renews

    def __init__(self, layout: Layout, tasks: Sequence[Task], threads: int, shared: dict[Any, Any]) -> None:
        if any(task.core >= threads for task in tasks):
            tasks = assign(layout, tasks, threads)  # giving whole cores to threads would leave them unevenly loaded
        count = max((task.core for task in tasks), default=0) + 1
        self._pool: Pool = shared.get("pool") or shared.setdefault("pool", Pool())
        self._entries: list[list[_Entry]] = [[] for _ in range(count)]
        memory = Memory(layout)
        spaces = [Workspace(memory, shared) for _ in range(count)]
        finished_at: list[int] = []
        for task, needs in zip(tasks, dependencies(layout, tasks), strict=True):
            waits = {tasks[i].core: finished_at[i] for i in sorted(needs) if tasks[i].core != task.core}
            self._entries[task.core].append(_Entry(task, [*waits.items()], task_steps(task.nodes, spaces[task.core])))
            finished_at.append(len(self._entries[task.core]))
        self._inputs = [memory[value] for value in layout.graph.inputs]
        self._outputs = [memory[value] for value in layout.graph.outputs]

    def plan(self, graph: Graph) -> Run:
        return self._run

    def profile(self, run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Span]:
        spans: list[Span] = []
        self._run(inputs, outputs, spans)
        return sorted(spans, key=lambda span: span.start_ns)

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array], spans: list[Span] | None = None) -> None:
        with self._pool.lock, blas.single_threaded:
            if not self._entries:
                raise DelegateError("the session is closed; load the file again")
            call, others = _Call(len(self._entries), spans), range(1, len(self._entries))
            self._pool.settle()
            for own, given in zip(self._inputs, inputs, strict=True):
                np.copyto(own, given)
            try:
                self._pool.abandon = call.abandon
                for thread in others:
                    self._pool.submit(thread - 1, partial(call.work, thread, self._entries[thread]))
                call.work(0, self._entries[0])
                for thread in others:
                    _native.wait_for(call.progress, thread, _LEFT)
                self._pool.abandon = None
            finally:  # no thread could be started, or the user interrupted
                self._pool.settle()
            if call.errors:
                raise call.errors[0]
            for given, own in zip(outputs, self._outputs, strict=True):
                np.copyto(given, own)

    def close(self) -> None:
        with self._pool.lock:
            self._entries, self._inputs, self._outputs = [], [], []
        self._pool.close()
