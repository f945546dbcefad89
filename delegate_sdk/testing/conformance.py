"""The kit's entry points."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Array, Graph
from delegate_sdk.progress import counted
from delegate_sdk.testing import workers
from delegate_sdk.testing.cases import Family, families
from delegate_sdk.testing.examination import Outcome, examine
from delegate_sdk.testing.pieces import ModelCases, model_cases
from delegate_sdk.testing.trial import Trial, is_delegated, variant_of
from delegate_sdk.testing.verdict import Failure, Support, Verdict

_FAILURES_TO_SHRINK = 20  # one fault can fail hundreds of families
_Families = Sequence[Family | ModelCases]


def verify(
    backend: object,
    ops: Collection[str] = (),
    *,
    cases: int = 12,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    load_options: Mapping[str, Any] | None = None,
    tolerance: Tolerance | None = None,
    models: Iterable[tuple[Graph, Sequence[Array]]] = (),
    target: str | Sequence[str] | None = None,
    jobs: int = 0,
    _on_failure: Callable[[Failure], object] | None = None,  # so that the command prints each as it is found
) -> Verdict:
    """Checks a backend, given by name or as an object, against the reference on generated cases that it claims.

    `ops` limits it to those ops, and to chains named after them. Each op gets `cases` cases in each scheme, or a
    few times that for linear, conv and the like; a scheme is dropped if the first third are all declined.
    `tolerance` replaces the backend's own, for `options` that change its precision.

    `models` are static graphs, each with its inputs, from which more cases are cut. `target` is a command that starts
    `delegate-run` where the cases are to run. With `jobs`, that many forked processes do the work, and a kernel that
    crashes or hangs is a failure like any other.
    """
    for name, number, least in (("cases", cases, 1), ("jobs", jobs, 0)):
        if isinstance(number, bool) or not isinstance(number, int) or number < least:
            raise DelegateError(f"{name} must be a positive integer{', or 0' * (not least)}, not {number!r}")
    with Trial(backend, options, load_options, tolerance, target) as trial:
        promises = trial.plugin.backend
        verdict = Verdict(promises.name, trial.tolerance, promises.limits.static_shapes, rounding=promises.rounding)
        every = families(
            trial.tolerance.finite_only, verdict.static_shapes, promises.quantization, bool(verdict.rounding)
        )
        chosen = _selected([*model_cases(models), *every], [ops] if isinstance(ops, str) else ops)
        outcomes = _outcomes(trial, chosen, cases, seed, jobs, lambda: len(verdict.failures) < _FAILURES_TO_SHRINK)
        found = {}
        for index, outcome in counted("verifying", outcomes, len(chosen)):
            found[index] = outcome
            if (failure := outcome.failure) and all(_row(failure) != _row(known) for known in verdict.failures):
                verdict.failures.append(failure)
                if _on_failure:
                    _on_failure(failure)
    rows = {_row(found[index].support): found[index].support for index in sorted(found)}
    for failure in verdict.failures:
        rows.setdefault(_row(failure), Support(failure.op, failure.scheme)).failed = True
    first = {op: place for place, op in enumerate(dict.fromkeys(op for op, _ in rows))}
    verdict.support = sorted((row for row in rows.values() if row.offered or row.failed), key=lambda row: first[row.op])
    return verdict


def _row(entry: Failure | Support) -> tuple[str, str]:
    return entry.op, entry.scheme


def _outcomes(
    trial: Trial, chosen: _Families, count: int, seed: int, jobs: int, shrinks: Callable[[], bool]
) -> Iterator[tuple[int, Outcome]]:
    """A family whose worker crashes is run again, with a process for each case."""

    def work(task: tuple[int, bool], careful: bool = False) -> Outcome:
        outcome = examine(trial.careful() if careful else trial, chosen[task[0]], count, seed, task[1])
        if (problem := trial.close()) and outcome.failure is None:  # so a leak is laid to the family that made it
            return outcome._replace(failure=Failure(*_row(outcome.support), problem, ""))
        return outcome

    tasks = ((index, shrinks()) for index in range(len(chosen)))
    trial.close()  # each family starts the target's command for itself
    if not jobs:
        yield from ((task[0], work(task)) for task in tasks)
        return
    for task, outcome in workers.in_workers(work, tasks, jobs, workers.PATIENCE_SECONDS):
        if isinstance(crash := outcome, workers.Crash):
            outcome = work(task, careful=True)
            if outcome.failure is None:
                problem = f"{crash.how}, but not when run again; an earlier case may have damaged memory"
                outcome = outcome._replace(failure=Failure(*_row(outcome.support), problem, ""))
        yield task[0], outcome


def assert_conforms(backend: object, ops: Collection[str] = (), **settings: Any) -> Verdict:
    """`verify` for pytest: raises AssertionError, with a script for a failure, unless the backend passes."""
    __tracebackhide__ = True
    verdict = verify(backend, ops, **settings)
    if not verdict.passed:
        raise AssertionError(str(verdict))
    return verdict


def check(
    backend: object,
    graph: Graph,
    *calls: Sequence[Array],
    options: Mapping[str, Any] | None = None,
    load_options: Mapping[str, Any] | None = None,
    tolerance: Tolerance | None = None,
    target: str | Sequence[str] | None = None,
) -> Program:
    """Checks one graph as `verify` does, on each list of inputs in `calls`, and returns the lowered program.

    Raises AssertionError if a result is wrong, or if the backend takes none of the graph.
    """
    __tracebackhide__ = True
    if not calls or not all(isinstance(call, list | tuple) and len(call) == len(graph.inputs) for call in calls):
        raise DelegateError(f"check needs one or more calls, each a list of the graph's {len(graph.inputs)} inputs")
    with Trial(backend, options, load_options, tolerance, target) as trial:
        program = trial.lower(graph)
        if not trial.can_run(program):
            reasons = "; ".join(f"{entry.node}: {entry.reason}" for entry in variant_of(program).declined)
            share = "only part" if is_delegated(program) else "none"
            raise AssertionError(f"{trial.plugin.name} takes {share} of the graph ({reasons})")
        if problem := trial.problem(graph, calls, program) or trial.close():
            raise AssertionError(f"{trial.plugin.name}: {problem}")
    return program


def _selected(every: _Families, ops: Collection[str]) -> _Families:
    def names(family: Family | ModelCases) -> set[str]:
        return {family.name, family.name.partition("+")[0]}

    known = {name for family in every for name in names(family)}
    for name in sorted(set(ops) - known):
        close = difflib.get_close_matches(name, sorted(known), 1)
        advice = f"did you mean {close[0]}?" if close else "the ops are the keys of delegate_sdk.ops.OPS"
        raise DelegateError(f"there are no cases for {name!r}; {advice}")
    return [family for family in every if not ops or not names(family).isdisjoint(ops)]
