"""Sees the values inside a delegate, with its partition and fusion unchanged.

A payload's graph is already optimized, so a copy that also returns each node's results needs only serializing
and loading. The copy runs beside the real step, whose results alone go on to later steps.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Decline, Executable, Payload, Run
from delegate_sdk.hooks.options import build_options
from delegate_sdk.ir import Array, Graph, Value
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.tools.calls import named_outputs, nest
from delegate_sdk.tools.compare.frames import Frame, Frames, Observed
from delegate_sdk.tools.compare.measures import real
from delegate_sdk.tools.watching import watched_session

Options = Mapping[str, Mapping[str, Any]]
# Runs a step on its operands, a copy of them, and its results. Returns all of its graph's `taps`.
_Tap = Callable[[Sequence[Array], Sequence[Array], Sequence[Array]], list[Array] | Decline]


class Subject(NamedTuple):
    """A call to make."""

    program: Program
    method: str
    inputs: Sequence[Array]
    loader: StepLoader
    limits: LoadLimits
    seed: int


class Call(NamedTuple):
    frame: Frame
    outputs: dict[str, Array]  # as real numbers
    results: list[Value]  # the variant's value for each output
    failure: InputError | None = None  # a call that failed has no outputs


def observe(subject: Subject, options: Options, finished: Callable[[Frame], None]) -> Call:
    """Runs one call, and gives `finished` the frames of its bodies.

    `options` are those that the program was lowered with.
    """
    program, name, inputs, loader, limits, seed = subject
    method, arrays, loader = program.methods[name], [array.copy() for array in inputs], loader.anew()
    frames = Frames(method, finished)
    tapper, order = _Tapper(loader, options), itertools.count()

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        if id(step) in frames.markers:
            return executable.plan(graph)
        on_reference = type(executable) is Reference
        planned = functools.cache(lambda: tapper.plan(step, executable, graph))

        def observed(operands: Sequence[Array], results: Sequence[Array]) -> None:
            before = [operand.copy() for operand in operands]  # state may be updated in place
            found = planned()(operands, before, results)
            after = (result.copy() for result in results)
            values = dict(zip((*graph.outputs, *graph.inputs), (*after, *before), strict=True))
            if not isinstance(found, Decline):
                values = dict(zip(taps(graph), found, strict=True)) | values
            untapped = found.reason if isinstance(found, Decline) else ""
            frames.open[-1].steps.append(Observed(step, graph, values, untapped, on_reference, next(order)))
            if id(step) not in frames.in_bodies:  # it runs once, so its copy's weights can go
                planned.cache_clear()
                tapper.release(id(step))

        return observed

    def load(step: Step) -> Executable:
        return frames.markers.get(id(step)) or loader(step)

    args, kwargs = nest(method, arrays)
    marked = Program({name: frames.method}, program.state)
    with contextlib.closing(tapper), watched_session(marked, name, load, limits, seed, watch) as session:
        try:
            outputs = named_outputs(method, session.run(*args, **kwargs), arrays)
        except InputError as error:  # perhaps the doing of a wrong layer, which the frames so far would show
            if not frames.open:
                raise
            while frames.open[1:]:
                finished(frames.open.pop()._replace(whole=False))
            return Call(frames.open[0]._replace(whole=False), {}, [], error)
    (frame,), count = frames.open, method.signature.result.leaves
    results = [*frame.variant.outputs[:count], *frame.variant.outputs[count + len(method.signature.writes) :]]
    reals = {key: real(array, value.type) for (key, array), value in zip(outputs.items(), results, strict=True)}
    return Call(frame, reals, results)


def taps(graph: Graph) -> list[Value]:
    """In the same order for every copy of a graph, whatever its sizes."""
    return [*graph.outputs, *(value for node in graph.nodes for value in node.outputs if not graph.is_output(value))]


def _tapped(graph: Graph) -> Graph:
    copy = graph.copy()
    copy.outputs = taps(copy)
    return copy


def _planned(executable: Executable, graph: Graph) -> Callable[[Sequence[Array]], list[Array]]:
    run = executable.plan(graph)

    def compute(operands: Sequence[Array]) -> list[Array]:
        results = [np.empty(value.type.static_shape, value.dtype) for value in graph.outputs]
        run(operands, results)
        return results

    return compute


class _Tapper:
    """Loads each step's copy once, however often and at whatever sizes the step runs."""

    def __init__(self, loader: StepLoader, options: Options) -> None:
        self._loader, self._options = loader, options
        self._copies: dict[int, tuple[Executable, Graph] | Decline] = {}  # by the step's id

    def plan(self, step: Step, executable: Executable, sized: Graph) -> _Tap:
        if type(executable) is Reference:  # taps change nothing there, so one run serves
            compute = _planned(executable, _tapped(sized))

            def once(operands: Sequence[Array], copies: Sequence[Array], results: Sequence[Array]) -> list[Array]:
                found = compute(copies)
                for result, array in zip(results, found, strict=False):
                    np.copyto(result, array)
                return found

            return once
        run, inside = executable.plan(sized), self._inside(step, sized)

        def twice(
            operands: Sequence[Array], copies: Sequence[Array], results: Sequence[Array]
        ) -> list[Array] | Decline:
            run(operands, results)
            return inside(copies, results)

        return twice

    def _inside(self, step: Step, sized: Graph) -> Callable[[Sequence[Array], Sequence[Array]], list[Array] | Decline]:
        if not step.payload.keep_graph:
            return lambda operands, results: Decline("its payload is opaque")
        if len(taps(sized)) == len(sized.outputs):
            return lambda operands, results: list(results)
        plugin = self._loader.plugin(step)
        settings = build_options(plugin.name, plugin.backend.options, self._options.get(plugin.name))

        @functools.cache
        def planned() -> Callable[[Sequence[Array]], list[Array]] | Decline:
            if id(step) not in self._copies:
                self._copies[id(step)] = self._load(step, settings)
            if isinstance(copy := self._copies[id(step)], Decline):
                return copy
            return _planned(copy[0], copy[1] if sized is step.graph else _tapped(sized))

        def tap(operands: Sequence[Array], untapped: Sequence[Array]) -> list[Array] | Decline:
            try:
                if isinstance(compute := planned(), Decline):
                    return compute
                results = compute(operands)
            except Exception as error:  # the untapped step ran, so its edges can still be compared
                said = error if isinstance(error, DelegateError) else repr(error)
                return Decline(f"it fails with extra outputs: {said}")
            if all(
                np.array_equal(a, b, equal_nan=a.dtype.kind in "fV") for a, b in zip(untapped, results, strict=False)
            ):
                return results
            return Decline(
                "its results change when inner values are made outputs, so those would mislead; "
                "if it was lowered with options, give them with --lowering-option"
            )

        return tap

    def _load(self, step: Step, settings: Any) -> tuple[Executable, Graph] | Decline:
        graph, plugin = _tapped(step.graph), self._loader.plugin(step)
        answer = plugin.call("delegate_serialize", "a graph with taps", graph=graph, options=settings)
        if isinstance(answer, Decline):
            return Decline(f"it refuses extra outputs: {answer.reason}")
        payload = answer if isinstance(answer, Payload) else Payload(answer or b"")
        payload = dataclasses.replace(payload, data=bytes(payload.data))
        step = dataclasses.replace(step, graph=graph, outputs=graph.outputs, updates={}, payload=payload)
        return self._loader(dataclasses.replace(step, backend_version=plugin.backend.version)), graph

    def release(self, key: int) -> None:
        if (copy := self._copies.pop(key, None)) and not isinstance(copy, Decline):
            copy[0].close()

    def close(self) -> None:
        for key in list(self._copies):
            self.release(key)
