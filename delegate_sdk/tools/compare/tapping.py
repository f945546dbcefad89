"""Sees the values inside a delegate, with its partition and fusion unchanged.

A payload's graph is already optimized, so a copy that also returns each node's results needs only serializing
and loading. The copy runs beside the real step, whose results alone go on to later steps.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.program import Program, Step
from delegate_sdk.hooks import Decline, Executable, Payload, Run
from delegate_sdk.hooks.options import build_options
from delegate_sdk.ir import Array, Graph, Value
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.tools.calls import named_outputs, nest
from delegate_sdk.tools.compare.measures import real
from delegate_sdk.tools.watching import watched_session

Options = Mapping[str, Mapping[str, Any]]


class Observed(NamedTuple):
    """One step of a call."""

    step: Step
    graph: Graph  # with every size filled in
    values: dict[Value, Array]  # of `graph`: its edges, and all results if `untapped` is empty
    untapped: str  # why only the edges were seen
    on_reference: bool


class Call(NamedTuple):
    steps: list[Observed]
    outputs: dict[str, Array]  # as real numbers
    results: list[Value]  # the variant's value for each output


def observe(
    program: Program, name: str, inputs: Sequence[Array], loader: StepLoader, limits: LoadLimits, options: Options
) -> Call:
    """Runs one call. `options` are those that the program was lowered with."""
    steps: list[Observed] = []

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        run = executable.plan(graph)

        def observed(operands: Sequence[Array], results: Sequence[Array]) -> None:
            before = [operand.copy() for operand in operands]  # state may be updated in place
            run(operands, results)
            edges = dict(zip((*graph.outputs, *graph.inputs), (*(r.copy() for r in results), *before), strict=True))
            on_reference = type(executable) is Reference
            inside = _run_tapped(executable, _tapped(graph), before) if on_reference else None
            found = _inside(step, graph, before, results, loader, options) if inside is None else inside
            if isinstance(found, Decline):
                steps.append(Observed(step, graph, edges, found.reason, on_reference))
            else:
                steps.append(
                    Observed(step, graph, dict(zip(_taps(graph), found, strict=True)) | edges, "", on_reference)
                )

        return observed

    method, arrays = program.methods[name], [array.copy() for array in inputs]
    args, kwargs = nest(method, arrays)
    with watched_session(program, name, loader, limits, watch) as session:
        outputs = named_outputs(method, session.run(*args, **kwargs), arrays)
    ran = {id(seen.step) for seen in steps}
    variant = next(each for each in method.variants if {id(step) for step in each.steps} == ran)
    count = method.signature.result.leaves
    results = [*variant.outputs[:count], *variant.outputs[count + len(method.signature.writes) :]]
    reals = {key: real(array, value.type) for (key, array), value in zip(outputs.items(), results, strict=True)}
    return Call(steps, reals, results)


def _taps(graph: Graph) -> list[Value]:
    return [*graph.outputs, *(value for node in graph.nodes for value in node.outputs if not graph.is_output(value))]


def _tapped(graph: Graph) -> Graph:
    copy = graph.copy()
    copy.outputs = _taps(copy)
    return copy


def _run_tapped(executable: Executable, graph: Graph, operands: Sequence[Array]) -> list[Array]:
    results = [np.empty(value.type.static_shape, value.dtype) for value in graph.outputs]
    executable.plan(graph)(operands, results)
    return results


def _inside(
    step: Step, sized: Graph, operands: Sequence[Array], untapped: Sequence[Array], loader: StepLoader, options: Options
) -> list[Array] | Decline:
    if not step.payload.keep_graph:
        return Decline("its payload is opaque")
    if len(_taps(sized)) == len(sized.outputs):
        return list(untapped)
    graph = _tapped(step.graph)
    plugin = loader.plugin(step)
    settings = build_options(plugin.name, plugin.backend.options, options.get(plugin.name))
    try:
        answer = plugin.call("delegate_serialize", "a graph with taps", graph=graph, options=settings)
        if isinstance(answer, Decline):
            return Decline(f"it refuses extra outputs: {answer.reason}")
        payload = answer if isinstance(answer, Payload) else Payload(answer or b"")
        payload = dataclasses.replace(payload, data=bytes(payload.data))
        executable = loader(
            dataclasses.replace(
                step,
                graph=graph,
                outputs=graph.outputs,
                updates={},
                payload=payload,
                backend_version=plugin.backend.version,
            )
        )
        try:
            results = _run_tapped(executable, graph if sized is step.graph else _tapped(sized), operands)
        finally:
            executable.close()
    except Exception as error:  # the untapped step ran, so its edges can still be compared
        return Decline(f"it fails with extra outputs: {error if isinstance(error, DelegateError) else repr(error)}")
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind in "fV") for a, b in zip(untapped, results, strict=False)):
        return Decline(
            "its results change when inner values are made outputs, so those would mislead; "
            "if it was lowered with options, give them with --lowering-option"
        )
    return results
