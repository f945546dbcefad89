"""Checks what a user gives as the path of a .dlg file."""

import contextlib
import os

from delegate_sdk.errors import FormatError
from delegate_sdk.format.parts import Parts


def checked_path(path: object) -> str:
    """`open` would take an integer for a file descriptor, and close it."""
    with contextlib.suppress(UnicodeError):
        if isinstance(path, str | os.PathLike) and (name := os.fsencode(path)) and 0 not in name:
            return os.fsdecode(path)
    advice = "save the program, and load that file" if isinstance(path, Parts) else "give a str or a Path"
    raise FormatError(f"the path of a .dlg file is needed, not {path!r:.60}; {advice}")
