"""Compiles the C++ backend for the installed ExecuTorch, and registers it.

ExecuTorch promises no binary compatibility between releases, and pip hides it from a build. So this compiles at first
use, and not while installing.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from delegate_executorch.partitioner import DelegateSdkBackend
from delegate_sdk import DelegateError, PluginError

NATIVE = Path(__file__).parent / "native"
FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-DC10_USING_CUSTOM_GENERATED_MACROS")
# What to link to: the runtime's own library since ExecuTorch 1.6, and before that its Python module.
HOST_LIBRARIES = ("lib/libexecutorch.so*", "extension/pybindings/_portable_lib*.so")
REGISTER_BACKEND = "_ZN10executorch7runtime16register_backendERKNS0_7BackendE"
MOST_THREADS = 1024

_settings: object = None  # of the runtime that is registered


class _Options(ctypes.Structure):
    """The first fields of dlg_options."""

    _fields_ = (("size", ctypes.c_size_t), ("threads", ctypes.c_int), ("skip_weight_check", ctypes.c_int))


def register(threads: int | None = None, *, libraries: Sequence[str | os.PathLike[str]] | None = None) -> None:
    """Lets ExecuTorch's Python runtime load the regions that DelegatePartitioner made.

    All regions share `threads`, by default one for each CPU that the process may use. `libraries` are the backends'
    shared libraries, by default those that `delegate config` lists. A method that is loaded keeps its settings.
    """
    global _settings
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise DelegateError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    if isinstance(libraries, str | os.PathLike):
        raise DelegateError(f"libraries must be a list, as in libraries=[{libraries!r}]")
    settings = threads, libraries if libraries is None else [*map(os.path.abspath, libraries)]
    if settings == _settings:
        return
    config = _config()
    bridge, runtime = _bridge(config["include"], config["library"]), ctypes.c_void_p()
    options = _Options(ctypes.sizeof(_Options), threads or 0)
    if bridge.dlg_runtime_create(ctypes.byref(options), ctypes.byref(runtime)):
        raise DelegateError(os.fsdecode(bridge.dlg_error()))
    for library in config["backends"].values() if settings[1] is None else settings[1]:
        if bridge.dlg_runtime_load_backend(runtime, os.fsencode(library)):
            problem = os.fsdecode(bridge.dlg_error())
            if libraries is not None:
                bridge.dlg_runtime_free(runtime)
                raise PluginError(problem)
            warnings.warn(f"an installed backend is left out: {problem}", stacklevel=2)
    bridge.delegate_executorch_register(runtime)
    _reach_pythons_registry(ctypes.c_void_p(bridge.delegate_executorch_entry()))
    _settings = settings


def _reach_pythons_registry(entry: ctypes.c_void_p) -> None:
    """Several libraries of the 1.4 wheel have a registry each, and the order of imports decides which one is in use."""
    from executorch.runtime import Runtime

    libraries = _host().rglob("*.so")
    while DelegateSdkBackend.__name__ not in Runtime.get().backend_registry.registered_backend_names:
        if (library := next(libraries, None)) is None:
            raise DelegateError("ExecuTorch did not take the backend; call register() before importing its kernels")
        with contextlib.suppress(OSError, AttributeError):  # it is not loaded, or has no registry
            ctypes.CDLL(str(library), os.RTLD_NOLOAD)[REGISTER_BACKEND](entry)


def _host() -> Path:
    """ExecuTorch's folder. The import also loads what the backend links to."""
    from executorch.extension.pybindings import portable_lib

    return Path(portable_lib.__file__).parents[2]


def _config() -> Any:
    command = [sys.executable, "-m", "delegate_sdk.cli", "config", "--json"]
    return json.loads(_run(command, "`delegate config` failed; reinstall delegate-sdk"))


@functools.cache
def _bridge(headers: str, library: str) -> ctypes.CDLL:
    """The backend's library. It links to the C runtime, and so has that one's functions too."""
    bridge = ctypes.CDLL(str(_compiled(_host(), headers, library)))
    bridge.dlg_error.restype = ctypes.c_char_p
    bridge.delegate_executorch_entry.restype = ctypes.c_void_p
    return bridge


def _compiled(host: Path, headers: str, library: str) -> Path:
    """`host` is ExecuTorch's folder, and the others are the C runtime's."""
    include, version = host / "include", metadata.version("executorch")
    linked = next((path for pattern in HOST_LIBRARIES for path in sorted(host.glob(pattern))), None)
    if linked is None or not (include / "executorch/runtime/backend/interface.h").exists():
        raise DelegateError(
            f"ExecuTorch {version} in {host} has no C++ headers or no library to link to; "
            "install its wheel, with `pip install 'executorch>=1.4.1'`"
        )
    folders = include, include / "executorch/runtime/core/portable_type/c10"
    arguments = [*FLAGS, f"-I{headers}", *(f"-isystem{folder}" for folder in folders), str(NATIVE / "backend.cpp")]
    for path in (Path(library), linked):
        arguments += [f"-L{path.parent}", f"-l:{path.name}", "-Xlinker", f"-rpath={path.parent}"]

    sources = [path.read_bytes() for folder in (NATIVE, Path(headers)) for path in sorted(folder.glob("*.[ch]*"))]
    key = hashlib.sha256(repr((version, platform.machine(), arguments, sources)).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "delegate_executorch"
    if not (target := cache / f"backend-{key}.so").exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=cache)
        except OSError as error:
            raise DelegateError(f"the backend cannot be kept in {cache}: {error}; set XDG_CACHE_HOME") from None
        with scratch as folder:
            command = [*shlex.split(os.environ.get("CXX") or "c++"), *arguments, "-o", f"{folder}/backend.so"]
            _run(command, f"the backend did not compile for ExecuTorch {version}; name a C++17 compiler in CXX")
            os.replace(command[-1], target)
    return target


def _run(command: Sequence[str], failure: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise DelegateError(f"{failure}:\n{getattr(error, 'stderr', error)}") from None
