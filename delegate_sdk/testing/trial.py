"""Sends one graph through lower, save, load and run, and says what went wrong."""

import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.parts import Variant
from delegate_sdk.format.program import Program
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Tolerance
from delegate_sdk.hooks.options import build_options
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.ir import Array, Graph, TensorType
from delegate_sdk.ir.types import UINT8
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.passes.simplify import simplify
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.runtime.session import open_program
from delegate_sdk.runtime.sizes import bind_sizes
from delegate_sdk.testing.agreement import Expectation
from delegate_sdk.testing.c_runtime import CSession, FilePath
from delegate_sdk.testing.remote import Remote
from delegate_sdk.testing.script import script
from delegate_sdk.testing.workers import Crash, apart, still_alive

Calls = Sequence[Sequence[Array]]
_GUARD_BYTES, _GUARD = 256, 0x7B  # as a float of any width, the filling is finite and huge


class Trial:
    """One backend, with its options."""

    def __init__(
        self,
        backend: object,
        options: Mapping[str, Any] | None = None,
        load_options: Mapping[str, Any] | None = None,
        tolerance: Tolerance | None = None,
        target: str | Sequence[str] | None = None,
    ) -> None:
        self._backend, self._is_careful = backend, False
        self._settings = {"options": options, "load_options": load_options, "tolerance": tolerance, "target": target}
        self.plugin = plugin = find_plugin(backend)
        self.tolerance = tolerance or plugin.backend.tolerance
        self._targets = find_targets([plugin], {plugin.name: options or {}})
        self._load_options = {plugin.name: load_options or {}}
        build_options(plugin.name, plugin.backend.load_options, load_options)
        self._remote = None if target is None else Remote(target)
        if self._remote and not plugin.backend.library:
            raise DelegateError(
                f"{plugin.name} has no library, so delegate-run cannot run it; verify it with no target"
            )
        if self._remote:
            self._remote.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> str | None:
        """Ends the target's command until it is next needed, and says what went wrong in that."""
        return self._remote.close() if self._remote else None

    def careful(self) -> Self:
        """One that does each thing in a process of its own, and reports a crash as a problem."""
        other = copy.copy(self)
        other._is_careful = True
        return other

    def script(self, graph: Graph, calls: Calls) -> str:
        return script(self._backend, graph, calls, self._settings)

    def lower(self, graph: Graph) -> Program:
        if self._is_careful and isinstance(crash := apart(lambda: bool(self._lower(graph))), Crash):
            raise DelegateError(f"while lowering, {crash.how}")
        return self._lower(graph)

    def _lower(self, graph: Graph) -> Program:
        return lower_graphs({"forward": (graph.copy(), positional_signature(graph))}, {}, self._targets, False)

    def can_run(self, program: Program) -> bool:
        """A target has no host to leave anything to."""
        return is_delegated(program) and (not self._remote or all(step.native for step in variant_of(program).calls))

    def problem(self, graph: Graph, calls: Calls, program: Program | None = None) -> str | None:
        """The first thing that is wrong with the backend's handling of `graph`."""
        still_alive()
        if not self._is_careful:
            return self._problem(graph, calls, program)
        found = apart(lambda: self._problem(graph, calls, program))
        return found.how if isinstance(found, Crash) else cast(str | None, found)

    def _problem(self, graph: Graph, calls: Calls, program: Program | None) -> str | None:
        try:
            program = program or self._lower(graph)
            with np.errstate(all="ignore"):  # NaN is among the inputs on purpose
                return next(self._problems(graph.copy(), calls, program), None) if self.can_run(program) else None
        except Exception as error:  # a backend's shortcut runs with nothing of the core's around it
            return str(error) if isinstance(error, DelegateError) else f"{type(error).__name__}: {error}"

    def _problems(self, graph: Graph, calls: Calls, program: Program) -> Iterator[str]:
        simplify(graph)
        signature = positional_signature(graph)
        sizes = [bind_sizes(graph.inputs, [array.shape for array in call], signature) for call in calls]
        expected = [Expectation(graph.copy(s), call, self.tolerance) for s, call in zip(sizes, calls, strict=True)]
        with tempfile.TemporaryDirectory() as folder:
            program.save(path := Path(folder) / "case.dlg")
            program = read_program(path)
            steps, library = variant_of(program).calls, self.plugin.backend.library
            on_reference = None
            if all(step.payload.keep_graph for step in steps):
                with open_program(program, 1, True) as session:
                    exact = bool(self.plugin.backend.rounding)
                    on_reference = [session.run(*call) for call in (calls if exact else calls[:1])]
                for expectation, results in zip(expected if exact else (), on_reference, strict=False):
                    expectation.exact = results
            if self._remote:
                for number, results in enumerate(self._remote.results(path.read_bytes(), calls)):
                    if wrong := expected[number].mismatch(results):
                        yield f"on the target, in call {number + 1}, {wrong}"
            else:
                # First, so that an overrun lands in guard bytes and not in the heap.
                yield from self._guarded(program, sizes[0], calls[0], expected[0])
                yield from self._from_python(program, calls, expected)
                if library and all(step.native for step in steps):
                    yield from self._from_c(path, library, calls, expected)
            if on_reference and (wrong := expected[0].mismatch(on_reference[0])):
                yield f"with the payload's graph on the reference runtime, {wrong}"

    def _from_python(self, program: Program, calls: Calls, expected: Sequence[Expectation]) -> Iterator[str]:
        with open_program(program, 2, False, self._load_options, [self.plugin]) as session:
            kept = []
            for number, (call, expectation) in enumerate(zip(calls, expected, strict=True), 1):
                inputs = [np.array(array) for array in call]
                results = session.run(*inputs)
                if wrong := expectation.mismatch(results):
                    yield f"in call {number}, {wrong}"
                if _contents(inputs) != _contents(call):
                    yield f"call {number} changed its inputs"
                kept.append((results, _contents(results)))
                if any(_contents(results) != contents for results, contents in kept):
                    yield f"call {number} overwrote the result of an earlier call"

    def _from_c(self, path: Path, library: FilePath, calls: Calls, expected: Sequence[Expectation]) -> Iterator[str]:
        with CSession(path, [library], threads=2) as session:
            for number, (call, expectation) in enumerate(zip(calls, expected, strict=True), 1):
                if wrong := expectation.mismatch(session.run(*(np.array(array, order="C") for array in call))):
                    yield f"from C, in call {number}, {wrong}"

    def _guarded(
        self, program: Program, sizes: Mapping[str, int], call: Sequence[Array], expectation: Expectation
    ) -> Iterator[str]:
        """Runs a lone step on one thread, into prefilled outputs that lie between guard bytes."""
        variant = variant_of(program)
        step = variant.calls[0]
        if len(variant.calls) > 1 or not set(step.outputs).issuperset(variant.outputs):
            return
        if type(executable := StepLoader(program, 1, False, self._load_options, [self.plugin])(step)) is Reference:
            return
        given = {value: np.array(array) for value, array in zip(variant.inputs, call, strict=True)}
        memory = {value: _between_guards(value.type.substitute(sizes)) for value in step.outputs}
        try:
            run = executable.plan(step.graph.copy(sizes))
            run([given[value] for value in step.inputs], [array for _, array in memory.values()])
        except Exception as error:
            yield f"its plan failed: {type(error).__name__}: {error}"
        finally:
            executable.close()
        for index, (whole, _) in enumerate(memory.values()):
            if (whole[:_GUARD_BYTES] != _GUARD).any() or (whole[-_GUARD_BYTES:] != _GUARD).any():
                yield f"it wrote outside output {index}"
        if wrong := expectation.mismatch([memory[value][1] for value in variant.outputs]):
            yield f"in call 1, {wrong}"


def variant_of(program: Program) -> Variant:
    return program.methods["forward"].variants[0]


def is_delegated(program: Program) -> bool:
    return any(step.backend for step in variant_of(program).calls)


def _contents(arrays: Sequence[Any]) -> list[bytes]:
    return [np.asarray(array).tobytes() for array in arrays]


def _between_guards(type_: TensorType) -> tuple[Array, Array]:
    whole = np.full(int(np.prod(type_.static_shape)) * type_.dtype.itemsize + 2 * _GUARD_BYTES, _GUARD, UINT8)
    return whole, whole[_GUARD_BYTES:-_GUARD_BYTES].view(type_.dtype).reshape(type_.static_shape)
