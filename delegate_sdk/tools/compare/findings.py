"""One row for each layer, however often it ran."""

from typing import Any, TypeAlias

from delegate_sdk.format.parts import Variant
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Node, Value
from delegate_sdk.tools.compare.frames import Frame, Observed, iterations
from delegate_sdk.tools.compare.tapping import taps
from delegate_sdk.tools.explanation import label
from delegate_sdk.tools.outline import enclosing, source_line, step_numbers

Row: TypeAlias = dict[str, Any]


class Findings:
    """A row has the errors of the layer's worst run, and under "order", when it first went wrong."""

    def __init__(self, program: Program) -> None:
        self._numbers = step_numbers(program)
        self._rows: dict[int, dict[Value, Row]] = {}  # by the step's id, and the value of its own graph
        self._untapped: dict[int, str] = {}
        self._unsized: dict[Value, Value] = {}

    def ran(self, seen: Observed) -> None:
        """Comes before that run's `add` and `unsized`."""
        self._rows.setdefault(id(seen.step), {})
        self._unsized = dict(zip(taps(seen.graph), taps(seen.step.graph), strict=True))
        if seen.untapped:
            self._untapped.setdefault(id(seen.step), seen.untapped)

    def unsized(self, value: Value) -> Value:
        return self._unsized[value]

    def add(self, frame: Frame, seen: Observed, value: Value, node: Node | None, errors: Row) -> None:
        fresh = {"step": self._numbers[id(seen.step)], "backend": seen.step.backend, "node": value.name, "runs": 0}
        row = self._rows[id(seen.step)].setdefault(self.unsized(value), fresh)
        totals = [total for each in (row, errors) if (total := each.get("accumulated_snr_db")) is not None]
        if not row["runs"] or _badness(errors) > _badness(row):
            row |= {"op": label(node) if node else "(whole step)", "line": source_line(node) if node else ""}
            row |= errors | {"iteration": iterations(frame.path)}
        if totals:
            row["accumulated_snr_db"] = min(totals)
        if errors["wrong"]:
            row.setdefault("order", seen.order)
            row.setdefault("first_wrong_iteration", iterations(frame.path))
        row["runs"] += 1

    def layers(self, variant: Variant) -> dict[Value, Row]:
        """In the order of the steps."""
        within = enclosing(variant)
        return {
            value: row | {"within": within[id(step)]}
            for step in variant.calls
            for value, row in self._rows.get(id(step), {}).items()
        }

    def coverage(self, variant: Variant) -> dict[str, list[Row]]:
        within, edges_only, not_reached = enclosing(variant), [], []
        for step in variant.calls:
            entry = {"step": self._numbers[id(step)], "backend": step.backend}
            if id(step) in self._untapped:
                edges_only.append(entry | {"reason": self._untapped[id(step)]})
            elif id(step) not in self._rows:
                not_reached.append(entry | {"within": within[id(step)]})
        return {"edges_only": edges_only, "not_reached": not_reached}

    def opaque(self, variant: Variant) -> list[int]:
        return [self._numbers[id(s)] for s in variant.calls if id(s) in self._rows and not s.payload.keep_graph]


def _badness(row: Row) -> tuple[bool, float]:
    return row["wrong"], -row["snr_db"]
