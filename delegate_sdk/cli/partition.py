"""A program's explanation as text, for `lower` and `inspect`."""

from collections import Counter
from typing import Any

from delegate_sdk.cli import text

_KINDS_SHOWN = 6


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


def host_nodes(report: dict[str, Any], variant: dict[str, Any]) -> str:
    lines = []
    for index in variant["steps"]:
        for node in report["steps"][index]["host_nodes"]:
            lines.append(f"  {node['node']} ({node['op']}), step {index}")
            lines += [f"      {entry['backend']}: {entry['reason']}" for entry in node["reasons"]]
            lines += [f"      at {node['line']}"] if node["line"] else []
    return "\n".join(["On the host:", *lines]) if lines else ""
