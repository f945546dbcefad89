"""The sizes at which a variant's arithmetic is counted, where only a call could tell the true ones."""

import contextlib
from collections.abc import Mapping
from typing import Any

from delegate_sdk.errors import GraphError
from delegate_sdk.format.parts import ControlStep, Method, Variant
from delegate_sdk.ir import Value, dims, formulas
from delegate_sdk.tools.outline import controls, source_line
from delegate_sdk.tools.sizes import completed, dimensions

_BODIES = {
    "cond": "Both sides of a branch are counted, though a call runs one.",
    "while": "A loop is counted for one iteration, since the data decide how many it makes.",
    "scan": "A scan's body is counted once for each row.",
}


def other_sizes(
    method: Method, variant: Variant, chosen: Mapping[str, int], given: Mapping[str, int]
) -> list[dict[str, Any]]:
    """The dimensions that no input's shape has: each one's origin and bounds, and the size that it counts at."""

    def entry(symbol: dims.Symbol, origin: str, size: int | None, read: Value | None = None) -> dict[str, Any]:
        name, low, high = symbol
        least = max(low, 1) if high is None else min(max(low, 1), high)
        bounds = {"low": low if low > -formulas.LARGEST else None, "high": high}
        return {
            "name": name,
            "origin": origin,
            "line": lines.get(read, ""),
            **bounds,
            "counted_at": least if size is None else size,
        }

    lines: dict[Value | None, str] = {
        outer: source_line(inner.producer)
        for step in variant.calls
        for outer, inner in zip(step.outputs, step.graph.outputs, strict=True)
        if inner.producer
    }
    known: dict[str, int] = {}
    with contextlib.suppress(GraphError):  # the model cannot run at the chosen sizes
        known = completed(method, chosen)
    # Beside a dynamic dimension, which counts as small, an upper bound would be out of all proportion.
    is_static = not dimensions(method)
    return [
        *(entry(size, formulas.text(formula), known.get(size.name)) for size, formula in method.signature.derived),
        *(
            entry(size, _origin(step), given.get(size.name, size.high if is_static else None), step.inputs[0])
            for step in controls(variant)
            for size in step.defines
        ),
    ]


def _origin(step: ControlStep) -> str:
    if step.kind == "measure":
        return f"the data: the value of {step.inputs[0].name}"
    return f"the data: the side that the branch {step.outputs[0].name} takes"


def how_bodies_count(variant: Variant) -> list[str]:
    kinds = {step.kind for step in controls(variant)}
    return [sentence for kind, sentence in _BODIES.items() if kind in kinds]
