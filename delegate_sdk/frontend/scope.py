"""What a method or a body gathers while its nodes are converted: conditions to check, and random draws."""

import math
from typing import Any

from delegate_sdk.frontend.builder import Builder
from delegate_sdk.frontend.sizes import Sizes
from delegate_sdk.ir import Dim, Graph, TensorType, Value, dims
from delegate_sdk.ir.signature import GENERATOR, Guard
from delegate_sdk.ir.types import BOOL, INT64


class Scope:
    def __init__(self, graph: Graph, sizes: Sizes, is_body: bool = False) -> None:
        self.graph, self.sizes, self._is_body = graph, sizes, is_body
        self.guards: list[Guard] = []
        self._assertions: dict[Value | Dim, str] = {}
        self.first_generator: Value | None = None  # an input of the graph, added at the first draw
        self._draws = 0

    def dim(self, size: Any) -> Dim:
        return self.sizes.dim(size)

    def is_from_data(self, size: object) -> bool:
        return self.sizes.is_from_data(size)

    def measure(self, count: Value, bounds: dims.Bounds = (0, math.inf)) -> Dim:
        return self.sizes.measure(count, bounds)

    def assume(self, condition: Value | Dim, text: str) -> None:
        """A guard is checked before any step, so it serves neither data nor a body, which may never run."""
        if isinstance(condition, Value):
            if not (condition.is_constant and condition.data.all()):
                self._assertions.setdefault(condition, text)
        elif not dims.provably_le(1, condition):
            if self._is_body or self.is_from_data(condition):
                self._assertions.setdefault(condition, text)
            else:
                self.guards.append(Guard(condition, text))

    def asserted(self, results: list[Value]) -> list[Value]:
        """One result passes through the assertions, which would otherwise be pruned: the cheapest to copy."""
        if not self._assertions or not results:
            return results

        def cost(index: int) -> tuple[bool, float, int]:
            least, most = dims.bounds(results[index].type.size)
            return least <= 0, most, -index

        def check(value: Value, condition: Value, text: str) -> Value:
            return Builder(self.graph, [value.type], []).routine("check", value, condition, text)[0]

        b, chosen = Builder(self.graph, [], []), min(range(len(results)), key=cost)
        *others, (last, last_text) = ((b.cast(condition, BOOL), text) for condition, text in self._assertions.items())
        for condition, text in others:
            last = check(last, condition, text)
        return [check(value, last, last_text) if i == chosen else value for i, value in enumerate(results)]

    def generator(self) -> Value:
        if self.first_generator is None:
            self.first_generator = self.graph.input(GENERATOR, TensorType(INT64, (2,)))
        self._draws += 1
        return advanced(self.graph, self.first_generator, self._draws - 1)

    def last_generator(self) -> Value:
        """For the next call."""
        assert self.first_generator is not None
        return advanced(self.graph, self.first_generator, self._draws)


def advanced(graph: Graph, generator: Value, draws: int) -> Value:
    return Builder(graph, [], []).apply("add", generator, graph.constant([0, draws], INT64)) if draws else generator
