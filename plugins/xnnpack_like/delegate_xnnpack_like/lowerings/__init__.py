"""One rule for each op. A rule declines a node, or returns the function that writes its operators,
so what the backend claims and what it can run are the same thing."""

from delegate_xnnpack_like.lowerings import (  # noqa: F401  (each adds its rules)
    codes,
    convolutions,
    elementwise,
    folds,
    functions,
    indexing,
    layers,
    movement,
    ordering,
    pooling,
    positions,
    rows,
    sampling,
    special_layers,
)
from delegate_xnnpack_like.lowerings.rules import lowering_for

__all__ = ["lowering_for"]
