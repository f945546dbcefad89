"""What a lowered program is made of: methods, their variants, and steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from delegate_sdk.hooks.answers import Payload, Rounding
from delegate_sdk.ir import Array, Dim, Graph, Value
from delegate_sdk.ir.dims import Symbol
from delegate_sdk.ir.signature import Signature

if TYPE_CHECKING:
    from delegate_sdk.ops.control import ControlKind


@dataclass(frozen=True)
class Step:
    """One call: to a backend's payload, or to the reference runtime if `backend` is None.

    `inputs` and `outputs` are the variant's values. Their positions, inputs first, are the external ids,
    and are also their positions in `graph`, which has no nodes unless `payload.keep_graph`.
    """

    backend: str | None
    graph: Graph
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    payload: Payload = field(default_factory=Payload)
    ops: tuple[str, ...] = ()
    backend_version: str = ""
    package: str = ""
    native: bool = False  # the backend has a library, so the step runs from C
    updates: Mapping[int, int] = field(default_factory=dict)  # {output: the input that it may overwrite}
    arithmetic: Dim | None = None  # of an opaque payload, whose graph cannot be counted
    dimensions: tuple[str, ...] = ()  # the named dimensions that it mentions
    rounding: Rounding | None = None  # the backend's, which the reference runtime then follows


@dataclass(frozen=True)
class ControlStep:
    """A branch, a loop, or the reading of a size, which the runtime does by itself. See `ops.control.Control`."""

    kind: ControlKind
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    bodies: tuple[Variant, ...] = ()
    carried: int = 0
    scanned: int = 0
    defines: tuple[Symbol, ...] = ()


@dataclass(frozen=True)
class Declined:
    node: str
    op: str
    backend: str
    reason: str
    line: str = ""


@dataclass(frozen=True)
class Variant:
    """A method's steps, for calls whose named dimensions have `sizes`; for any call if that is empty.

    The body of a branch or a loop is one too, with no `sizes`.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]  # results of steps, inputs or constants
    steps: tuple[Step | ControlStep, ...]
    declined: tuple[Declined, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def has_control(self) -> bool:
        return any(isinstance(step, ControlStep) for step in self.steps)

    def walk(self) -> Iterator[Step | ControlStep]:
        """Every step, each followed by those of its bodies."""
        for step in self.steps:
            yield step
            for body in step.bodies if isinstance(step, ControlStep) else ():
                yield from body.walk()

    @property
    def calls(self) -> list[Step]:
        """The steps that compute, at any depth."""
        return [step for step in self.walk() if isinstance(step, Step)]


@dataclass(frozen=True)
class Method:
    signature: Signature
    inputs: tuple[Value, ...]  # with their named dimensions, whichever variant runs
    variants: tuple[Variant, ...]  # the first that fits a call runs


@dataclass(frozen=True)
class Parts:
    """As much of a `Program` as it takes to write or describe one."""

    methods: Mapping[str, Method]  # private
    state: Mapping[str, Array]  # private: initial values


def interface(inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """A graph with these inputs and outputs, and no nodes."""
    graph = Graph()
    for value in inputs:
        graph.input(value.name, value.type)
    graph.outputs = [Value(value.name, value.type) for value in outputs]
    return graph
