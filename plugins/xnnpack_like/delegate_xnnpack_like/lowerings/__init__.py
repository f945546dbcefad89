"""One rule for each op. A rule declines a node, or returns the function that writes its kernel calls,
so what the backend claims and what it can run are the same thing."""

from delegate_xnnpack_like.lowerings import (  # noqa: F401  (each adds its rules)
    attention,
    conv,
    elementwise,
    indexing,
    linear,
    movement,
    pooling,
    rows,
)
from delegate_xnnpack_like.lowerings.rules import lowering_for

__all__ = ["lowering_for"]
