"""What `verify` found, as text, as data and as a support table."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

from delegate_sdk.hooks import Tolerance


@dataclass
class Support:
    """Counts of the cases of one op or chain in one scheme."""

    op: str
    scheme: str
    offered: int = 0
    taken: int = 0  # with nothing left to the host but quantize and dequantize
    in_float: int = 0  # of those, quantized cases that were taken between dequantize and quantize
    ran: int = 0  # with any part delegated
    failed: bool = False
    reason: str = ""  # for the first case that was not taken

    def __str__(self) -> str:
        notes = [f"{self.taken} of {self.offered}"] * (self.taken < self.offered)
        notes += ["in float"] * (0 < self.in_float == self.taken) + ["**fails**"] * self.failed
        return self.scheme + (f" ({', '.join(notes)})" if notes else "")


@dataclass(frozen=True)
class Failure:
    op: str
    scheme: str
    problem: str
    script: str  # raises AssertionError for as long as the fault is there

    def __str__(self) -> str:
        return f"FAILED {self.op}, {self.scheme}: {self.problem}"


@dataclass
class Verdict:  # private constructor
    """The result of `verify`. It has `passed` if the backend took some case and got none wrong."""

    backend: str
    tolerance: Tolerance
    static_shapes: bool  # private
    support: list[Support] = field(default_factory=list)  # private
    failures: list[Failure] = field(default_factory=list)  # each has `op`, `scheme`, `problem` and `script`
    rounding: str | None = None  # private

    @property
    def ran(self) -> int:
        return sum(row.ran for row in self.support)

    @property
    def passed(self) -> bool:
        return self.ran > 0 and not self.failures

    def describe(self) -> dict[str, Any]:
        return {"passed": self.passed, "ran": self.ran, **dataclasses.asdict(self)}

    def table(self) -> str:
        """The support table, as a Markdown page."""
        tolerance, lines, refused = self.tolerance, [], []
        wide = "" if tolerance.wide_steps is None else f" ({tolerance.wide_steps} for 16 bits)"
        exact = f' Codes must also be exactly those of the rounding "{self.rounding}".' if self.rounding else ""
        for op, group in itertools.groupby(self.support, lambda row: row.op):
            rows = list(group)
            if taken := [row for row in rows if row.taken or row.failed]:
                reason = next((row.reason for row in (*taken, *rows) if row.reason), "").replace("|", "\\|")
                lines.append(f"| `{op}` | {', '.join(map(str, taken))} | {' '.join(reason.split())} |")
            else:
                refused.append(f"`{op}`")
        return "\n".join(
            [
                f"# What {self.backend} takes\n",
                f"Written by `delegate verify {self.backend} --table FILE`. {self._summary()}",
                f"The tolerance is rtol {tolerance.rtol:g}, atol {tolerance.atol:g} and {tolerance.steps} in "
                f"quantization steps{wide}{', on finite values only' * tolerance.finite_only}.{exact}"
                f"{' It takes static shapes only, so no case has a named dimension.' * self.static_shapes}\n",
                'A count says how many of the generated cases it took, where that is not all. "In float" means between '
                "`dequantize` and `quantize`. A name with `+` is a chain of ops.\n",
                "| op | takes | one reason that it gave for declining |",
                "| --- | --- | --- |",
                *lines,
                *([f"\nNot taken: {', '.join(refused)}."] if refused else []),
                "",
            ]
        )

    def _summary(self) -> str:
        offered = sum(row.offered for row in self.support)
        outcome = f"Failures: {len(self.failures)}." if self.failures else "All agree with the reference."
        return f"It ran {self.ran} of {offered} generated cases. {outcome if self.ran or self.failures else ''}".strip()

    def __str__(self) -> str:
        lines = list(map(str, self.failures))
        if scripted := [failure for failure in self.failures if failure.script]:
            shortest = min(scripted, key=lambda failure: len(failure.script))
            lines.append(f"\n# The shortest failure, {shortest.op} in {shortest.scheme}:\n{shortest.script}")
        elif not self.ran and not self.failures:
            reason = next((row.reason for row in self.support if row.reason), "none")
            lines.append(f"FAILED: nothing was checked, since it took no case; its first reason: {reason}")
        return "\n".join([*lines, f"{self.backend}: {self._summary()}"])
