"""Finds installed plugins, and imports one by name."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

from delegate_sdk.errors import PluginError
from delegate_sdk.hooks.specs import PROJECT

if TYPE_CHECKING:
    from importlib import metadata


def installed() -> dict[str, metadata.EntryPoint]:
    """The installed backends by name. No plugin is imported."""
    from importlib import metadata

    return {point.name: point for point in sorted(metadata.entry_points(group=PROJECT), key=lambda p: p.name)}


def import_plugin(name: str) -> object:
    targets = _scan(name)
    module, _, attributes = (targets.pop() if len(targets) == 1 else _look_up(name)).partition(":")
    try:
        found: object = importlib.import_module(module.strip())
        for attribute in filter(None, attributes.strip().split(".")):
            found = getattr(found, attribute)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"the plugin {name} fails to import ({cause}); reinstall its package") from error
    return found


def _scan(name: str) -> set[str]:
    """What `name` points to, read straight from the folders on the path.

    importlib.metadata imports the email and zipfile packages and parses every distribution's entry points, all on
    the way to a process's first result. It is asked only if this finds no single answer.
    """
    targets = set()
    for folder in sys.path:
        try:
            entries = [entry for entry in os.listdir(folder or ".") if entry.endswith((".dist-info", ".egg-info"))]
        except OSError:
            continue
        for entry in entries:
            try:
                with open(os.path.join(folder, entry, "entry_points.txt"), encoding="utf-8") as file:
                    section = f"\n{file.read()}".partition(f"\n[{PROJECT}]")[2].partition("\n[")[0]
            except (OSError, ValueError):
                continue
            pairs = (line.partition("=") for line in section.splitlines())
            targets |= {target.partition("[")[0].strip() for key, _, target in pairs if key.strip() == name}
    return targets


def _look_up(name: str) -> str:
    import difflib
    from importlib import metadata

    points = metadata.entry_points(group=PROJECT, name=name)
    owners = {point.value.partition("[")[0]: point.dist.name if point.dist else point.value for point in points}
    if len(owners) > 1:
        raise PluginError(f"the packages {' and '.join(sorted(owners.values()))} both give {name}; uninstall one")
    if not owners:
        known = installed()
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]}?" if close else "install its package with pip"
        raise PluginError(f"there is no backend {name!r}; {advice} (installed: {', '.join(known) or 'none'})")
    return next(iter(owners))
