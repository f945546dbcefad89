"""Adds the execution provider to ONNX Runtime, and tells it the backends' libraries."""

import ctypes
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from delegate_onnxruntime.command import ask
from delegate_sdk import DelegateError, PluginError

PROVIDER = "DelegateExecutionProvider"
OLDEST_HOST = (1, 25)  # the provider runs in 1.24, whose Python API cannot yet choose a plugin by its name
_registering = threading.Lock()


def library_path() -> str:
    """The provider's shared library, which a program in any language can register."""
    return str(Path(__file__).with_name("libdelegate_onnxruntime.so"))


def register(backends: Sequence[str | os.PathLike[str]] | None = None) -> str:
    """Adds the provider to ONNX Runtime, and returns its name, for `InferenceSession(path, providers=[name])`.

    `backends` are names of installed backends, or paths of their libraries. The default is every installed backend
    that has a library. A later call replaces them, for the sessions made after it.
    """
    import onnxruntime  # `wrap` does without it

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < OLDEST_HOST:
        oldest = ".".join(map(str, OLDEST_HOST))
        raise DelegateError(
            f"register() needs ONNX Runtime {oldest} or later, and this is {onnxruntime.__version__}; upgrade it"
        )
    if isinstance(backends, str | os.PathLike):
        backends = [backends]
    if backends is None:
        backends = list(ask("config", error=PluginError)["backends"].values())
    libraries = ":".join(map(_library_of, backends))
    with _registering:
        if ctypes.CDLL(library_path()).delegate_onnxruntime_set_backends(os.fsencode(libraries)):
            raise MemoryError
        if all(device.ep_name != PROVIDER for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())
    return PROVIDER


def _library_of(backend: str | os.PathLike[str]) -> str:
    if isinstance(backend, str) and os.sep not in backend and not backend.endswith(".so"):
        backend = ask("config", f"--backend={backend}", error=PluginError)
    path = os.path.abspath(backend)
    if not os.path.isfile(path):
        raise PluginError(f"there is no library {path}; `delegate config` lists those of the installed backends")
    if ":" in path:
        raise PluginError(f"{path} has a colon, which separates libraries; move it, or give a link to it")
    return path
