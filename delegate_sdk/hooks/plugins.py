"""Finds plugins, and calls one backend's hooks."""

import difflib
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import pluggy

from delegate_sdk.errors import DelegateError, PluginError
from delegate_sdk.hooks import specs
from delegate_sdk.hooks.answers import HOOK_VERSION, Backend, Claim, Executable, Payload, Qdq
from delegate_sdk.ir import Decline, Graph

_ANSWERS: dict[str, tuple[type, ...]] = {
    "delegate_backend": (Backend,),
    "delegate_qdq": (Qdq, type(None)),
    "delegate_partition": (bool, Claim, Decline, type(None)),
    "delegate_optimize": (Graph, Decline, type(None)),
    "delegate_serialize": (Payload, bytes, bytearray, Decline, type(None)),
    "delegate_load": (Executable, type(None)),
}


class Plugin:
    """One backend, with a hook caller of its own. Each extension wraps or overrides those before it."""

    def __init__(self, implementation: object, name: str | None = None, extensions: Sequence[object] = ()) -> None:
        self.name = name or getattr(implementation, "__name__", type(implementation).__name__)
        self._manager = pluggy.PluginManager(specs.PROJECT)
        self._manager.add_hookspecs(specs)
        try:
            for part in (implementation, *extensions):
                self._manager.register(part() if isinstance(part, type) else part)
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise PluginError(f"the plugin {self.name} is malformed: {error}") from error
        for hook in ("delegate_backend", "delegate_partition"):
            if not self.implements(hook):
                raise PluginError(f"the plugin {self.name} lacks the hook {hook}; mark it with @delegate_sdk.hookimpl")
        self.backend: Backend = self.call("delegate_backend")
        if name is not None and name != self.backend.name:
            raise PluginError(f"the entry point {name} gives a backend called {self.backend.name}; make them equal")
        self.name = self.backend.name
        if self.backend.hook_version != HOOK_VERSION:
            raise PluginError(
                f"the plugin {self.name} was built for hook version {self.backend.hook_version}, "
                f"and this delegate_sdk has {HOOK_VERSION}; upgrade the older of the two"
            )

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def call(self, hook: str, about: str = "", /, **arguments: Any) -> Any:
        """The hook's answer, checked for type. `about` names the node or region, for errors."""
        try:
            answer = getattr(self._manager.hook, hook)(**arguments)
        except MemoryError:
            raise
        except Exception as error:
            kind = type(error) if isinstance(error, DelegateError) else PluginError
            cause = error if isinstance(error, DelegateError) else f"{type(error).__name__}: {error}"
            raise kind(f"{self._where(hook, about)} failed: {cause}") from error
        if not isinstance(answer, _ANSWERS[hook]):
            expected = " or ".join(kind.__name__.replace("NoneType", "None") for kind in _ANSWERS[hook])
            raise self.fault(hook, about, f"it answered {answer!r:.80}; it must answer {expected}")
        return answer

    def fault(self, hook: str, about: str, problem: str) -> PluginError:
        return PluginError(f"{self._where(hook, about)} gave a wrong answer: {problem}")

    def _where(self, hook: str, about: str) -> str:
        return f"the plugin {self.name}, in {hook}{f' on {about}' if about else ''},"


def installed() -> dict[str, metadata.EntryPoint]:
    """The installed backends by name. Nothing is imported."""
    return {point.name: point for point in sorted(metadata.entry_points(group=specs.PROJECT), key=lambda p: p.name)}


def find_plugin(backend: object, extensions: Sequence[object] = ()) -> Plugin:
    """The plugin with this entry-point name; or, given a module or object with the hooks, that one."""
    if isinstance(backend, Plugin):
        return backend
    if not isinstance(backend, str):
        return Plugin(backend, None, extensions)
    points = installed()
    if backend not in points:
        close = difflib.get_close_matches(backend, points, 1)
        advice = f"did you mean {close[0]}?" if close else "install its package with pip"
        raise PluginError(f"there is no backend {backend!r}; {advice} (installed: {', '.join(points) or 'none'})")
    try:
        implementation = points[backend].load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"the plugin {backend} fails to import ({cause}); reinstall its package") from error
    return Plugin(implementation, backend, extensions)
