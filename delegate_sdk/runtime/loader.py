"""Gives each step of a program its executable."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from delegate_sdk.errors import DelegateError, FormatError, PluginError
from delegate_sdk.format.blobs import as_loaded
from delegate_sdk.format.limits import DEFAULT_LIMITS, LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Executable
from delegate_sdk.hooks.options import build_options, check_option_owners
from delegate_sdk.hooks.plugins import Plugin, find_plugin, installed
from delegate_sdk.runtime.cpus import thread_count
from delegate_sdk.runtime.reference import Reference


class StepLoader:
    def __init__(
        self,
        program: Program,
        threads: int | None = None,
        reference: bool = False,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        backends: Sequence[object] = (),
        limits: LoadLimits = DEFAULT_LIMITS,
    ) -> None:
        threads = thread_count(threads)
        if not isinstance(backends, list | tuple):
            raise DelegateError(f"backends must be a list, as in backends=[{backends!r}]")
        self._shared: dict[str, dict[Any, Any]] = {step.backend: {} for step in all_steps(program) if step.backend}
        check_option_owners(options or {}, self._shared)
        self.threads, self._reference, self._options, self._limits = threads, reference, options or {}, limits
        self._plugins = {plugin.name: plugin for plugin in map(find_plugin, backends)}
        for name in self._options if reference else ():  # they go unused, but a slip in them is still one
            with contextlib.suppress(PluginError):  # the reference runtime needs no plugin
                self._settings(self._plugins.get(name) or find_plugin(name))

    def anew(self) -> Self:
        """One whose executables share nothing with those made so far."""
        other = copy.copy(self)
        other._shared = {name: {} for name in self._shared}
        return other

    def plugin(self, step: Step) -> Plugin:
        assert step.backend is not None
        if step.backend not in self._plugins:
            self._plugins[step.backend] = _installed_plugin(step)
        return self._plugins[step.backend]

    def _settings(self, plugin: Plugin) -> Any:
        return build_options(plugin.name, plugin.backend.load_options, self._options.get(plugin.name))

    def __call__(self, step: Step) -> Executable:
        executable: Executable | None = None
        if step.backend and not self._reference:
            plugin, shared = self.plugin(step), self._shared[step.backend]
            step, settings = upgraded(step, plugin), self._settings(plugin)
            if plugin.implements("delegate_load"):
                given = {"graph": step.graph, "payload": as_loaded(step.payload), "options": settings, "shared": shared}
                with _naming_versions(step, plugin):
                    executable = plugin.call("delegate_load", _about(step), **given, threads=self.threads)
            if executable is None and plugin.backend.library is not None:
                executable = self.from_library(step)
        if executable is None and not step.payload.keep_graph:
            raise PluginError(f"{step.backend} left the graph out of its payload, so only that plugin can run it")
        return Reference(step.rounding) if executable is None else executable

    def from_library(self, step: Step) -> Executable:
        from delegate_sdk.runtime.library_host import load_library

        plugin = self.plugin(step)
        with _naming_versions(step, plugin):
            return load_library(plugin.backend, step, self.threads, self._limits, self._shared[plugin.name])


@contextlib.contextmanager
def _naming_versions(step: Step, plugin: Plugin) -> Iterator[None]:
    """To a plugin, a payload of another version looks damaged."""
    try:
        yield
    except FormatError as error:
        if step.backend_version != plugin.backend.version:
            wrote, installed = (f"{plugin.name} {v!r:.40}" for v in (step.backend_version, plugin.backend.version))
            error.args = (f"{error}. Or install {wrote}, which wrote it, in place of {installed}",)
        raise


def all_steps(program: Program) -> list[Step]:
    return [step for method in program.methods.values() for variant in method.variants for step in variant.calls]


def upgraded(step: Step, plugin: Plugin) -> Step:
    """With the payload that this version of the plugin would have written, if another wrote it."""
    if step.backend_version == plugin.backend.version or not plugin.implements("delegate_upgrade"):
        return step
    payload = plugin.call("delegate_upgrade", _about(step), graph=step.graph, payload=as_loaded(step.payload))
    if payload is None:
        return step
    payload = dataclasses.replace(payload, data=bytes(payload.data), keep_graph=step.payload.keep_graph)
    return dataclasses.replace(step, payload=payload, backend_version=plugin.backend.version)


def _about(step: Step) -> str:
    return f"the step that makes {step.outputs[0].name}"


def _installed_plugin(step: Step) -> Plugin:
    try:
        return find_plugin(step.backend)
    except PluginError as error:
        package = f"the package {step.package}" if step.package else "its package"
        way_out = ", or load with reference=True (--reference)" if step.payload.keep_graph else ""
        cause = f". Cause: {error}" if step.backend in installed() else ""  # a file's name for it is no misspelling
        raise PluginError(f"the file needs the backend {step.backend}: install {package}{way_out}{cause}") from error
