"""The functions that a `Routine` node can name: each module's `__all__`. Files hold their names and arguments."""

from collections.abc import Callable
from typing import Any

from delegate_sdk.ops.routines import binning, functions, images, linalg, positions, sequences

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(module, name)
    for module in (binning, functions, images, linalg, positions, sequences)
    for name in module.__all__
}
