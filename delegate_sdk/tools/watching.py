"""A session whose steps are watched. Variants, state and input checks are the ordinary runtime's."""

from collections.abc import Callable

from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Graph
from delegate_sdk.runtime.session import Session

Watch = Callable[[Step, Executable, Graph], Run]


class _Watched(Executable):
    def __init__(self, step: Step, inner: Executable, watch: Watch) -> None:
        self._step, self._inner, self._watch = step, inner, watch
        self.updates_in_place = inner.updates_in_place

    def plan(self, graph: Graph) -> Run:
        return self._watch(self._step, self._inner, graph)

    def reset(self) -> None:
        self._inner.reset()

    def close(self) -> None:
        self._inner.close()


def watched_session(
    program: Program, method: str, load_step: Callable[[Step], Executable], limits: LoadLimits, seed: int, watch: Watch
) -> Session:
    """`watch(step, executable, graph)` does each step's planning in the executable's place."""
    alone = Program({method: program.methods[method]}, program.state)
    return Session(alone, lambda step: _Watched(step, load_step(step), watch), limits, seed)
