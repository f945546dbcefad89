"""Asks the backends what they take, by lowering each region, and shrinks the regions until they take all of each."""

from collections.abc import Callable
from typing import Any

from delegate_executorch.grouping import Grouping
from delegate_executorch.programs import Region, as_aten
from delegate_sdk import PluginError, Program, UnsupportedError


def settle(grouping: Grouping, ranges: Any, lower: Callable[[Any], Program]) -> list[Region]:
    declined: dict[tuple[Any, ...], dict[Any, str]] = {}
    while True:
        count, regions = len(grouping.taken), grouping.regions()
        for region in regions:
            if (key := tuple(region.nodes)) not in declined:
                declined[key] = _declined(region, ranges, lower)
            for node, reason in declined[key].items():
                grouping.leave(node)
                if reason:
                    grouping.reasons[node] = reason
        if not any(declined[tuple(region.nodes)] for region in regions):
            return regions
        assert len(grouping.taken) < count


def _declined(region: Region, ranges: Any, lower: Callable[[Any], Program]) -> dict[Any, str]:
    """The nodes that must leave the region, each with the reason."""
    if not region.outputs and not region.writes:
        return dict.fromkeys(region.nodes, "")
    nodes = {node.name: node for node in region.nodes}
    try:
        description = lower(as_aten(region, ranges)).describe()
    except UnsupportedError as error:
        # The message has a line for each node that cannot be imported: "name (op): reason".
        lines = (line.strip().partition(" (") for line in str(error).splitlines())
        named = {nodes[name]: rest.partition("): ")[2] for name, _, rest in lines if name in nodes}
        return named or _all(region, str(error))

    steps = description["steps"]
    if foreign := next((step["backend"] for step in steps if step["backend"] and not step["native"]), None):
        raise PluginError(f"{foreign} runs only under Python; ExecuTorch needs a backend that `delegate config` lists")
    if description["control"]:
        return _all(region, "it needs a branch, a loop or a size from the data")
    if not steps:
        return _all(region, "there is nothing for a backend to compute")
    on_host = [step for step in steps if step["backend"] is None]
    reasons: dict[str, list[str]] = {}
    for entry in description["declined"]:  # a node is named after its first source, and may get a suffix
        reasons.setdefault(entry["node"].partition(".")[0], []).append(f"{entry['backend']}: {entry['reason']}")
    named = {
        nodes[name]: "; ".join(dict.fromkeys(reasons.get(name, ["it is part of an op that no backend takes"])))
        for step in on_host
        for name in step["sources"]
        if name in nodes
    }
    return named or (_all(region, f"no backend takes {', '.join(on_host[0]['ops'])}") if on_host else {})


def _all(region: Region, reason: str) -> dict[Any, str]:
    rest = f" (this goes for the {len(region.nodes) - 1} other nodes of its region too)" * (len(region.nodes) > 1)
    return dict.fromkeys(region.nodes, "") | {region.nodes[-1]: reason + rest}
