"""Sends one graph through lower, save, load and run, and says what went wrong."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program, Variant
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
    ) -> None:
        self.plugin = plugin = find_plugin(backend)
        self.tolerance = tolerance or plugin.backend.tolerance
        self._targets = find_targets([plugin], {plugin.name: options or {}})
        self._load_options = {plugin.name: load_options or {}}
        build_options(plugin.name, plugin.backend.load_options, load_options)

    def lower(self, graph: Graph) -> Program:
        return lower_graphs({"forward": (graph.copy(), positional_signature(graph))}, {}, self._targets, False)

    def problem(self, graph: Graph, calls: Calls, program: Program | None = None) -> str | None:
        """The first thing that is wrong with the backend's handling of `graph`."""
        try:
            program = program or self.lower(graph)
            with np.errstate(all="ignore"):  # NaN is among the inputs on purpose
                return next(self._problems(graph.copy(), calls, program), None) if is_delegated(program) else None
        except Exception as error:  # a backend's shortcut runs with nothing of the core's around it
            return str(error) if isinstance(error, DelegateError) else f"{type(error).__name__}: {error}"

    def _problems(self, graph: Graph, calls: Calls, program: Program) -> Iterator[str]:
        simplify(graph)
        signature = positional_signature(graph)
        sizes = [bind_sizes(graph.inputs, [array.shape for array in call], signature) for call in calls]
        expected = [Expectation(graph.copy(s), call, self.tolerance) for s, call in zip(sizes, calls, strict=True)]
        with tempfile.TemporaryDirectory() as folder:
            program.save(Path(folder) / "case.dlg")
            program = read_program(Path(folder) / "case.dlg")
            # First, so that an overrun lands in guard bytes and not in the heap.
            yield from self._guarded(program, sizes[0], calls[0], expected[0])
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
            if (library := self.plugin.backend.library) and all(step.native for step in variant_of(program).calls):
                yield from self._from_c(Path(folder) / "case.dlg", library, calls, expected)
            if all(step.payload.keep_graph for step in variant_of(program).calls):
                with open_program(program, 1, True) as session:
                    if wrong := expected[0].mismatch(session.run(*calls[0])):
                        yield f"with the payload's graph on the reference runtime, {wrong}"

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
