"""Loading a .dlg file."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.format.program import Program
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Executable
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.method import Caller
from delegate_sdk.runtime.model import Model
from delegate_sdk.runtime.state import CLOSED, State, checked_seed, out_of_memory
from delegate_sdk.runtime.turns import Turns

_loads = Turns()  # a fork waits for them: an import that it cut short would stay locked in the child


class Session:  # private constructor
    """A loaded program.

    `run(*args, **kwargs)` takes what the model's forward took, as numpy arrays or CPU tensors, and returns new
    numpy arrays, nested as the model's result was. `methods[name]` is called in the same way. Any number of threads
    may call at once. Each of these callables keeps working after the Session itself is dropped.
    `attachments` are those that the file was saved with.
    """

    run: Callable[..., Any]
    methods: Mapping[str, Callable[..., Any]]
    attachments: Mapping[str, bytes]

    def __init__(
        self,
        program: Program,
        load_step: Callable[[Step], Executable],
        limits: LoadLimits = DEFAULT_LIMITS,
        seed: int = 0,
    ) -> None:
        self._open(Model(program, load_step, limits), seed)

    def _open(self, model: Model, seed: int) -> None:
        state = self._state = State(model, checked_seed(seed))
        self._callers: dict[str, Caller] = {}
        self._holds_file: Callable[[], bool] = lambda: False
        self.attachments = MappingProxyType(model.program.attachments)
        try:
            state.open()
            self._callers = {name: Caller(name, state) for name in state.plans}
            self._offer({name: caller.entry_point() for name, caller in self._callers.items()})
            model.program.release_pages()
        except BaseException as error:
            self.close()
            if isinstance(error, MemoryError):
                raise out_of_memory("loading the model", error) from error
            raise

    def _offer(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self.methods = MappingProxyType(_Methods(methods))
        only = next(iter(methods.values())) if len(methods) == 1 else _ambiguous(list(methods))
        self.run = methods.get("forward", only)

    def signature(self, method: str | None = None) -> dict[str, Any]:
        """Plain data on the method that `run` calls, or on another.

        Its "inputs" and "outputs" list the tensors, flattened, each with a "name", "dtype" and "shape". Quantized
        values stand for `(value - zero_point) * scale`; for other tensors "scale" and "zero_point" are None.
        A size that varies is a name or a formula, or None if it differs between buckets and equals no dimension.
        "number" marks an int argument or a result that is a Python number, and "complex" a complex tensor.
        "reads" and "writes" name the state that the method uses and changes, and "mutates" the inputs that it changes.
        """
        from delegate_sdk.format.description import describe_method  # few sessions need it

        if self._state.closed:
            raise DelegateError(CLOSED)
        methods = _Methods(self._state.model.program.methods)
        return describe_method(methods[method or (next(iter(methods)) if len(methods) == 1 else "forward")])

    def clone(self, *, seed: int | None = None) -> Self:
        """A session with the exported state, which shares this one's weights, plans and threads.

        Each is closed on its own, and what they share is freed with the last. Without a `seed` of its own, it
        draws the random numbers that this one did.
        """
        with _loads.call(), self._state.turns.call():
            if self._state.closed:
                raise DelegateError(CLOSED)
            other = object.__new__(type(self))
            other._open(self._state.model, self._state.seed if seed is None else seed)
            other._holds_file = self._holds_file
            return other

    def reset(self) -> None:
        """Waits for the calls in flight, and restores the state that was exported, and starts random numbers again."""
        if self._state.turns.in_call:
            raise DelegateError("this thread is in a call to the session; reset it once that returns")
        with self._state.turns.alone():
            if self._state.closed:
                raise DelegateError(CLOSED)
            self._state.reset()

    def close(self) -> None:
        """Waits for the calls in flight, and frees threads and memory. Later calls raise DelegateError."""
        self._state.closed = True
        self._offer(self._callers)  # a backend's shortcut holds on to its weights
        if self._state.turns.in_call:  # from a signal handler; a later close, or collection, does the freeing
            return
        with self._state.turns.alone():
            self._state.free()
        for generation in range(3):  # graphs are cycles, so those that were read hold the file until a collection
            if not self._state.model.program.methods and self._holds_file():
                gc.collect(generation)
        self._holds_file = lambda: False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class UnknownMethodError(DelegateError, KeyError):
    __str__ = Exception.__str__  # KeyError's would quote the message


class _Methods(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise UnknownMethodError(f"the program has no method {name!r}; it has {', '.join(self)}")


def _ambiguous(names: list[str]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        raise DelegateError(f"the program has the methods {names} and no forward; call session.methods[name](...)")

    return run


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    reference: bool = False,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    backends: Sequence[object] = (),
    check_weights: bool = True,
    limits: LoadLimits = DEFAULT_LIMITS,
    seed: int = 0,
) -> Session:
    """Loads a .dlg file, without importing torch.

    `threads` defaults to the CPUs that the process may use. `reference` runs every payload on the reference
    runtime, and needs no plugin. `options` holds each backend's load options under its name. `backends` are
    modules or objects with hooks, used in place of installed plugins of the same names.
    `check_weights=False` skips the weights' checksum, and so leaves damage to them unnoticed. `limits` bounds the
    file, the memory that any call's sizes may need, and its loops. `seed` decides the model's random numbers.
    """
    with _loads.call():
        try:
            program = read_program(path, check_weights=check_weights, limits=limits, defer=not reference)
        except MemoryError as error:
            raise out_of_memory(f"reading {os.fsdecode(path)}", error) from error
        session = Session(program, StepLoader(program, threads, reference, options, backends, limits), limits, seed)
        session._holds_file = program.is_mapped
        return session


def open_program(
    program: Program,
    threads: int | None = None,
    reference: bool = False,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    backends: Sequence[object] = (),
) -> Session:
    return Session(program, StepLoader(program, threads, reference, options, backends))
