"""Groups the host's nodes by why they are there."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from delegate_sdk.ir import Node

Reasons = tuple[tuple[str, str], ...]  # (backend, reason)
_BLANK = "..."


def group_by_cause(work: Mapping[Node, int], declined: Mapping[str, Sequence[dict[str, str]]]) -> list[dict[str, Any]]:
    """Reasons that differ only in the node's own values have one cause. The most arithmetic comes first."""
    given = {node: tuple((d["backend"], d["reason"]) for d in declined.get(node.name, ())) for node in work}
    # Export names a value after its op, so "tanh" in a reason may be either. It is the value if other reasons agree.
    cautious = {node: _blanked(reasons, node, {node.op.name, *node.op.labels}) for node, reasons in given.items()}
    known = set(cautious.values())
    groups: dict[Reasons, list[Node]] = {}
    for node, reasons in given.items():
        bold = _blanked(reasons, node, set())
        groups.setdefault(bold if bold in known else cautious[node], []).append(node)
    causes: list[dict[str, Any]] = []
    for shared, nodes in groups.items():
        wording = given[nodes[0]] if len({given[node] for node in nodes}) == 1 else shared
        causes.append(
            {
                "reasons": [{"backend": backend, "reason": reason} for backend, reason in wording],
                "nodes": [node.name for node in nodes],
                "arithmetic": sum(work[node] for node in nodes),
            }
        )
    return sorted(causes, key=lambda cause: (-cause["arithmetic"], -len(cause["nodes"])))


def _blanked(reasons: Reasons, node: Node, kept: set[str]) -> Reasons:
    """Without the names, shapes and scales of the node's values."""
    values = (*node.inputs, *node.outputs)
    blanks = {str(value.type): f"{value.dtype}[{_BLANK}]" for value in values}
    blanks |= {str(value.quant): _BLANK for value in values if value.quant}
    blanks |= {value.name: _BLANK for value in values if value.name and value.name not in kept}

    def blank(reason: str) -> str:
        for text in sorted((text for text in blanks if text in reason), key=len, reverse=True):
            reason = re.sub(rf"(?<![\w.]){re.escape(text)}(?!\.?\w)", blanks[text], reason)
        return reason

    return tuple((backend, blank(reason)) for backend, reason in reasons)
