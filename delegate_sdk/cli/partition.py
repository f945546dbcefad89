"""A program's explanation as text, for `lower` and `inspect`."""

from collections import Counter
from typing import Any

from delegate_sdk.cli import text

_KINDS_SHOWN, _PLACES_SHOWN = 6, 5


def overview(report: dict[str, Any], variant: dict[str, Any]) -> str:
    bucket = f" for {text.assignments(variant['sizes'])}" if variant["sizes"] else ""
    bound = "at least " if variant["uncounted_steps"] and variant["delegated_share"] < 1 else ""
    steps = {index: report["steps"][index] for index in variant["steps"]}
    lines = [
        f"{variant['method']}{bucket}: {text.plural(len(steps), 'step')}, "
        f"{bound}{text.share(variant['delegated_share'])} of the arithmetic delegated"
    ]
    if assumed := {name: size for name, size in variant["counted_at"].items() if name not in variant["sizes"]}:
        lines[0] += f" (counted at {text.assignments(assumed)})"
    rows = [
        (
            index,
            step["backend"] or "host",
            *(("opaque", "") if step["share"] is None else (text.count(step["arithmetic"]), text.share(step["share"]))),
            *(text.size(sum(edge["bytes"] for edge in step[side])) for side in ("inputs", "outputs")),
            _ops(step["ops"]),
        )
        for index, step in steps.items()
    ]
    return "\n".join([*lines, text.table((">step", "runs on", ">operations", ">share", ">in", ">out", "ops"), rows)])


def from_c(report: dict[str, Any]) -> str:
    obstacles = [f"  {obstacle}" for obstacle in report["obstacles_to_c"]]
    return "\n".join(["It does not run from C:", *obstacles]) if obstacles else "It runs from C."


def _ops(ops: list[str]) -> str:
    counts = Counter(ops)
    shown = dict(counts.most_common(_KINDS_SHOWN))
    parts = [f"{op} x{number}" if number > 1 else op for op, number in counts.items() if op in shown]
    rest = len(ops) - sum(shown.values())
    return ", ".join([*parts, *([f"{rest} more"] if rest else [])])


def edges(report: dict[str, Any], variant: dict[str, Any]) -> str:
    rows = [
        (index, side[:-4], edge["name"], text.tensor(edge), text.size(edge["bytes"]), edge["quantization"] or "")
        for index in variant["steps"]
        for side in ("inputs", "outputs")
        for edge in report["steps"][index][side]
    ]
    return text.table((">step", "edge", "value", "type", ">bytes", "quantization"), rows)


def causes(report: dict[str, Any], variant: dict[str, Any]) -> str:
    """Each cause once, with the source lines at which it leaves the most arithmetic on the host."""
    steps = {index: report["steps"][index] for index in variant["steps"]}
    by_name = {node["node"]: node | {"step": index} for index, step in steps.items() for node in step["host_nodes"]}
    lines = []
    for cause in variant["causes"]:
        share = text.share(cause["arithmetic"] / max(variant["arithmetic"], 1))
        lines.append(f"On the host: {text.plural(len(cause['nodes']), 'node')}, with {share} of the arithmetic")
        lines += [f"  {entry['backend']}: {entry['reason']}" for entry in cause["reasons"]]
        lines += _places([by_name[name] for name in cause["nodes"]])
    return "\n".join(lines)


def _places(nodes: list[dict[str, Any]]) -> list[str]:
    places: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for node in nodes:
        places.setdefault((node["op"], node["line"]), []).append(node)
    ranked = sorted(places.values(), key=lambda place: -sum(node["arithmetic"] for node in place))
    lines = []
    for first, *others in ranked[:_PLACES_SHOWN]:
        more = f", and {len(others)} more" if others else ""
        where = f", at {first['line']}" if first["line"] else ""
        lines.append(f"    {first['node']} ({first['op']}) in step {first['step']}{more}{where}")
    if rest := sum(map(len, ranked[_PLACES_SHOWN:])):
        lines.append(f"    and {text.plural(rest, 'other node')}, which --json and --html list")
    return lines
