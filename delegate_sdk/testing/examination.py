"""Runs one family's cases, and finds the node to blame for the first that fails."""

from collections import Counter
from typing import NamedTuple

from delegate_sdk.errors import DelegateError
from delegate_sdk.format.program import Program
from delegate_sdk.lowering.pipeline import positional_signature
from delegate_sdk.runtime.sizes import bind_sizes
from delegate_sdk.testing.cases import Case, Family
from delegate_sdk.testing.pieces import ModelCases, pieces
from delegate_sdk.testing.trial import Trial, variant_of
from delegate_sdk.testing.verdict import Failure, Support
from delegate_sdk.testing.workers import still_alive

_EDGE_OPS = ("quantize", "dequantize", "rescale")


class Outcome(NamedTuple):
    support: Support
    failure: Failure | None


def examine(trial: Trial, family: Family | ModelCases, count: int, seed: int, shrinks: bool) -> Outcome:
    support = Support(family.name, family.scheme.name)
    for case in family.cases(count, seed):
        still_alive()
        try:
            program = trial.lower(case.graph)
        except DelegateError as error:
            support.offered += 1
            problem: str | None = str(error)
        else:
            _count(support, case, program, trial.can_run(program))
            problem = trial.problem(case.graph, case.calls, program)
        if problem:
            if shrinks:
                case = family.shrink(case, lambda smaller: trial.problem(smaller.graph, smaller.calls))
                problem = trial.problem(case.graph, case.calls) or f"{problem} (but not on every run)"
            op, case, problem = _blamed(trial, family.name, case, problem)
            return Outcome(support, Failure(op, family.scheme.name, problem, trial.script(case.graph, case.calls)))
        if not support.taken + support.ran and support.offered >= family.patience(count):
            break
    return Outcome(support, None)


def _blamed(trial: Trial, name: str, case: Case, problem: str) -> tuple[str, Case, str]:
    """The smallest piece that fails by itself. Failing that, the whole case, by the ops that the backend took."""
    graph = case.graph
    for call in case.calls if len(graph.nodes) > 1 else ():
        sizes = bind_sizes(graph.inputs, [array.shape for array in call], positional_signature(graph))
        for piece in pieces(graph.copy(sizes), call):
            if own := trial.problem(piece.graph, [piece.inputs]):
                return (
                    _taken(trial, piece.name, case := case._replace(graph=piece.graph, calls=[piece.inputs])),
                    case,
                    own,
                )
    return _taken(trial, name, case), case, problem


def _taken(trial: Trial, name: str, case: Case) -> str:
    try:
        steps = variant_of(trial.lower(case.graph)).calls
    except DelegateError:
        return name
    if all(step.backend or set(_EDGE_OPS).issuperset(step.ops) for step in steps):
        return name
    return "+".join(dict.fromkeys(label for step in steps if step.backend for label in step.ops)) or name


def _count(support: Support, case: Case, program: Program, runs: bool) -> None:
    variant = variant_of(program)
    edge_ops = set(_EDGE_OPS) - set(support.op.split("+"))
    work = [step for step in variant.calls if not edge_ops.issuperset(step.ops)]
    work = work or [step for step in variant.calls if support.op.endswith("_dynamic")]
    support.ran += runs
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
