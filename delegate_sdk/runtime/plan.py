"""A method's steps, prepared for one set of sizes."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.errors import DelegateError, GraphError, InputError, PluginError
from delegate_sdk.format.program import Step, Variant
from delegate_sdk.hooks import Executable, Run, in_place_updates
from delegate_sdk.ir import Array, DType, Value
from delegate_sdk.ir.signature import Signature


class LoadedStep:
    def __init__(self, step: Step, executable: Executable) -> None:
        self.step, self.executable = step, executable
        self._turns = threading.Lock()

    def plan(self, sizes: Mapping[str, int]) -> Run:
        graph = self.step.graph.copy(sizes) if sizes else self.step.graph
        if sizes and self.step.payload.keep_graph:
            try:
                graph.verify()
            except GraphError as error:
                raise InputError(f"the model cannot run with sizes {dict(sizes)}: {error}") from None
        try:
            with self._turns:
                run = self.executable.plan(graph)
        except (DelegateError, MemoryError):
            raise
        except Exception as error:
            raise self.failure("planning", error) from error
        if self.executable.thread_safe:
            return run

        def run_in_turn(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            with self._turns:
                run(inputs, outputs)

        return run_in_turn

    def failure(self, doing: str, error: Exception) -> DelegateError:
        who = f"the plugin {self.step.backend}" if self.step.backend else "the reference runtime"
        return PluginError(f"{who} failed while {doing} the step that makes {self.step.outputs[0].name}: {error!r}")


class _Call(NamedTuple):
    loaded: LoadedStep
    run: Run
    inputs: list[int]
    outputs: list[tuple[int, tuple[int, ...], DType, int | None]]  # slot, shape, dtype, the slot it updates in place
    finished: list[int]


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
        in_place: set[Value] = set()
        self.calls: list[_Call] = []
        for index, loaded in enumerate(steps):
            step, outputs = loaded.step, []
            pairs = in_place_updates(step.graph) if previous and loaded.executable.updates_in_place else {}
            for position, value in enumerate(step.outputs):
                target = step.inputs[pairs[position]] if position in pairs else None
                reused = slots[target] if target and previous.get(value) is target and readers[target] == 1 else None
                if reused is not None:
                    in_place.add(value)
                outputs.append((slots[value], value.type.substitute(sizes).static_shape, value.dtype, reused))
            finished = [slots[v] for v in (*step.inputs, *step.outputs) if last_reader[v] == index and v not in kept]
            self.calls.append(_Call(loaded, loaded.plan(sizes), [slots[v] for v in step.inputs], outputs, finished))
        self.changes_state_early = bool(in_place)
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

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        slots = self._blank.copy()
        slots[: len(inputs)] = inputs
        for loaded, run, operands, outputs, finished in self.calls:
            results = []
            for slot, shape, dtype, reused in outputs:
                slots[slot] = array = np.empty(shape, dtype) if reused is None else slots[reused]
                results.append(array)
            try:
                run([slots[slot] for slot in operands], results)
            except (DelegateError, MemoryError):
                raise
            except Exception as error:
                raise loaded.failure("running", error) from error
            for slot in finished:
                slots[slot] = None
        return [np.array(slots[slot], order="C") if copy else slots[slot] for slot, copy in self._results]
