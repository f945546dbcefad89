"""Finds installed plugins, and imports one by name."""

from importlib import metadata

from delegate_sdk.errors import PluginError
from delegate_sdk.hooks.specs import PROJECT


def installed() -> dict[str, metadata.EntryPoint]:
    """The installed backends by name. No plugin is imported."""
    return {point.name: point for point in sorted(metadata.entry_points(group=PROJECT), key=lambda p: p.name)}


def import_plugin(name: str) -> object:
    point = _entry_point(name)
    try:
        return point.load()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"the plugin {name} fails to import ({cause}); reinstall its package") from error


def _entry_point(name: str) -> metadata.EntryPoint:
    points = {point.value.partition("[")[0].strip(): point for point in metadata.entry_points(group=PROJECT, name=name)}
    if len(points) > 1:
        owners = sorted(point.dist.name if point.dist else point.value for point in points.values())
        raise PluginError(f"the packages {' and '.join(owners)} both give {name}; uninstall one")
    if not points:
        import difflib

        known = installed()
        close = difflib.get_close_matches(name, known, 1)
        advice = f"did you mean {close[0]}?" if close else "install its package with pip"
        raise PluginError(f"there is no backend {name!r}; {advice} (installed: {', '.join(known) or 'none'})")
    return points.popitem()[1]
