"""Writes the graph after each pass, as numbered text files."""

import os
import re
from pathlib import Path

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.description import nested
from delegate_sdk.format.parts import Step, Variant


class Dump:
    """With no folder, it does nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise DelegateError(f"dump must be the path of a folder, not {folder!r}")
        self._folder = None if folder is None else Path(folder)
        self._count = 0

    def write(self, label: str, graph: object) -> None:
        if self._folder is None:
            return
        path = self._folder / f"{self._count:03}-{re.sub(r'[^A-Za-z0-9_=.]+', '-', label)[:200]}.txt"
        self._count += 1
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{graph}\n", encoding="utf-8")
        except OSError as error:
            raise DelegateError(f"cannot write {path}: {error.strerror}; give dump a writable folder") from error

    def write_steps(self, label: str, variant: Variant) -> None:
        steps = ((step, within) for step, within in nested(variant) if isinstance(step, Step))
        for index, (step, within) in enumerate(steps):
            self.write(" in ".join([f"{label} step{index} {step.backend or 'host'}", *within[-1:]]), step.graph)
