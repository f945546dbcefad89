"""How many threads a session gets."""

import os
import re
from collections.abc import Iterator

import numpy as np

from delegate_sdk.errors import DelegateError

MAX_THREADS = 1024  # each costs a stack and scratch memory, so a slip such as threads=10**6 must not reach a backend
# The files that hold a quota and its period, by the type of the file system.
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def thread_count(threads: object) -> int:
    if threads is None:
        return min(usable_cpus(), MAX_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise DelegateError(
            f"threads must be a positive integer up to {MAX_THREADS}, or None for all CPUs, not {threads!r}"
        )
    return int(threads)


def usable_cpus(proc: str = "/proc/self") -> int:
    """The CPUs in the affinity mask, or the tightest cgroup quota. That is rounded down, since more is throttled."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder, files in _cgroup_folders(proc):
        words = [word for name in files for word in _read(os.path.join(folder, name)).split()]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # else "max" or -1: no quota
            cpus = min(cpus, int(words[0]) // int(words[1]))
    return max(cpus, 1)


def _cgroup_folders(proc: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The process's CPU cgroups, and those above them that it can see."""
    paths = {}
    for line in _read(f"{proc}/cgroup").split("\n"):
        controllers, colon, path = line.partition(":")[2].partition(":")
        if colon and (not controllers or "cpu" in controllers.split(",")):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in _read(f"{proc}/mountinfo").split("\n"):
        place, system = (half.split(" ") for half in line.partition(" - ")[::2])
        if system[0] not in paths or len(place) < 5 or (system[0] == "cgroup" and "cpu" not in system[-1].split(",")):
            continue
        root, mount = map(_unescaped, place[3:5])
        # A container mounts its own cgroup only, while the path may still be the host's.
        parts = os.path.relpath(paths[system[0]] or "/", root).split("/")
        for depth in range(1 if parts[0] in (".", "..") else len(parts) + 1):
            yield os.path.join(mount, *parts[:depth]), _QUOTA_FILES[system[0]]


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) if "\\" in field else field


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
