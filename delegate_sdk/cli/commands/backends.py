"""List the installed backends and their options, and say why any cannot be used."""

import argparse
import dataclasses
from importlib import metadata
from typing import Any

from delegate_sdk.cli import Report
from delegate_sdk.errors import DelegateError
from delegate_sdk.hooks.plugins import find_plugin, installed
from delegate_sdk.progress import stage

EXAMPLE = "delegate backends"


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> Report:
    entries = [_entry(name, point) for name, point in installed().items()]
    nothing = "No backend is installed. Install a plugin with pip, or write one with `delegate new NAME`."
    return Report({"backends": entries}, "\n".join(map(_lines, entries)) or nothing)


def _entry(name: str, point: metadata.EntryPoint) -> dict[str, Any]:
    entry = {"name": name, "package": point.dist.name if point.dist else None}
    try:
        with stage(f"importing {name}"):
            backend = find_plugin(name).backend
    except DelegateError as error:
        return {**entry, "error": str(error)}
    except SystemExit as error:
        return {**entry, "error": f"the plugin {name} exits when imported ({error.code}); reinstall its package"}
    options = {"options": _defaults(backend.options), "load_options": _defaults(backend.load_options)}
    return {**entry, "error": None, "version": backend.version, **options}


def _defaults(definition: type) -> dict[str, Any]:
    """None for an option with no default; the repr of one that JSON cannot hold."""
    found = {}
    for field in dataclasses.fields(definition):
        value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        plain = isinstance(value, bool | int | float | str | None)
        found[field.name] = None if value is dataclasses.MISSING else value if plain else repr(value)
    return found


def _lines(entry: dict[str, Any]) -> str:
    if entry["error"]:
        return f"{entry['name']} ({entry['package']})\n  cannot be used: {entry['error']}"
    lines = [f"{entry['name']} {entry['version']} ({entry['package']})"]
    for key, label in (("options", "lowering options"), ("load_options", "load options")):
        if entry[key]:
            lines.append(f"  {label}: {', '.join(f'{name}={value}' for name, value in entry[key].items())}")
    return "\n".join(lines)
