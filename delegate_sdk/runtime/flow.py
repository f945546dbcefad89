"""Runs a variant that branches, loops, or reads sizes from its data. Each step is planned when it is reached."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.format.limits import Footprint, LoadLimits, check_held
from delegate_sdk.format.parts import ControlStep, Step, Variant
from delegate_sdk.ir import Array, Value, dims
from delegate_sdk.ops.control import bounds_problem
from delegate_sdk.runtime.plan import Call, gather, perform, plan_call, sized
from delegate_sdk.runtime.step import MAX_PLANS, LoadedStep
from delegate_sdk.runtime.turns import Turns
from delegate_sdk.runtime.wiring import Wire, Wiring

if TYPE_CHECKING:
    from delegate_sdk.runtime.state import State


class _Planned(NamedTuple):
    call: Call
    output_bytes: list[int]
    needed_bytes: int  # those, and what it holds inside


class Flow:
    """What all calls to the variant share, whatever their sizes."""

    def __init__(
        self, variant: Variant, wiring: Wiring, loaded: Mapping[int, LoadedStep], limits: LoadLimits, turns: Turns
    ) -> None:
        self.wiring, self.limits, self._loaded, self._turns = wiring, limits, loaded, turns
        self.bodies = {
            id(body): Wiring(body, loaded, {i: i for i in range(step.carried) if body is step.bodies[-1]})
            for step in variant.walk()
            if isinstance(step, ControlStep)
            for body in step.bodies
        }
        self._plans = {id(step): OrderedDict[tuple[int, ...], _Planned]() for step in variant.calls}

    def planned(self, wire: Wire, step: Step, sizes: Mapping[str, int], held: int, in_body: bool) -> _Planned:
        plans, key = self._plans[id(step)], tuple([sizes[name] for name in step.dimensions])
        try:
            plans.move_to_end(key)
            return plans[key]
        except KeyError:
            pass
        own = dict(zip(step.dimensions, key, strict=True))
        footprint = Footprint(own)
        outputs = [footprint.of(value) for value in step.outputs]
        needed = sum(outputs) + footprint.inside(step.graph)
        check_held(held + needed, own, self.limits)
        with self._turns.locks["planning"]:
            plans[key] = planned = _Planned(plan_call(wire, self._loaded[id(step)], own, in_body), outputs, needed)
            while len(plans) > MAX_PLANS:
                plans.popitem(last=False)
        return planned


class FlowPlan(NamedTuple):
    """A flow, and the sizes that one set of input shapes gives."""

    flow: Flow
    sizes: Mapping[str, int]
    stateful: bool

    def run(self, inputs: Sequence[Array], state: State) -> list[Array]:
        held = sum(array.nbytes for array in inputs)
        return _Run(self.flow, dict(self.sizes), state).steps(self.flow.wiring, inputs, held)


class _Run:
    """One call. `held` is always the bytes that the steps around the current one keep alive."""

    def __init__(self, flow: Flow, sizes: dict[str, int], state: State) -> None:
        self._flow, self._sizes, self._state, self._iterations = flow, sizes, state, 0

    def steps(self, wiring: Wiring, inputs: Sequence[Array], held: int) -> list[Array]:
        slots, taken = wiring.blank.copy(), [0] * len(wiring.blank)
        slots[: len(inputs)] = inputs
        for wire in wiring.wires:
            step = wire.step
            if isinstance(step, Step):
                planned = self._flow.planned(wire, step, self._sizes, held, wiring is not self._flow.wiring)
                check_held(held + planned.needed_bytes, self._sizes, self._flow.limits)
                perform(planned.call, slots, self._state)
                made = planned.output_bytes
            else:
                made = self._control(wire, step, slots, held)
            for target, size in zip(wire.outputs, made, strict=True):
                taken[target.slot] = size if target.reused is None else 0
                held += taken[target.slot]
            for slot in wire.finished:
                held -= taken[slot]
        return gather(wiring, slots)

    def _control(self, wire: Wire, step: ControlStep, slots: list[Any], held: int) -> list[int]:
        results = _KINDS[step.kind](self, step, [slots[slot] for slot in wire.inputs], held)
        self._check_shapes(step.outputs, results)
        for target, result in zip(wire.outputs, results, strict=True):
            slots[target.slot] = result
        for slot in wire.finished:
            slots[slot] = None
        return [result.nbytes for result in results]

    def _shape(self, value: Value) -> tuple[int, ...]:
        try:
            return sized(value, self._sizes).static_shape
        except GraphError as error:
            raise InputError(f"the model cannot run with sizes {self._sizes}: {error}") from None

    def _check_shapes(self, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        for value, array in zip(values, arrays, strict=True):
            if array.shape != value.shape:
                _check_shape(value, array, self._shape(value))

    def _define(self, step: ControlStep, symbol: dims.Symbol, size: int) -> None:
        if problem := bounds_problem(symbol, size):
            raise InputError(f"{step.outputs[0].name}: {problem}")
        self._sizes[symbol.name] = size

    def _count(self, step: ControlStep, iterations: int) -> None:
        self._iterations += iterations
        if self._iterations > (limit := self._flow.limits.iterations):
            raise InputError(
                f"the loop {step.outputs[0].name} passes the limit of {limit} iterations in one call; if it is meant "
                "to run that long, load with limits=LoadLimits(iterations=...), or --limit iterations=N"
            )

    def _body(self, body: Variant, inputs: Sequence[Array], held: int) -> list[Array]:
        return self.steps(self._flow.bodies[id(body)], inputs, held)

    def measure(self, step: ControlStep, inputs: list[Array], held: int) -> list[Array]:
        self._define(step, step.defines[0], int(inputs[0]))
        return [inputs[0].copy()]

    def cond(self, step: ControlStep, inputs: list[Array], held: int) -> list[Array]:
        body = step.bodies[0 if inputs[0] else 1]
        self._check_shapes(body.inputs, inputs[1:])
        results = self._body(body, inputs[1:], held)
        for value, result in zip(step.outputs, results, strict=True) if step.defines else ():
            for dim, size in zip(value.shape, result.shape, strict=True):
                if (symbol := dims.as_symbol(dim)) and symbol in step.defines:
                    self._define(step, symbol, size)
        return results

    def _own_carried(self, step: ControlStep, inputs: list[Array], held: int) -> int:
        """The body may overwrite them, so they are copied once. Returns the bytes held from then on."""
        held += sum(array.nbytes for array in inputs[: step.carried])
        check_held(held, self._sizes, self._flow.limits)
        inputs[: step.carried] = [np.array(array, order="C") for array in inputs[: step.carried]]
        return held

    def _carry(self, step: ControlStep, inputs: list[Array], results: Sequence[Array]) -> None:
        for index in range(step.carried):
            _check_shape(step.outputs[index], results[index], inputs[index].shape)
            inputs[index] = results[index]

    def while_(self, step: ControlStep, inputs: list[Array], held: int) -> list[Array]:
        test, body = step.bodies
        self._check_shapes((*test.inputs, *body.inputs), inputs * 2)
        held = self._own_carried(step, inputs, held)
        while self._body(test, inputs, held)[0]:
            self._count(step, 1)
            self._carry(step, inputs, self._body(body, inputs, held))
        return inputs[: step.carried]

    def scan(self, step: ControlStep, inputs: list[Array], held: int) -> list[Array]:
        (body,), first, end = step.bodies, step.carried, step.carried + step.scanned
        whole, length = inputs[first:end], len(inputs[first])
        self._count(step, length)
        held += sum(map(Footprint(self._sizes).of, step.outputs[first:]))
        held = self._own_carried(step, inputs, held)
        stacks = [np.empty(self._shape(value), value.dtype) for value in step.outputs[first:]]
        for value, array in zip((*step.inputs[first:end], *step.outputs[first:]), (*whole, *stacks), strict=True):
            _check_shape(value, array, (length, *array.shape[1:]))
        for index in range(length):
            inputs[first:end] = [array[index, ...] for array in whole]
            if not index:
                self._check_shapes(body.inputs, inputs)
            results = self._body(body, inputs, held)
            self._carry(step, inputs, results)
            for value, stack, item in zip(body.outputs[first:], stacks, results[first:], strict=True):
                _check_shape(value, item, stack.shape[1:])
                stack[index] = item
        return [*inputs[:first], *stacks]


_KINDS: dict[str, Callable[[_Run, ControlStep, list[Array], int], list[Array]]] = {
    "measure": _Run.measure,
    "cond": _Run.cond,
    "while": _Run.while_,
    "scan": _Run.scan,
}


def _check_shape(value: Value, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(
            f"the model cannot run on these inputs: {value.name} has the shape {list(array.shape)}, where a branch "
            f"or a loop needs {list(shape)}"
        )
