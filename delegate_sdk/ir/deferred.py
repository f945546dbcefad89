"""A graph that is made only if something looks at it."""

from collections.abc import Callable
from typing import Any

from delegate_sdk.ir.graph import Graph


class Deferred(Graph):
    def __init__(self, make: Callable[[], Graph]) -> None:
        self._make = make

    def __getattr__(self, name: str) -> Any:
        if not is_deferred(self) or name.startswith("__"):
            return object.__getattribute__(self, name)
        first = self.__dict__.setdefault("_made", self._make())  # of two threads' graphs, both get the same
        self.__dict__.update(vars(first))
        return object.__getattribute__(self, name)


def is_deferred(graph: Graph) -> bool:
    """Whether it is yet to be made."""
    return "_make" in vars(graph) and "inputs" not in vars(graph)
