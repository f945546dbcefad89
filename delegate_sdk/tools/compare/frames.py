"""Follows a call into its branches and loops.

A frame is one run of a method's variant or of a body. The runtime tells nobody of those, so a copy of the program gets
steps that compute nothing, and say when a frame begins and ends.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from delegate_sdk.format.parts import ControlStep, Method, Step, Variant, interface
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, Graph, Value
from delegate_sdk.tools.outline import bodies, enclosing

SIZE = "size"
# From the outermost: a branch's or a loop's name, the body's role, and how often that body has run there before.
Path: TypeAlias = tuple[tuple[str, str, int], ...]
# For each control step's name: how often each of its bodies ran, or under SIZE, the size that it read.
Course: TypeAlias = dict[str, dict[str, int]]


class Observed(NamedTuple):
    """One run of a step."""

    step: Step
    graph: Graph  # with every size filled in
    values: dict[Value, Array]  # of `graph`: its edges, and all results if `untapped` is empty
    untapped: str  # why only the edges were seen
    on_reference: bool
    order: int  # how many runs of steps came before it in the call


class Frame(NamedTuple):
    variant: Variant
    path: Path
    steps: list[Observed]  # its own, without those of the bodies inside it
    course: Course
    whole: bool = True  # the call did not fail inside it


class _Marker(Executable):
    def __init__(self, action: Callable[..., None]) -> None:
        self._action = action

    def plan(self, graph: Graph) -> Run:
        return lambda operands, results: self._action(*operands)


class Frames:
    """Run `self.method` once, with `self.markers` as the executables of the steps that have those ids.

    `finished` gets each body's frame as it ends, and nothing keeps it afterwards. The method's own stays in `open`.
    """

    def __init__(self, method: Method, finished: Callable[[Frame], None]) -> None:
        self.open: list[Frame] = []
        self.markers: dict[int, Executable] = {}
        self.in_bodies = {key for variant in method.variants for key, within in enclosing(variant).items() if within}
        self._finished = finished
        # A session's warnings name the backends of all steps, so markers borrow one that is named anyway.
        backends = [next((step.backend for step in variant.calls), None) for variant in method.variants]
        self.method = dataclasses.replace(method, variants=(*map(self._marked, method.variants, backends),))

    def _marked(self, variant: Variant, backend: str | None, name: str = "", role: str = "") -> Variant:
        def marker(action: Callable[..., None], inputs: Sequence[Value] = ()) -> Step:
            step = Step(backend, interface(inputs, ()), tuple(inputs), ())
            self.markers[id(step)] = _Marker(action)
            return step

        def steps() -> Iterator[Step | ControlStep]:
            yield marker(functools.partial(self._begin, variant, name, role))
            for step in variant.steps:
                if isinstance(step, Step):
                    yield step
                    continue
                own = step.outputs[0].name
                yield dataclasses.replace(step, bodies=(*(self._marked(b, backend, own, r) for r, b in bodies(step)),))
                if step.kind == "measure":
                    yield marker(functools.partial(self._measured, own), step.outputs)
            if role:
                yield marker(lambda: self._finished(self.open.pop()))

        return dataclasses.replace(variant, steps=(*steps(),))

    def _begin(self, variant: Variant, name: str, role: str) -> None:
        path: Path = ()
        if role:
            runs = self.open[-1].course[name]
            path = (*self.open[-1].path, (name, role, runs[role]))
            runs[role] += 1
        inside = (step for step in variant.steps if isinstance(step, ControlStep))
        self.open.append(Frame(variant, path, [], {s.outputs[0].name: {r: 0 for r, _ in bodies(s)} for s in inside}))

    def _measured(self, name: str, size: Array) -> None:
        self.open[-1].course[name][SIZE] = int(size)


def iterations(path: Path) -> list[int]:
    """Of each loop around a frame, from the outermost, counted from 0."""
    return [count for _, role, count in path if role not in ("true", "false")]
