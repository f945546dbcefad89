"""A method's steps, prepared for one set of sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError, InputError, RefusedError
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, TensorType, Value
from delegate_sdk.runtime.step import LoadedStep
from delegate_sdk.runtime.wiring import Wire, Wiring

if TYPE_CHECKING:
    from delegate_sdk.runtime.state import State


class _Output(NamedTuple):
    slot: int
    type: TensorType
    shape: tuple[int, ...]
    reused: int | None  # the slot that it updates in place
    offered: bool  # whether the executable may allocate it


class Call(NamedTuple):
    loaded: LoadedStep
    run: Run
    inputs: list[int]
    outputs: list[_Output]
    finished: list[int]
    changes_state: bool  # as it runs, so that a failure from here on leaves the state half changed


def sized(value: Value, sizes: Mapping[str, int]) -> TensorType:
    type_ = value.type.substitute(sizes)
    if min(type_.static_shape, default=0) < 0:
        raise InputError(f"the model cannot run with sizes {dict(sizes)}: {value.name} would be {type_}")
    return type_


def plan_call(wire: Wire, loaded: LoadedStep, sizes: Mapping[str, int], in_body: bool = False) -> Call:
    """What a body overwrites is its loop's own, and not the session's state."""
    allocates = type(loaded.executable).allocate is not Executable.allocate
    types = [sized(value, sizes) for value in wire.step.outputs]
    outputs = [
        _Output(slot, type_, type_.static_shape, reused, allocates and only_returned)
        for (slot, reused, only_returned), type_ in zip(wire.outputs, types, strict=True)
    ]
    overwrites = not in_body and any(output.reused is not None for output in outputs)
    return Call(loaded, loaded.plan(sizes), wire.inputs, outputs, wire.finished, overwrites or loaded.owns_state)


def perform(call: Call, slots: list[Any], state: State) -> None:
    loaded, run, operands, outputs, finished, changes_state = call
    results: list[Any] = []
    torn = state.torn
    try:
        for slot, type_, shape, reused, offered in outputs:
            array = loaded.allocate(len(results), type_) if offered else None
            if array is None:
                array = np.empty(shape, type_.dtype) if reused is None else slots[reused]
            slots[slot] = array
            results.append(array)
        if changes_state:
            state.torn = True
        run([slots[slot] for slot in operands], results)
    except RefusedError as error:
        if changes_state:
            state.torn = torn
        raise InputError(*error.args) from None
    except (DelegateError, MemoryError):
        raise
    except Exception as error:
        raise loaded.failure("running", error) from error
    for slot in finished:
        slots[slot] = None


def gather(wiring: Wiring, slots: Sequence[Any]) -> list[Array]:
    return [np.array(slots[slot], order="C") if copy else slots[slot] for slot, copy in wiring.results]


class Plan:
    """For a variant with no control, whose sizes are all known before it starts."""

    def __init__(
        self, wiring: Wiring, loaded: Mapping[int, LoadedStep], sizes: Mapping[str, int], stateful: bool
    ) -> None:
        self._wiring, self.stateful = wiring, stateful
        self.calls = [plan_call(wire, loaded[id(wire.step)], sizes) for wire in wiring.wires]

    def run(self, inputs: Sequence[Array], state: State) -> list[Array]:
        slots = self._wiring.blank.copy()
        slots[: len(inputs)] = inputs
        for call in self.calls:
            perform(call, slots, state)
        return gather(self._wiring, slots)
