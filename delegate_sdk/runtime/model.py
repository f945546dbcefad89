"""What a session shares with its clones: the program, its executables, and their plans."""

from collections.abc import Callable

from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Executable
from delegate_sdk.runtime.library import StatefulLibrary
from delegate_sdk.runtime.loader import StepLoader, all_steps
from delegate_sdk.runtime.plans import Plans
from delegate_sdk.runtime.step import LoadedStep, close_all
from delegate_sdk.runtime.turns import Turns


class Model:
    def __init__(self, program: Program, load_step: Callable[[Step], Executable], limits: LoadLimits) -> None:
        self.program, self._load_step, self._limits = program, load_step, limits
        self._turns = Turns()  # for its locks
        self._steps: dict[int, LoadedStep] = {}  # by the step's id
        self._plans: dict[str, Plans] = {}
        self._sessions: set[object] = set()
        self._unshared: set[str | None] = set()  # the backends that hold state in Python objects

    def join(self, session: object, own: dict[int, LoadedStep]) -> dict[str, Plans]:
        """A new session's plans for each method. `own` gets the executables that it cannot share, to close."""
        is_first = not self._sessions
        self._sessions.add(session)
        steps, load_step = all_steps(self.program), self._load_step
        if is_first:
            for step in steps:
                self._steps[id(step)] = loaded = LoadedStep(step, load_step(step), self._turns)
                if loaded.owns_state and not isinstance(loaded.executable, StatefulLibrary):
                    self._unshared.add(step.backend)
        # Such a backend may keep state in `shared` too, so each session loads all of its steps.
        load_step = load_step.anew() if isinstance(load_step, StepLoader) else load_step
        for step in steps:
            if step.backend in self._unshared:
                own[id(step)] = (
                    self._steps.pop(id(step)) if is_first else LoadedStep(step, load_step(step), self._turns)
                )
        chosen = self._steps | own
        for key, loaded in self._steps.items():
            if isinstance(loaded.executable, StatefulLibrary) and not is_first:
                chosen[key] = LoadedStep(loaded.step, loaded.executable.twin(), self._turns)
        plans = {}
        for name, method in self.program.methods.items():
            used = {id(step): chosen[id(step)] for variant in method.variants for step in variant.calls}
            plans[name] = Plans(method, used, self._limits, self._turns, self.program.release_pages)
            if all(loaded.step.backend not in self._unshared and not loaded.owns_state for loaded in used.values()):
                plans[name] = self._plans.setdefault(name, plans[name])
        return plans

    def leave(self, session: object) -> None:
        """The last session to leave frees it."""
        self._sessions.discard(session)
        if not self._sessions:
            self.program.release_pages()  # now, since graphs are cycles and keep the file mapped until a collection
            self.program, self._load_step, self._plans = Program({}, {}), _closed, {}
            close_all(self._steps)


def _closed(step: Step) -> Executable:
    raise AssertionError("a closed session cannot be cloned")
