"""Which values share a scale and a dtype, and the quantize and dequantize ops that say so."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from delegate_sdk.frontend.quantization.core_ops import maker
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.static.steps import Step
from delegate_sdk.hooks import QuantizationNeeds

decomposed = torch.ops.quantized_decomposed


@dataclasses.dataclass(eq=False)
class Grid:
    """The numbers that codes can stand for. Its scale and zero point are chosen to suit all of its `values`."""

    dtype: str
    values: list[Any]
    fixed: tuple[float, float] | None = None  # a range that the backend asks for
    joined: "Grid | None" = None

    @property
    def final(self) -> "Grid":
        grid = self
        while grid.joined:
            grid = grid.joined
        return grid


def _widest(*dtypes: str | None) -> str:
    return max(filter(None, dtypes), key=lambda dtype: getattr(torch, dtype).itemsize)


class Grids:
    """An op reads operands of its own dtype. Its result is wider if a reader is, so that nothing is lost on the way."""

    def __init__(self, steps: Sequence[Step], dtypes: Mapping[Any, str], needs: QuantizationNeeds) -> None:
        self._steps, self._needs = steps, needs
        self._made: dict[Any, Grid] = {}
        self._read: dict[tuple[Any, str], Grid] = {}  # for the readers that the value's own grid does not suit
        self._edges: dict[tuple[Any, Any], Grid] = {}
        wanted: dict[Any, str] = {}
        for step in reversed(steps):
            own = None if step.keeps_scale else dtypes[step.node]
            later = wanted.get(step.last) if step.keeps_scale or self._shares(step) else None
            for x in step.operands if own or later else ():
                wanted[x] = _widest(own, later, wanted.get(x))
        for step in steps:
            self._add(step, dtypes[step.node], _widest(dtypes[step.node], wanted.get(step.last)))

    def _shares(self, step: Step) -> bool:
        listed = self._needs.ops
        # Padding adds no other numbers than its value. A concat is a copy, so other scales would take a rescale.
        unasked = step.op == "pad" or (step.op == "concat" and listed is not None and "rescale" not in listed)
        return unasked or step.op in self._needs.shared_scales

    def _add(self, step: Step, own: str, wide: str) -> None:
        ranges = self._needs.output_ranges
        fixed = ranges.get(step.last_op or step.op) or ranges.get(step.op)
        if step.keeps_scale and not fixed:
            result = self._made.get(step.operands[0]) or self.of(step.operands[0], wide)
            grids = [result]
        elif self._shares(step):
            result = Grid(wide, [step.last, *step.operands], fixed)
            grids = [result] * len(step.operands)
            for x in step.operands:
                if not (grid := self.of(x, wide).final).fixed and grid is not result:
                    result.values += grid.values
                    grid.joined = result
        else:
            result, grids = Grid(wide, [step.last], fixed), [self.of(x, own) for x in step.operands]
        self._edges.update({(maker(step.node), x): grid for x, grid in zip(step.operands, grids, strict=True)})
        if step.gives_codes:
            self._made[step.last] = result

    def of(self, value: Any, dtype: str) -> Grid:
        made = self._made.get(value)
        return made if made and made.dtype == dtype else self._read.setdefault((value, dtype), Grid(dtype, [value]))

    def round_everywhere(self, values: Collection[Any], dtype: str) -> None:
        """All their users get codes: on the widest grid that one has, or else on a new one of this dtype."""
        for value in values:
            dtypes = [kind for x, kind in self._read if x is value] or [dtype]
            self._made[value] = self._made.get(value) or self.of(value, _widest(*dtypes))

    def insert(self, draft: Draft, choose: Callable[[Grid], tuple[float, int]]) -> None:
        grids = dict.fromkeys(grid.final for grid in (*self._made.values(), *self._edges.values()))
        parameters = {grid: (*choose(grid), *_limits(grid.dtype)) for grid in grids}
        rounded: dict[tuple[Any, Grid], Any] = {}

        def on_grid(value: Any, source: Any, grid: Grid) -> Any:
            if (value, grid) not in rounded:
                codes = draft.call_after(source, decomposed.quantize_per_tensor.default, *parameters[grid])
                rounded[value, grid] = draft.call_after(
                    codes, decomposed.dequantize_per_tensor.default, *parameters[grid]
                )
            return rounded[value, grid]

        sources = {}
        for value, grid in self._made.items():
            users = list(value.users)
            sources[value] = on_grid(value, value, grid.final)
            for user in users:
                user.replace_input_with(value, sources[value])
        for (user, value), grid in self._edges.items():
            source = sources.get(value, value)
            user.replace_input_with(source, on_grid(value, source, grid.final))


def _limits(dtype: str) -> tuple[int, int, Any]:
    limits = torch.iinfo(getattr(torch, dtype))
    return limits.min, limits.max, getattr(torch, dtype)
