"""A lowered program, as it is in memory between `lower` and a file, and between a file and a session."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from delegate_sdk.errors import DelegateError, FormatError
from delegate_sdk.format.blobs import as_loaded
from delegate_sdk.format.container import FORMAT_VERSION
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
class Program:
    """What `lower` returns."""

    methods: Mapping[str, Method]
    state: Mapping[str, Array]  # initial values
    # Lets the system take back the pages of a mapped file; they are read again if they are needed.
    release_pages: Callable[[], None] = field(default=lambda: None, compare=False)
    is_mapped: Callable[[], bool] = field(default=lambda: False, compare=False)  # it keeps nothing alive
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    version: int = field(default=FORMAT_VERSION, compare=False)  # of the file that it was read from

    def save(self, path: str | os.PathLike[str], *, attachments: Mapping[str, bytes] | None = None) -> None:
        """Writes a .dlg file. If that fails, what was at `path` stays whole.

        `attachments` are named bytes, such as labels or a tokenizer, for the file to carry.
        """
        from delegate_sdk.format.writer import write_program  # it imports this module

        write_program(self, path, self.attachments if attachments is None else attachments)

    def describe(self) -> dict[str, Any]:
        """Plain data: the steps, what crosses their edges, and why backends declined what they did."""
        from delegate_sdk.format.description import describe

        return describe(self)

    def payloads(self, backend: str, method: str = "forward") -> list[tuple[Graph, Payload]]:
        """What `delegate_load` would get for each of the backend's steps in the method's first bucket, in order."""
        if method not in self.methods:
            raise DelegateError(f"the program has no method {method!r}; it has {', '.join(self.methods)}")
        steps = self.methods[method].variants[0].calls
        return [(step.graph, as_loaded(step.payload)) for step in steps if step.backend == backend]

    def __repr__(self) -> str:
        steps = {name: [s.backend or "host" for s in m.variants[0].calls] for name, m in self.methods.items()}
        return f"<Program {steps}>"


def interface(inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """A graph with these inputs and outputs, and no nodes."""
    graph = Graph()
    for value in inputs:
        graph.input(value.name, value.type)
    graph.outputs = [Value(value.name, value.type) for value in outputs]
    return graph


def checked_path(path: object) -> str:
    """`open` would take an integer for a file descriptor, and close it."""
    with contextlib.suppress(UnicodeError):
        if isinstance(path, str | os.PathLike) and (name := os.fsencode(path)) and 0 not in name:
            return os.fsdecode(path)
    advice = "save the program, and load that file" if isinstance(path, Program) else "give a str or a Path"
    raise FormatError(f"the path of a .dlg file is needed, not {path!r:.60}; {advice}")
