"""Tables and quantities, for people at a terminal."""

import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from delegate_sdk.errors import DelegateError, InputError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names come from models, and must not steer the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Unfailing:
    """Standard error, for what is only said in passing: a full disk or a closed pipe there must not stop the work."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if it was closed, and print would then use standard output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            silence(self._stream)
        return len(text)


def silence(stream: TextIO) -> None:
    """Python would report a failed write again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(text: str, end: str = "\n") -> None:
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        silence(sys.stdout)
        raise DelegateError(f"cannot write to standard output: {error.strerror}; redirect it elsewhere") from error


def decoded(data: bytes, source: str) -> str:
    """With no byte order mark, and with Unix's line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def note(text: str) -> None:
    print(printable(f"note: {text}"), file=sys.stderr)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A heading that starts with ">" aligns its column to the right."""
    cells = [[name.removeprefix(">") for name in header], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligners = [str.rjust if name.startswith(">") else str.ljust for name in header]
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)).rstrip()
        for row in cells
    )


def _scaled(number: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g} {unit}".rstrip()
        number /= 1000
    return f"{number:.3g} {units[-1]}"


def size(nbytes: int) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def count(number: int) -> str:
    return _scaled(number, ("", "k", "M", "G", "T"))


def duration(milliseconds: float) -> str:
    return _scaled(milliseconds * 1000, ("us", "ms", "s"))


def share(fraction: float) -> str:
    """Never rounds a part to all or nothing."""
    return ">99.9%" if 0.999 < fraction < 1 else "<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def tensor(entry: dict[str, Any]) -> str:
    return f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]"


def not_reached(steps: Sequence[dict[str, Any]]) -> list[str]:
    """A line for each body that holds some of these steps."""
    places: dict[str, list[str]] = {}
    for entry in steps:
        places.setdefault(f", in {entry['within'][-1]}" if entry["within"] else "", []).append(str(entry["step"]))
    return [f"Not reached: step{'s' * (len(ids) > 1)} {', '.join(ids)}{place}." for place, ids in places.items()]


def assignments(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())
