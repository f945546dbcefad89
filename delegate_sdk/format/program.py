"""A lowered program, as it is in memory between `lower` and a file, and between a file and a session."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.blobs import as_loaded
from delegate_sdk.format.container import FORMAT_VERSION
from delegate_sdk.format.parts import Parts
from delegate_sdk.hooks.answers import Payload
from delegate_sdk.ir import Graph


@dataclass(frozen=True)
class Program(Parts):  # private constructor
    """What `lower` returns."""

    # Lets the system take back the pages of a mapped file; they are read again if they are needed.
    release_pages: Callable[[], None] = field(default=lambda: None, compare=False)  # private
    is_mapped: Callable[[], bool] = field(default=lambda: False, compare=False)  # private: it keeps nothing alive
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # private
    version: int = field(default=FORMAT_VERSION, compare=False)  # private: of the file that it was read from

    def save(self, path: str | os.PathLike[str], *, attachments: Mapping[str, bytes] | None = None) -> None:
        """Writes a .dlg file. If that fails, what was at `path` stays whole.

        `attachments` are named bytes, such as labels or a tokenizer, for the file to carry.
        """
        from delegate_sdk.format.writer import write_program  # slow to import, and a session never needs it

        write_program(self, path, self.attachments if attachments is None else attachments)

    def describe(self) -> dict[str, Any]:
        """Plain data: the steps, what crosses their edges, and why backends declined what they did."""
        from delegate_sdk.format.description import describe  # likewise

        return describe(self)

    def payloads(self, backend: str, method: str = "forward") -> list[tuple[Graph, Payload]]:
        """What `delegate_load` would get for each of the backend's steps in the method's first bucket, in order."""
        if method not in self.methods:
            raise DelegateError(f"the program has no method {method!r}; it has {', '.join(self.methods)}")
        steps = self.methods[method].variants[0].calls
        return [(step.graph, as_loaded(step.payload)) for step in steps if step.backend == backend]

    def __repr__(self) -> str:
        steps = {name: [s.backend or "host" for s in m.variants[0].calls] for name, m in self.methods.items()}
        return f"<Program {steps}>"
