"""Where each value of a list of steps lives, for how long, and who owns it. None of that depends on sizes."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from delegate_sdk.format.parts import ControlStep, Step, Variant
from delegate_sdk.ir import Value
from delegate_sdk.ir.signature import Signature
from delegate_sdk.runtime.step import LoadedStep


class Target(NamedTuple):
    slot: int
    reused: int | None  # the slot that it updates in place
    only_returned: bool  # nothing but the caller reads it


class Wire(NamedTuple):
    step: Step | ControlStep
    inputs: list[int]
    outputs: list[Target]
    finished: list[int]  # the slots that no later step reads


class Wiring:
    """Values live in numbered slots, the inputs first.

    `replaces` maps the position of an output to that of the input which it replaces, and so may overwrite.
    `returned` are the positions of the outputs that go to the user as they are.
    """

    def __init__(
        self,
        variant: Variant,
        loaded: Mapping[int, LoadedStep],
        replaces: Mapping[int, int],
        returned: Collection[int] = (),
    ) -> None:
        edges = [value for step in variant.steps for value in (*step.inputs, *step.outputs)]
        slots = {value: i for i, value in enumerate(dict.fromkeys((*variant.inputs, *edges, *variant.outputs)))}
        readers = Counter((*(value for step in variant.steps for value in step.inputs), *variant.outputs))
        previous = {variant.outputs[new]: variant.inputs[old] for new, old in replaces.items()}
        overwrites = _overwrites(variant, loaded, previous, readers)
        only_returned = {variant.outputs[i] for i in returned if readers[variant.outputs[i]] == 1}
        self.blank: list[Any] = [value.data if value.is_constant else None for value in slots]
        self.wires = [
            Wire(
                step,
                [slots[value] for value in step.inputs],
                [Target(slots[v], slots.get(overwrites.get(v)), v in only_returned) for v in step.outputs],  # type: ignore[arg-type]
                [slots[value] for value in finished],
            )
            for step, finished in zip(variant.steps, _finished(variant), strict=True)
        ]
        # For each output, its slot and whether it must be copied.
        self.results = [
            *zip(map(slots.__getitem__, variant.outputs), _copies(variant, replaces, overwrites), strict=True)
        ]


def method_wiring(variant: Variant, loaded: Mapping[int, LoadedStep], signature: Signature) -> Wiring:
    first_read, first_write = signature.arguments.leaves, signature.result.leaves
    replaces = {first_write + i: first_read + signature.reads.index(name) for i, name in enumerate(signature.writes)}
    returned = [i for i, kind in enumerate(signature.result.leaf_kinds) if kind == "tensor"]
    return Wiring(variant, loaded, replaces, returned)


def _overwrites(
    variant: Variant, loaded: Mapping[int, LoadedStep], previous: Mapping[Value, Value], readers: Mapping[Value, int]
) -> dict[Value, Value]:
    """A step's output gets the memory of the input that it replaces, if nothing else reads that."""
    pairs = [
        (step.outputs[output], step.inputs[operand])
        for step in variant.steps
        if isinstance(step, Step) and loaded[id(step)].executable.updates_in_place
        for output, operand in step.updates.items()
    ]
    return {new: old for new, old in pairs if previous.get(new) is old and readers[old] == 1}


def _finished(variant: Variant) -> list[list[Value]]:
    last = {value: index for index, step in enumerate(variant.steps) for value in (*step.outputs, *step.inputs)}
    finished: list[list[Value]] = [[] for _ in variant.steps]
    for value in last.keys() - variant.outputs:
        finished[last[value]].append(value)
    return finished


def _copies(variant: Variant, replaces: Mapping[int, int], overwrites: Mapping[Value, Value]) -> list[bool]:
    """An array goes uncopied to one owner at most: the input whose memory it has, or else its first taker."""
    free = {value for step in variant.steps for value in step.outputs} - overwrites.keys()
    copies = []
    for position, value in enumerate(variant.outputs):
        stays = position in replaces and overwrites.get(value, value) is variant.inputs[replaces[position]]
        copies.append(not (stays or value in free))
        free.discard(value)
    return copies
