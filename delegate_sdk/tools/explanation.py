"""`Program.describe`, with the arithmetic, the bytes at each edge, and why each host node is there."""

from collections.abc import Iterator, Mapping
from typing import Any

from delegate_sdk.errors import GraphError
from delegate_sdk.format.parts import Method, Step, Variant
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Dim, Node, dims
from delegate_sdk.tools.causes import group_by_cause
from delegate_sdk.tools.counting import how_bodies_count, other_sizes
from delegate_sdk.tools.outline import bodies, source_line, step_numbers
from delegate_sdk.tools.sizes import check_sizes, choose_sizes


def explain(program: Program, sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Quantities that depend on dynamic dimensions are for each variant's `counted_at` and `other_sizes`."""
    check_sizes(list(program.methods.values()), sizes or {}, from_data=True)
    report, numbers = program.describe(), step_numbers(program)
    report["variants"] = [
        {"method": name, **_summary(method, variant, sizes or {}, report["steps"], numbers)}
        for name, method in program.methods.items()
        for variant in method.variants
    ]
    attachments = {name: len(contents) for name, contents in program.attachments.items()}
    return report | {"format": program.version, "attachments": attachments, "obstacles_to_c": obstacles_to_c(program)}


def _summary(
    method: Method,
    variant: Variant,
    given: Mapping[str, int],
    described: list[dict[str, Any]],
    numbers: Mapping[int, int],
) -> dict[str, Any]:
    """Annotates the variant's entries in `described` too."""
    counted_at, _ = choose_sizes(method, variant, given)
    summary: dict[str, Any] = {"sizes": dict(variant.sizes), "counted_at": counted_at}
    summary["other_sizes"] = other_sizes(method, variant, counted_at, given)
    sizes = counted_sizes(summary)
    entries = {numbers[id(step)]: described[numbers[id(step)]] for step in variant.calls}
    on_host: dict[Node, int] = {}
    reasons: dict[str, list[dict[str, str]]] = {}
    for part, repeats in _parts(variant, sizes):
        reasons |= (own := reasons_by_node(part))
        for step in (step for step in part.steps if isinstance(step, Step)):
            work = _annotate(entries[numbers[id(step)]], step, sizes, repeats, own)
            on_host |= work if step.backend is None else {}
    total = sum(entry["arithmetic"] or 0 for entry in entries.values())
    for entry in entries.values():
        entry["share"] = None if entry["arithmetic"] is None else entry["arithmetic"] / max(total, 1)
    all_delegated = bool(entries) and all(entry["backend"] for entry in entries.values())
    return summary | {
        "steps": list(entries),
        "outline": _outline(variant, numbers),
        "arithmetic": total,
        "counting": how_bodies_count(variant),
        "delegated_share": (total - sum(on_host.values())) / total if total else float(all_delegated),
        "uncounted_steps": [index for index, entry in entries.items() if entry["arithmetic"] is None],
        "causes": group_by_cause(on_host, reasons),
    }


def counted_sizes(summary: Mapping[str, Any]) -> dict[str, int]:
    return {**summary["counted_at"], **{size["name"]: size["counted_at"] for size in summary["other_sizes"]}}


def _parts(variant: Variant, sizes: Mapping[str, int], repeats: int = 1) -> Iterator[tuple[Variant, int]]:
    """The variant and each body in it, with the number of times that it counts."""
    yield variant, repeats
    for step in (step for step in variant.steps if not isinstance(step, Step)):
        rows = at(step.inputs[step.carried].shape[0], sizes) if step.kind == "scan" else 1
        for body in step.bodies:
            yield from _parts(body, sizes, repeats * rows)


def _outline(variant: Variant, numbers: Mapping[int, int]) -> list[dict[str, Any]]:
    return [
        {"step": numbers[id(step)]}
        if isinstance(step, Step)
        else {"control": numbers[id(step)], "bodies": {role: _outline(body, numbers) for role, body in bodies(step)}}
        for step in variant.steps
    ]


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
    """Zero where it has no meaning: a body may be counted at sizes that it never runs with."""
    try:
        number = dims.substitute(quantity, sizes)
    except GraphError:  # a division by zero
        return 0
    assert isinstance(number, int)
    return max(number, 0)


def recorded_arithmetic(step: Step, sizes: Mapping[str, int]) -> int | None:
    """Of an opaque step; format 1 has none."""
    return None if step.arithmetic is None else at(step.arithmetic, sizes)


def label(node: Node) -> str:
    return "+".join(node.op.labels)


def _annotate(
    entry: dict[str, Any], step: Step, sizes: Mapping[str, int], repeats: int, reasons: Mapping[str, Any]
) -> dict[Node, int]:
    """Returns each node's arithmetic."""
    for edge, value in zip((*entry["inputs"], *entry["outputs"]), (*step.inputs, *step.outputs), strict=True):
        edge["bytes"] = at(value.type.nbytes, sizes)
    work = {node: repeats * at(node.op.arithmetic(node), sizes) for node in step.graph.nodes}
    recorded = recorded_arithmetic(step, sizes)
    entry["arithmetic"] = sum(work.values()) if step.payload.keep_graph else recorded and repeats * recorded
    entry["repeats"] = repeats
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
    return work
