"""The mark on a layer whose channels `quantize` has scaled, so that they are no longer the float model's numbers.

It starts the layer's source line. So files keep it, reports show it, and `delegate compare` can allow for it.
"""

import re

from delegate_sdk.ir.graph import Node

KEY = "delegate_equalized_axis"  # in an FX node's meta["custom"], which torch.export.save keeps
_MARK = re.compile(r"\[equalized along axis (-\d+)\]")


def marked(line: str, axis: int | None) -> str:
    return line if axis is None else f"[equalized along axis {axis}] {line}".strip()


def equalized_axis(node: Node) -> int | None:
    """Counted from the end."""
    return next((int(found[1]) for source in node.sources if (found := _MARK.match(source.line))), None)
