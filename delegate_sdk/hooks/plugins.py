"""Calls one backend's hooks."""

import contextlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

import numpy as np
import pluggy

from delegate_sdk.errors import DelegateError, PluginError
from delegate_sdk.hooks import specs
from delegate_sdk.hooks.answers import HOOK_VERSION, Backend
from delegate_sdk.hooks.checks import HOOKS, problems
from delegate_sdk.hooks.discovery import import_plugin, installed

__all__ = ["Plugin", "find_plugin", "installed"]


class Plugin:
    """One backend, with a hook caller of its own. Each extension wraps or overrides those before it."""

    def __init__(self, implementation: object, name: str | None = None, extensions: Sequence[object] = ()) -> None:
        self.name = name or _title(implementation)
        self._manager = pluggy.PluginManager(specs.PROJECT)
        self._manager.add_hookspecs(specs)
        self.parts: list[object] = []
        for part in (implementation, *extensions):
            self.parts.append(self._register(part))
        for hook in ("delegate_backend", "delegate_partition"):
            if not self.implements(hook):
                raise PluginError(f"the plugin {self.name} lacks the hook {hook}; mark it with @delegate_sdk.hookimpl")
        self.backend: Backend = self.call("delegate_backend")
        if name is not None and name != self.backend.name:
            raise PluginError(f"the entry point {name} gives a backend called {self.backend.name}; make them equal")
        self.name = self.backend.name
        self._check_version(self.backend.hook_version)
        if self.backend.library and fields(self.backend.load_options) and not self.implements("delegate_load"):
            raise PluginError(f"the plugin {self.name} has load options, which a library is never given; remove them")

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def call(self, hook: str, about: str = "", /, **arguments: Any) -> Any:
        """The hook's answer, checked. `about` names the node or region, for errors."""
        try:
            answer = getattr(self._manager.hook, hook)(**arguments)
        except MemoryError:
            raise
        except Exception as error:
            self.blame(hook, about, error)
        answer = bool(answer) if isinstance(answer, np.bool_) else answer
        if problem := next(problems(hook, answer), None):
            raise self.fault(hook, about, problem)
        return answer

    def fault(self, hook: str, about: str, problem: str) -> PluginError:
        return PluginError(f"{self._where(hook, about)} gave a wrong answer: {problem}")

    def blame(self, hook: str, about: str, error: Exception) -> NoReturn:
        """Raises for an exception from the plugin's code. A DelegateError goes on itself: a copy could lose parts."""
        failed = f"{self._where(hook, about)} failed"
        if not isinstance(error, DelegateError):
            raise PluginError(f"{failed}: {type(error).__name__}: {error}") from error
        if error.args == (str(error),) and failed not in str(error):  # the plugin may raise one object again
            error.args = (f"{failed}: {error}",)
        if failed not in str(error):  # its class makes its own message
            error.add_note(failed)
        raise error

    def _where(self, hook: str, about: str) -> str:
        return f"the plugin {self.name}, in {hook}{f' on {about}' if about else ''},"

    def _check_version(self, version: object) -> None:
        if version != HOOK_VERSION:
            raise PluginError(
                f"the plugin {self.name} was built for hook version {version}, "
                f"and this delegate_sdk has {HOOK_VERSION}; upgrade the older of the two"
            )

    def _register(self, given: Any) -> object:
        who = f"the extension {_title(given)}" if self.parts else f"the plugin {self.name}"
        part = given
        try:
            part = given() if isinstance(given, type) else given
            self._manager.register(part, f"{_title(given)} ({len(self.parts)})")
            self._manager.check_pending()
        except Exception as error:
            # Hooks or arguments that we do not know may be those of another version.
            version = HOOK_VERSION
            with contextlib.suppress(Exception):
                version = part.delegate_backend().hook_version
            self._check_version(version)
            raise PluginError(f"{who} is malformed: {error}") from error
        marked = {caller.name: caller for caller in self._manager.get_hookcallers(part) or ()}
        if not marked:
            raise PluginError(
                f"{who} has no hooks; it must be a module or object with @delegate_sdk.hookimpl functions"
            )
        # pluggy would skip an unmarked hook, and leave an argument that has a default at that default.
        for hook in HOOKS:
            if hook not in marked and callable(getattr(part, hook, None)):
                raise PluginError(f"{who} has an unmarked hook, {hook}; mark it with @delegate_sdk.hookimpl")
        for hook, caller in marked.items():
            wanted = caller.spec.argnames if caller.spec else ()
            if ignored := [name for found in caller.get_hookimpls() for name in found.kwargnames if name in wanted]:
                raise PluginError(f"{who} gives {ignored[0]} a default in {hook}, so it would not be passed; remove it")
        return part


def _title(part: object) -> str:
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def find_plugin(backend: object, extensions: Sequence[object] = ()) -> Plugin:
    """The plugin with this entry-point name; or, given a module or object with the hooks, that one."""
    if not isinstance(extensions, list | tuple):
        raise DelegateError(f"extensions must be a list, as in extensions=[{_title(extensions)}]")
    if isinstance(backend, Plugin):
        return Plugin(backend.parts[0], None, [*backend.parts[1:], *extensions]) if extensions else backend
    if isinstance(backend, str):
        return Plugin(import_plugin(backend), backend, extensions)
    return Plugin(backend, None, extensions)
