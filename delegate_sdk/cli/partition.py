"""A program's explanation as text, for `lower` and `inspect`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from delegate_sdk.cli import text
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.tools.outline import HEADINGS, NOUNS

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
    header = (">step", "runs on", ">operations", ">share", ">in", ">out", "ops")
    lines += [text.table(header, list(_rows(report, variant["outline"], ""))), *variant["counting"]]
    return "\n".join([*lines, *map(_size, variant["other_sizes"])])


def _rows(report: dict[str, Any], outline: list[dict[str, Any]], indent: str) -> Iterator[tuple[object, ...]]:
    """The last column shows the nesting."""
    blank = ("",) * 6
    for item in outline:
        if "step" in item:
            step = report["steps"][item["step"]]
            work = (
                ("opaque", "") if step["share"] is None else (text.count(step["arithmetic"]), text.share(step["share"]))
            )
            crossing = (text.size(sum(edge["bytes"] for edge in step[side])) for side in ("inputs", "outputs"))
            yield item["step"], step["backend"] or "host", *work, *crossing, indent + _ops(step["ops"])
            continue
        control = report["control"][item["control"]]
        if not item["bodies"]:
            yield *blank, f"{indent}size {control['defines'][0]} = {control['inputs'][0]['name']}"
        for role, body in item["bodies"].items():
            title = " ".join(dict.fromkeys((NOUNS[control["kind"]], control["name"])))  # export calls a scan "scan"
            heading = f"{title}, {HEADINGS[control['kind'], role]}:"
            yield *blank, f"{indent}{heading}{'' if body else ' nothing to compute'}"
            yield from _rows(report, body, f"{indent}| ")


def _size(size: dict[str, Any]) -> str:
    ends = [
        f"{words} {size[end]}" for end, words in (("low", "at least"), ("high", "at most")) if size[end] is not None
    ]
    bounds = f" ({', '.join(ends)})" if ends else ""
    line = f"\n  at {size['line']}" if size["line"] else ""
    return (
        f"The size {size['name']}{bounds} follows from {size['origin']}. It is counted at {size['counted_at']}.{line}"
    )


def state(report: dict[str, Any]) -> str:
    rows = [(name, text.tensor(tensor)) for name, tensor in report["state"].items() if name != GENERATOR]
    lines = [text.table(("state", "type"), rows)] if rows else []
    if GENERATOR in report["state"]:
        lines.append(f"It draws random numbers. The state {GENERATOR} holds the seed and the count of draws so far.")
    return "\n".join(lines)


def complex_edges(report: dict[str, Any]) -> str:
    leaves = (leaf for method in report["methods"].values() for leaf in (*method["inputs"], *method["outputs"]))
    names = ", ".join(dict.fromkeys(leaf["name"] for leaf in leaves if leaf.get("complex")))
    return names and f"Complex to the caller, and shown with a last axis of the real and imaginary part: {names}"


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
