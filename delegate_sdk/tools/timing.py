"""Latency, and where it goes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.program import Method, Program, Step
from delegate_sdk.hooks import Executable, Run, Span
from delegate_sdk.ir import Array, Graph
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.session import Session
from delegate_sdk.tools.calls import nest
from delegate_sdk.tools.watching import watched_session

WHOLE_STEP, BETWEEN_OPS = "(whole step)", "(between ops)"
_MIN_RUNS, _MAX_RUNS, _SECONDS = 10, 100_000, 2.0
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def _calls(session: Session, name: str, method: Method, inputs: Sequence[Array]) -> Iterator[tuple[int, int]]:
    """Makes the same call again and again, and yields each one's start and end in nanoseconds."""
    call, signature = session.methods[name], method.signature
    args, kwargs = nest(method, inputs)
    while True:
        # Else a cache would fill up, and each call would see other data.
        if signature.writes:
            session.reset()
        if signature.mutates:
            args, kwargs = nest(method, [array.copy() for array in inputs])
        start = time.perf_counter_ns()
        call(*args, **kwargs)
        yield start, time.perf_counter_ns()


def measure(
    program: Program,
    name: str,
    inputs: Sequence[Array],
    loader: StepLoader,
    limits: LoadLimits,
    runs: int | None,
    warmup: int,
) -> dict[str, Any]:
    """With `runs` None, as many as fit in two seconds, and at least ten."""
    began = time.perf_counter_ns()
    with Session(program, loader, limits) as session:
        load_ms = (time.perf_counter_ns() - began) / 1e6
        calls = ((end - start) / 1e6 for start, end in _calls(session, name, program.methods[name], inputs))
        first_ms, *_ = [next(calls) for _ in range(warmup)]
        times: list[float] = []
        deadline = time.perf_counter() + _SECONDS
        while len(times) < (runs or (_MAX_RUNS if time.perf_counter() < deadline else _MIN_RUNS)):
            times.append(next(calls))
    latency = {key: float(np.percentile(times, rank)) for key, rank in _PERCENTILES.items()}
    latency["mean"] = float(np.mean(times))
    return {"runs": len(times), "load_ms": load_ms, "first_call_ms": first_ms, "latency_ms": latency}


class StepTime(NamedTuple):
    step: int  # as `describe` numbers it
    backend: str
    start_ns: int
    end_ns: int
    spans: Sequence[Span] | None


class CallTime(NamedTuple):
    start_ns: int
    end_ns: int
    steps: list[StepTime]


def step_numbers(program: Program) -> dict[int, int]:
    """By each step's id."""
    steps = (step for method in program.methods.values() for variant in method.variants for step in variant.calls)
    return {id(step): number for number, step in enumerate(steps)}


def profile(
    program: Program, name: str, inputs: Sequence[Array], loader: StepLoader, limits: LoadLimits, runs: int, warmup: int
) -> list[CallTime]:
    numbers, log = step_numbers(program), list[StepTime]()

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        run = executable.plan(graph)

        def timed(operands: Sequence[Array], results: Sequence[Array]) -> None:
            start = time.perf_counter_ns()
            if (spans := executable.profile(run, operands, results)) is None:
                run(operands, results)
            log.append(StepTime(numbers[id(step)], step.backend or "host", start, time.perf_counter_ns(), spans))

        return timed

    calls = []
    with watched_session(program, name, loader, limits, watch) as session:
        for _, times in zip(range(warmup + runs), _calls(session, name, program.methods[name], inputs), strict=False):
            calls.append(CallTime(*times, log.copy()))
            log.clear()
    return calls[warmup:]


def _covered(spans: Iterable[Span]) -> int:
    """Wall time, so that threads working at once count once."""
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start_ns):
        total += max(span.end_ns - max(span.start_ns, reached), 0)
        reached = max(reached, span.end_ns)
    return total


def summarize(calls: Sequence[CallTime]) -> dict[str, Any]:
    """Mean times by node and by op, longest first. Shares are of the time spent in steps."""
    steps = [step for call in calls for step in call.steps]
    totals: dict[tuple[int, str, str, str], int] = {}
    for step in steps:
        by_node: dict[tuple[str, str], list[Span]] = {}
        for span in step.spans or ():
            by_node.setdefault((span.node, span.op), []).append(span)
        times = {key: _covered(spans) for key, spans in by_node.items()}
        rest = max(step.end_ns - step.start_ns - _covered(step.spans or ()), 0)
        times["", WHOLE_STEP if step.spans is None else BETWEEN_OPS] = rest
        for (node, op), nanoseconds in times.items():
            key = step.step, step.backend, node, op
            totals[key] = totals.get(key, 0) + nanoseconds
    whole = max(sum(step.end_ns - step.start_ns for step in steps), 1)
    nodes: list[dict[str, Any]] = [
        {"step": step, "backend": backend, "node": node, "op": op, "ms": ns / len(calls) / 1e6, "share": ns / whole}
        for (step, backend, node, op), ns in sorted(totals.items(), key=lambda item: -item[1])
    ]
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in nodes:
        groups.setdefault((entry["backend"], entry["op"]), []).append(entry)
    ops: list[dict[str, Any]] = [
        {"backend": backend, "op": op, "count": len(group), **{k: sum(e[k] for e in group) for k in ("ms", "share")}}
        for (backend, op), group in groups.items()
    ]
    return {"runs": len(calls), "ops": sorted(ops, key=lambda entry: -entry["ms"]), "nodes": nodes}


def trace(name: str, calls: Sequence[CallTime]) -> dict[str, Any]:
    """The Trace Event format, which Perfetto opens. Track 0 has the calls and steps, and each thread has its own."""
    events: list[dict[str, Any]] = []

    def add(label: str, category: str, track: int, start: int, end: int, **args: Any) -> None:
        times = {"ts": (start - calls[0].start_ns) / 1e3, "dur": (end - start) / 1e3}
        events.append({"name": label, "cat": category, "ph": "X", "pid": 1, "tid": track, **times, "args": args})

    for call in calls:
        add(name, "call", 0, call.start_ns, call.end_ns)
        for step in call.steps:
            add(f"step {step.step}: {step.backend}", "step", 0, step.start_ns, step.end_ns)
            for span in step.spans or ():
                start, end = step.start_ns + int(span.start_ns), step.start_ns + int(span.end_ns)
                add(span.op, step.backend, int(span.thread) + 1, start, end, node=span.node, step=step.step)
    tracks = {track: f"thread {track - 1}" if track else "steps" for track in sorted({e["tid"] for e in events})}
    names = [{"name": "thread_name", "ph": "M", "pid": 1, "tid": t, "args": {"name": n}} for t, n in tracks.items()]
    return {"traceEvents": [*names, *events], "displayTimeUnit": "ns"}
