"""The kit's entry points."""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Array, Graph
from delegate_sdk.progress import stage
from delegate_sdk.testing.cases import Case, Family, families
from delegate_sdk.testing.script import script
from delegate_sdk.testing.trial import Trial, is_delegated, variant_of
from delegate_sdk.testing.verdict import Failure, Support, Verdict

_EDGE_OPS = ("quantize", "dequantize", "rescale")
_FAILURES_TO_SHRINK = 20  # one fault can fail hundreds of families


def verify(
    backend: object,
    ops: Collection[str] = (),
    *,
    cases: int = 12,
    seed: int = 0,
    options: Mapping[str, Any] | None = None,
    load_options: Mapping[str, Any] | None = None,
    tolerance: Tolerance | None = None,
) -> Verdict:
    """Checks a backend, given by name or as an object, against the reference on generated cases that it claims.

    `ops` limits it to those ops, and to chains named after them. Each op gets `cases` cases in each scheme, or a
    few times that for linear, conv and the like; a scheme is dropped if the first third are all declined.
    `tolerance` replaces the backend's own, for `options` that change its precision.
    """
    if isinstance(cases, bool) or not isinstance(cases, int) or cases < 1:
        raise DelegateError(f"cases must be a positive integer, not {cases!r}")
    trial = Trial(backend, options, load_options, tolerance)
    verdict = Verdict(trial.plugin.name, trial.tolerance, trial.plugin.backend.limits.static_shapes)
    every = families(trial.tolerance.finite_only, verdict.static_shapes)
    for family in _selected(every, [ops] if isinstance(ops, str) else ops):
        support = Support(family.name, family.scheme.name)
        with stage(f"verifying {family.name}, {family.scheme.name}"):
            failure = _first_failure(trial, family, support, cases, seed)
        if support.offered:
            verdict.support.append(support)
        if failure:
            case, problem = failure
            if len(verdict.failures) < _FAILURES_TO_SHRINK:
                case = family.shrink(case, lambda smaller: trial.problem(smaller.graph, smaller.calls))
                problem = trial.problem(case.graph, case.calls) or f"{problem} (but not on every run)"
            settings = {"options": options, "load_options": load_options, "tolerance": tolerance}
            text = script(backend, case.graph, case.calls, settings)
            verdict.failures.append(Failure(family.name, family.scheme.name, problem, text))
    return verdict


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
) -> Program:
    """Checks one graph as `verify` does, on each list of inputs in `calls`, and returns the lowered program.

    Raises AssertionError if a result is wrong, or if the backend takes none of the graph.
    """
    __tracebackhide__ = True
    if not calls or not all(isinstance(call, list | tuple) and len(call) == len(graph.inputs) for call in calls):
        raise DelegateError(f"check needs one or more calls, each a list of the graph's {len(graph.inputs)} inputs")
    trial = Trial(backend, options, load_options, tolerance)
    program = trial.lower(graph)
    if not is_delegated(program):
        reasons = "; ".join(f"{entry.node}: {entry.reason}" for entry in variant_of(program).declined)
        raise AssertionError(f"{trial.plugin.name} takes none of the graph ({reasons})")
    if problem := trial.problem(graph, calls, program):
        raise AssertionError(f"{trial.plugin.name}: {problem}")
    return program


def _selected(every: list[Family], ops: Collection[str]) -> list[Family]:
    def names(family: Family) -> set[str]:
        return {family.name, family.name.partition("+")[0]}

    known = {name for family in every for name in names(family)}
    for name in sorted(set(ops) - known):
        close = difflib.get_close_matches(name, sorted(known), 1)
        advice = f"did you mean {close[0]}?" if close else "the ops are the keys of delegate_sdk.ops.OPS"
        raise DelegateError(f"there are no cases for {name!r}; {advice}")
    return [family for family in every if not ops or not names(family).isdisjoint(ops)]


def _first_failure(trial: Trial, family: Family, support: Support, count: int, seed: int) -> tuple[Case, str] | None:
    """Runs a family's cases, and counts them in `support`."""
    problem: str | None
    for case in family.cases(count, seed):
        try:
            program = trial.lower(case.graph)
        except DelegateError as error:
            support.offered += 1
            problem = str(error)
        else:
            _count(support, case, program)
            problem = trial.problem(case.graph, case.calls, program)
        if problem:
            support.failed = True
            return case, problem
        if not support.ran and support.offered >= max(family.planned(count) // 3, 4):
            break
    return None


def _count(support: Support, case: Case, program: Program) -> None:
    variant = variant_of(program)
    edge_ops = set(_EDGE_OPS) - set(support.op.split("+"))
    work = [step for step in variant.calls if not edge_ops.issuperset(step.ops)]
    work = work or [step for step in variant.calls if support.op.endswith("_dynamic")]
    support.ran += is_delegated(program)
    if not work:  # the core simplified the op away
        return
    support.offered += 1
    if all(step.backend for step in work):
        support.taken += 1
        before = Counter(label for node in case.graph.nodes for label in node.op.labels)
        after = Counter(label for step in variant.calls for label in step.ops)
        support.in_float += support.scheme.startswith("static") and after["dequantize"] > before["dequantize"]
    elif not support.reason:
        support.reason = next((entry.reason for entry in variant.declined if entry.op not in edge_ops), "")
