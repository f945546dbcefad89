from collections.abc import Callable
from typing import Any

DLG_UPDATES_IN_PLACE: int

class Host:
    flags: int
    name: str
    def __init__(self, library: bytes, threads: int, /) -> None: ...

class Step:
    state_bytes: int
    def __init__(
        self,
        host: Host,
        data: bytes,
        target: bytes,
        blobs: tuple[tuple[bytes, Any], ...],
        dtypes: tuple[Any, ...],
        shapes: tuple[tuple[int, ...], ...],
        updates: Any,
        /,
    ) -> None: ...
    def reset(self, state: Any, /) -> None: ...
    def close(self) -> None: ...

class Plan:
    workspace_bytes: int
    def __init__(
        self, step: Step, shapes: tuple[tuple[int, ...], ...], names: tuple[str, ...], sizes: Any, /
    ) -> None: ...
    def run(self, arrays: tuple[Any, ...], state: Any, marks: list[tuple[str, str, str, int]] = ..., /) -> None: ...
    def device_ns(self) -> int | None: ...
    def shortcut(self, fallback: Callable[..., Any], single: bool, /) -> Callable[..., Any] | None: ...

def allocations() -> int: ...
