"""Loading a .dlg file."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Self

from delegate_sdk.errors import DelegateError, PluginError
from delegate_sdk.format.blobs import as_loaded
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits
from delegate_sdk.format.program import Program, Step
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Executable
from delegate_sdk.hooks.options import build_options, check_option_owners
from delegate_sdk.hooks.plugins import Plugin, find_plugin, installed
from delegate_sdk.runtime.cpus import thread_count
from delegate_sdk.runtime.method import Caller
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.runtime.state import CLOSED, State, out_of_memory
from delegate_sdk.runtime.step import LoadedStep
from delegate_sdk.runtime.turns import Turns

_loads = Turns()  # a fork waits for them: an import that it cut short would stay locked in the child


class Session:
    """A loaded program.

    `run(*args, **kwargs)` takes what the model's forward took, as numpy arrays or CPU tensors, and returns new
    numpy arrays, nested as the model's result was. `methods[name]` is called in the same way. Any number of threads
    may call at once. Each of these callables keeps working after the Session itself is dropped.
    """

    run: Callable[..., Any]
    methods: Mapping[str, Callable[..., Any]]

    def __init__(
        self, program: Program, load_step: Callable[[Step], Executable], limits: LoadLimits = DEFAULT_LIMITS
    ) -> None:
        state = self._state = State(program)
        self._callers: dict[str, Caller] = {}

        def loaded(step: Step) -> LoadedStep:
            state.steps.append(LoadedStep(step, load_step(step), state.turns))
            return state.steps[-1]

        try:
            state.fill()
            for name, method in program.methods.items():
                steps = [[*map(loaded, variant.steps)] for variant in method.variants]
                self._callers[name] = Caller(method, steps, state, limits)
            self._offer({name: caller.entry_point() for name, caller in self._callers.items()})
            program.release_pages()
        except BaseException as error:
            self.close()
            if isinstance(error, MemoryError):
                raise out_of_memory("loading the model", error) from error
            raise

    def _offer(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        self.methods = MappingProxyType(_Methods(methods))
        only = next(iter(methods.values())) if len(methods) == 1 else _ambiguous(list(methods))
        self.run = methods.get("forward", only)

    def reset(self) -> None:
        """Waits for the calls in flight, and restores all state to what was exported."""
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
            for caller in self._callers.values():
                caller.close()
            self._state.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class UnknownMethodError(DelegateError, KeyError):
    __str__ = Exception.__str__  # KeyError's would quote the message


class _Methods(dict[str, Callable[..., Any]]):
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
) -> Session:
    """Loads a .dlg file, without importing torch.

    `threads` defaults to the CPUs that the process may use. `reference` runs every payload on the reference
    runtime, and needs no plugin. `options` holds each backend's load options under its name. `backends` are
    modules or objects with hooks, used in place of installed plugins of the same names.
    `check_weights=False` skips the weights' checksum, and so leaves damage to them unnoticed. `limits` bounds the
    file, and the memory that any call's sizes may need.
    """
    with _loads.call():
        try:
            program = read_program(path, check_weights=check_weights, limits=limits)
        except MemoryError as error:
            raise out_of_memory(f"reading {os.fsdecode(path)}", error) from error
        return Session(program, StepLoader(program, threads, reference, options, backends), limits)


def open_program(
    program: Program,
    threads: int | None = None,
    reference: bool = False,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    backends: Sequence[object] = (),
) -> Session:
    return Session(program, StepLoader(program, threads, reference, options, backends))


class StepLoader:
    """Gives each step of a program its executable."""

    def __init__(
        self,
        program: Program,
        threads: int | None = None,
        reference: bool = False,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        backends: Sequence[object] = (),
    ) -> None:
        threads = thread_count(threads)
        if not isinstance(backends, list | tuple):
            raise DelegateError(f"backends must be a list, as in backends=[{backends!r}]")
        steps = [step for method in program.methods.values() for variant in method.variants for step in variant.steps]
        self._shared: dict[str, dict[Any, Any]] = {step.backend: {} for step in steps if step.backend}
        check_option_owners(options or {}, self._shared)
        self.threads, self._reference, self._options = threads, reference, options or {}
        self._plugins = {plugin.name: plugin for plugin in map(find_plugin, backends)}

    def plugin(self, step: Step) -> Plugin:
        assert step.backend is not None
        if step.backend not in self._plugins:
            self._plugins[step.backend] = _installed_plugin(step)
        return self._plugins[step.backend]

    def __call__(self, step: Step) -> Executable:
        executable: Executable | None = None
        if step.backend and not self._reference:
            plugin = self.plugin(step)
            executable = plugin.call(
                "delegate_load",
                f"the step that makes {step.outputs[0].name}",
                graph=step.graph,
                payload=as_loaded(step.payload),
                threads=self.threads,
                options=build_options(plugin.name, plugin.backend.load_options, self._options.get(plugin.name)),
                shared=self._shared[plugin.name],
            )
        if executable is None and not step.payload.keep_graph:
            raise PluginError(f"{step.backend} left the graph out of its payload, so only that plugin can run it")
        return Reference() if executable is None else executable


def _installed_plugin(step: Step) -> Plugin:
    try:
        return find_plugin(step.backend)
    except PluginError as error:
        package = f"the package {step.package}" if step.package else "its package"
        way_out = ", or load with reference=True (--reference)" if step.payload.keep_graph else ""
        cause = f". Cause: {error}" if step.backend in installed() else ""  # a file's name for it is no misspelling
        raise PluginError(f"the file needs the backend {step.backend}: install {package}{way_out}{cause}") from error
