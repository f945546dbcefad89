"""Opens a backend's library, and gives it a step.

Import this only for a file that needs it: on a free-threaded Python, `_native` turns the GIL back on.
"""

import os
import weakref
from typing import Any

import numpy as np

from delegate_sdk import _native
from delegate_sdk.errors import PluginError
from delegate_sdk.format.blobs import loaded_blob
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Step
from delegate_sdk.hooks import Backend
from delegate_sdk.ir import Array
from delegate_sdk.runtime.library import Library, StatefulLibrary


class _Host(_native.Host):
    """One backend's threads and packed weights in a session. Its steps keep it alive."""

    def __init__(self, library: bytes, threads: int) -> None:
        # By id, so that a weight which must be moved to be aligned is still one weight to the backend.
        self.blobs: dict[int, tuple[object, Array]] = {}

    def blob(self, given: bytes | Array) -> Array:
        if id(given) not in self.blobs:
            self.blobs[id(given)] = given, loaded_blob(given)
        return self.blobs[id(given)][1]


def load_library(backend: Backend, step: Step, threads: int, limits: LoadLimits, shared: dict[Any, Any]) -> Library:
    assert backend.library is not None
    host = shared[_Host]() if _Host in shared else None
    if host is None:
        host = _Host(os.fsencode(os.path.abspath(backend.library)), threads)
        shared[_Host] = weakref.ref(host)
    if host.name != backend.name:
        raise PluginError(f"the library of the plugin {backend.name} is called {host.name}; make the names equal")
    in_place, edges, payload = (
        bool(host.flags & _native.DLG_UPDATES_IN_PLACE),
        (*step.inputs, *step.outputs),
        step.payload,
    )
    native = _native.Step(
        host,
        payload.data,
        _text(payload.target),
        tuple((_text(name), host.blob(blob)) for name, blob in payload.blobs.items()),
        tuple(value.dtype for value in edges),
        tuple(tuple(size if isinstance(size, int) else -1 for size in value.shape) for value in edges),
        np.array([step.updates.get(i, -1) if in_place else -1 for i in range(len(step.outputs))], np.int32),
    )
    return (StatefulLibrary if native.state_bytes else Library)(native, step, limits, in_place)


def _text(text: str) -> bytes:
    """As C reads it from a file."""
    return text.encode().partition(b"\0")[0]
