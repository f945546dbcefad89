"""A method's steps, prepared for one set of sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError, InputError, RefusedError
from delegate_sdk.format.program import Variant
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, TensorType, Value
from delegate_sdk.ir.signature import Signature, Tree
from delegate_sdk.runtime.step import LoadedStep

if TYPE_CHECKING:
    from delegate_sdk.runtime.state import State


class _Output(NamedTuple):
    slot: int
    type: TensorType
    shape: tuple[int, ...]
    reused: int | None  # the slot that it updates in place
    offered: bool  # whether the executable may allocate it


class _Call(NamedTuple):
    loaded: LoadedStep
    run: Run
    inputs: list[int]
    outputs: list[_Output]
    finished: list[int]
    changes_state: bool  # as it runs, so that a failure from here on leaves the state half changed


class Plan:
    """Values live in numbered slots: the inputs and state first."""

    def __init__(
        self, variant: Variant, steps: Sequence[LoadedStep], signature: Signature, sizes: Mapping[str, int]
    ) -> None:
        made = [value for step in variant.steps for value in step.outputs]
        slots = {value: i for i, value in enumerate(dict.fromkeys((*variant.inputs, *made, *variant.outputs)))}
        self._blank: list[Any] = [value.data if value.is_constant else None for value in slots]
        state = dict(zip(signature.reads, variant.inputs[signature.arguments.leaves :], strict=True))
        first_write = signature.result.leaves
        previous = {
            new: state[name] for name, new in zip(signature.writes, variant.outputs[first_write:], strict=False)
        }
        readers = Counter((*(value for step in variant.steps for value in step.inputs), *variant.outputs))
        last_reader = {
            value: index for index, step in enumerate(variant.steps) for value in (*step.outputs, *step.inputs)
        }
        kept = set(variant.outputs)
        returned = zip(variant.outputs, _leaf_kinds(signature.result), strict=False)
        only_returned = {value for value, kind in returned if kind == "tensor" and readers[value] == 1}
        in_place: set[Value] = set()
        self.calls: list[_Call] = []
        for index, loaded in enumerate(steps):
            step, outputs = loaded.step, []
            pairs = step.updates if previous and loaded.executable.updates_in_place else {}
            allocates = type(loaded.executable).allocate is not Executable.allocate
            for position, value in enumerate(step.outputs):
                target = step.inputs[pairs[position]] if position in pairs else None
                reused = slots[target] if target and previous.get(value) is target and readers[target] == 1 else None
                if reused is not None:
                    in_place.add(value)
                type_ = value.type.substitute(sizes)
                if min(type_.static_shape, default=0) < 0:
                    raise InputError(f"the model cannot run with sizes {dict(sizes)}: {value.name} would be {type_}")
                outputs.append(
                    _Output(slots[value], type_, type_.static_shape, reused, allocates and value in only_returned)
                )
            finished = [slots[v] for v in (*step.inputs, *step.outputs) if last_reader[v] == index and v not in kept]
            operands, changes = [slots[value] for value in step.inputs], not in_place.isdisjoint(step.outputs)
            self.calls.append(
                _Call(loaded, loaded.plan(sizes), operands, outputs, finished, changes or loaded.owns_state)
            )
        self.stateful = bool(signature.reads or signature.writes or any(loaded.owns_state for loaded in steps))
        # An array goes uncopied to one owner at most: the state that it is, or else its first taker.
        free, self._results = set(made) - in_place, []
        for position, value in enumerate(variant.outputs):
            write = position - first_write
            is_state = (
                value in in_place
                and 0 <= write < len(signature.writes)
                and state[signature.writes[write]] is previous[value]
            )
            self._results.append((slots[value], not (is_state or value in free)))
            free.discard(value)

    def run(self, inputs: Sequence[Array], state: State) -> list[Array]:
        slots = self._blank.copy()
        slots[: len(inputs)] = inputs
        for loaded, run, operands, outputs, finished, changes_state in self.calls:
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
        return [np.array(slots[slot], order="C") if copy else slots[slot] for slot, copy in self._results]


def _leaf_kinds(tree: Tree) -> Iterator[str]:
    if tree.kind in ("tensor", "number"):
        yield tree.kind
    for child in tree.children:
        yield from _leaf_kinds(child)
