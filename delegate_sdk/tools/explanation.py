"""`Program.describe`, with the arithmetic, the bytes at each edge, and why each host node is there."""

from collections.abc import Mapping
from typing import Any

from delegate_sdk.format.program import Program, Step, Variant
from delegate_sdk.ir import Dim, Node, dims
from delegate_sdk.tools.causes import group_by_cause
from delegate_sdk.tools.sizes import check_sizes, choose_sizes


def explain(program: Program, sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Quantities that depend on dynamic dimensions are for each variant's `counted_at`."""
    check_sizes(list(program.methods.values()), sizes or {})
    report = program.describe()
    described = iter(enumerate(report["steps"]))
    report["variants"] = []
    for name, method in program.methods.items():
        for variant in method.variants:
            counted_at, _ = choose_sizes(method, variant, sizes or {})
            entries = dict(next(described) for _ in variant.calls)
            reasons = reasons_by_node(variant)
            for step, entry in zip(variant.calls, entries.values(), strict=True):
                _annotate(entry, step, counted_at, reasons)
            total = sum(entry["arithmetic"] or 0 for entry in entries.values())
            for entry in entries.values():
                entry["share"] = None if entry["arithmetic"] is None else entry["arithmetic"] / max(total, 1)
            host = [entry for entry in entries.values() if entry["backend"] is None]
            all_delegated = bool(entries) and not host
            delegated = total - sum(entry["arithmetic"] for entry in host)
            on_host = (node for step in variant.calls if step.backend is None for node in step.graph.nodes)
            causes = group_by_cause({node: at(node.op.arithmetic(node), counted_at) for node in on_host}, reasons)
            report["variants"].append(
                {
                    "method": name,
                    "sizes": dict(variant.sizes),
                    "counted_at": counted_at,
                    "steps": list(entries),
                    "arithmetic": total,
                    "delegated_share": delegated / total if total else float(all_delegated),
                    "uncounted_steps": [index for index, entry in entries.items() if entry["arithmetic"] is None],
                    "causes": causes,
                }
            )
    attachments = {name: len(contents) for name, contents in program.attachments.items()}
    return report | {"format": program.version, "attachments": attachments, "obstacles_to_c": obstacles_to_c(program)}


def obstacles_to_c(program: Program) -> list[str]:
    """Why the C runtime would refuse the file, each with its way out."""
    steps = [step for method in program.methods.values() for variant in method.variants for step in variant.calls]
    found = ["it has format 1; rewrite it with `delegate upgrade`"] * (program.version < 2)
    if on_host := [*dict.fromkeys(op for step in steps if step.backend is None for op in step.ops)]:
        named = ", ".join(on_host[:5]) + ", ..." * (len(on_host) > 5)
        found.append(f"it has host steps ({named}); lower it strictly, to backends that take every op")
    # Format 1 does not say which backends have a library.
    in_python = dict.fromkeys(s.backend for s in steps if s.backend and not s.native and program.version > 1)
    way_out = "lower to a backend that has a library, or if a later version has one, run `delegate upgrade` with that"
    return found + [f"{name} runs only under Python; {way_out}" for name in in_python]


def reasons_by_node(variant: Variant) -> dict[str, list[dict[str, str]]]:
    reasons: dict[str, list[dict[str, str]]] = {}
    for entry in variant.declined:
        reasons.setdefault(entry.node, []).append({"backend": entry.backend, "reason": entry.reason})
    return reasons


def at(quantity: Dim, sizes: Mapping[str, int]) -> int:
    number = dims.substitute(quantity, sizes)
    assert isinstance(number, int)
    return number


def recorded_arithmetic(step: Step, sizes: Mapping[str, int]) -> int | None:
    """Of an opaque step; format 1 has none."""
    return None if step.arithmetic is None else at(step.arithmetic, sizes)


def label(node: Node) -> str:
    return "+".join(node.op.labels)


def source_line(node: Node) -> str:
    return next((source.line for source in node.sources if source.line), "")


def _annotate(entry: dict[str, Any], step: Step, sizes: Mapping[str, int], reasons: Mapping[str, Any]) -> None:
    for edge, value in zip((*entry["inputs"], *entry["outputs"]), (*step.inputs, *step.outputs), strict=True):
        edge["bytes"] = at(value.type.nbytes, sizes)
    work = {node: at(node.op.arithmetic(node), sizes) for node in step.graph.nodes}
    entry["arithmetic"] = sum(work.values()) if step.payload.keep_graph else recorded_arithmetic(step, sizes)
    entry["host_nodes"] = [
        {
            "node": node.name,
            "op": label(node),
            "arithmetic": work[node],
            "line": source_line(node),
            "reasons": reasons.get(node.name, []),
        }
        for node in work
        if step.backend is None
    ]
