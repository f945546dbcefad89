"""Timing engines in turns, so that a machine whose speed drifts treats them alike, and saying where that was done."""

import argparse
import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

Name = TypeVar("Name")
OURS = "ours"
PAUSE_SECONDS = 0.1  # thread pools spin for a while after a call, and would take cores from the next engine


def take_turns(turns: Mapping[Name, Callable[[], Iterable[float]]], rounds: int) -> dict[Name, float]:
    """A turn gives the seconds of some calls. The result is each engine's median over all of its turns."""
    found: dict[Name, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            time.sleep(PAUSE_SECONDS)
            found[name].extend(turn())
    return {name: statistics.median(times) for name, times in found.items()}


def repeat_for(call: Callable[[], object], seconds: float) -> list[float]:
    """Times one call at least, after an untimed one that brings this engine's weights back into the cache."""
    call()
    stamps = [time.perf_counter()]
    while len(stamps) == 1 or stamps[-1] - stamps[0] < seconds:
        call()
        stamps.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(stamps)]


def medians(calls: Sequence[Callable[[], object]], rounds: int, seconds: float = 0.1) -> list[float]:
    """Each call's median time, from turns of about so many seconds."""
    return list(take_turns({i: partial(repeat_for, call, seconds) for i, call in enumerate(calls)}, rounds).values())


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.machine()


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def threads_named(count: int) -> str:
    return f"{count} thread{'s' * (count != 1)}"


def positive(given: str) -> int:
    if not given.isdecimal() or not int(given):
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {given!r}")
    return int(given)
