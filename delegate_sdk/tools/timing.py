"""Latency, and where it goes."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Method, Step
from delegate_sdk.format.program import Program
from delegate_sdk.hooks import Executable, Run, Span
from delegate_sdk.ir import Array, Graph
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.session import Session
from delegate_sdk.tools.calls import nest
from delegate_sdk.tools.outline import enclosing, step_numbers
from delegate_sdk.tools.watching import watched_session

WHOLE_STEP, BETWEEN_OPS = "(whole step)", "(between ops)"
_STEP = ""  # in place of an op, for all of a step's time
_Key = tuple[int, str, str, str]  # step, backend, node, op
_MIN_RUNS, _MAX_RUNS, _SECONDS = 10, 100_000, 2.0
TRACED_STEPS = 2000  # runs of steps in bodies that one call keeps whole; a long loop's others are only summed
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
    seed: int,
    runs: int | None,
    warmup: int,
) -> dict[str, Any]:
    """With `runs` None, as many as fit in two seconds, and at least ten."""
    began = time.perf_counter_ns()
    with Session(program, loader, limits, seed) as session:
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


class Sums:
    """Nanoseconds and runs, by step and by node."""

    def __init__(self) -> None:
        self.times, self.runs = Counter[_Key](), Counter[_Key]()

    def add(self, step: StepTime) -> None:
        by_node: dict[tuple[str, str], list[Span]] = {}
        for span in step.spans or ():
            by_node.setdefault((span.node, span.op), []).append(span)
        times = {key: _covered(spans) for key, spans in by_node.items()}
        whole = times["", _STEP] = step.end_ns - step.start_ns
        times["", WHOLE_STEP if step.spans is None else BETWEEN_OPS] = max(whole - _covered(step.spans or ()), 0)
        for (node, op), nanoseconds in times.items():
            self.times[step.step, step.backend, node, op] += nanoseconds
            self.runs[step.step, step.backend, node, op] += 1


class CallTime(NamedTuple):
    start_ns: int
    end_ns: int
    steps: list[StepTime]
    others: Sums | None = None  # the runs that `steps` had no room for


def profile(
    program: Program,
    name: str,
    inputs: Sequence[Array],
    loader: StepLoader,
    limits: LoadLimits,
    seed: int,
    runs: int,
    warmup: int,
) -> list[CallTime]:
    numbers, log, others = step_numbers(program), list[StepTime](), Sums()
    within = {key: bodies for variant in program.methods[name].variants for key, bodies in enclosing(variant).items()}

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        run = executable.plan(graph)

        def timed(operands: Sequence[Array], results: Sequence[Array]) -> None:
            start = time.perf_counter_ns()
            if (spans := executable.profile(run, operands, results)) is None:
                run(operands, results)
            timing = StepTime(numbers[id(step)], step.backend or "host", start, time.perf_counter_ns(), spans)
            (others.add if within[id(step)] and len(log) >= TRACED_STEPS else log.append)(timing)

        return timed

    calls = []
    with watched_session(program, name, loader, limits, seed, watch) as session:
        for _, times in zip(range(warmup + runs), _calls(session, name, program.methods[name], inputs), strict=False):
            calls.append(CallTime(*times, log, others if others.runs else None))
            log, others = [], Sums()
    return calls[warmup:]


def device_ms(
    program: Program, name: str, inputs: Sequence[Array], loader: StepLoader, limits: LoadLimits, seed: int, runs: int
) -> dict[str, dict[str, float]]:
    """For each backend that times its device: the median in a call of that time, and of all the time in its steps."""
    calls: list[dict[str, Array]] = [{}]

    def watch(step: Step, executable: Executable, graph: Graph) -> Run:
        run = executable.plan(graph)

        def timed(operands: Sequence[Array], results: Sequence[Array]) -> None:
            start = time.perf_counter_ns()
            run(operands, results)
            whole = time.perf_counter_ns() - start
            if step.backend and (own := executable.device_ns(run)) is not None:
                calls[-1][step.backend] = calls[-1].get(step.backend, 0) + np.array([own, whole]) / 1e6

        return timed

    with watched_session(program, name, loader, limits, seed, watch) as session:
        for _ in _calls(session, name, program.methods[name], inputs):
            if not calls[0] or len(calls) == runs:
                break
            calls.append({})
    medians = {backend: np.median([call[backend] for call in calls if backend in call], 0) for backend in calls[0]}
    return {backend: {"device_ms": float(own), "step_ms": float(whole)} for backend, (own, whole) in medians.items()}


def _covered(spans: Iterable[Span]) -> int:
    """Wall time, so that threads working at once count once."""
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start_ns):
        total += max(span.end_ns - max(span.start_ns, reached), 0)
        reached = max(reached, span.end_ns)
    return total


def summarize(calls: Sequence[CallTime]) -> dict[str, Any]:
    """A call's mean times by step, node and op, summed over a loop's iterations. Shares are of the time in steps."""
    sums = Sums()
    for call in calls:
        for timing in call.steps:
            sums.add(timing)
        if call.others:
            sums.times.update(call.others.times)
            sums.runs.update(call.others.runs)
    whole = max(sum(ns for key, ns in sums.times.items() if key[3] == _STEP), 1)
    steps: list[dict[str, Any]] = []
    nodes: list[dict[str, Any]] = []
    for key, ns in sums.times.most_common():
        step, backend, node, op = key
        amounts = {"ms": ns / len(calls) / 1e6, "share": ns / whole, "runs_per_call": sums.runs[key] / len(calls)}
        if op == _STEP:
            steps.append({"step": step, "backend": backend, **amounts})
        else:
            nodes.append({"step": step, "backend": backend, "node": node, "op": op, **amounts})
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for entry in nodes:
        groups.setdefault((entry["backend"], entry["op"]), []).append(entry)
    ops: list[dict[str, Any]] = [
        {"backend": backend, "op": op, "count": len(group), **{k: sum(e[k] for e in group) for k in ("ms", "share")}}
        for (backend, op), group in groups.items()
    ]
    ops.sort(key=lambda entry: -entry["ms"])
    return {"runs": len(calls), "ops": ops, "nodes": nodes, "steps": sorted(steps, key=lambda entry: entry["step"])}


def trace(name: str, calls: Sequence[CallTime], described: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The Trace Event format, which Perfetto opens. Track 0 has the calls and steps, and each thread has its own."""
    events: list[dict[str, Any]] = []

    def add(label: str, category: str, track: int, start: int, end: int, **args: Any) -> None:
        times = {"ts": (start - calls[0].start_ns) / 1e3, "dur": (end - start) / 1e3}
        events.append({"name": label, "cat": category, "ph": "X", "pid": 1, "tid": track, **times, "args": args})

    for call in calls:
        add(name, "call", 0, call.start_ns, call.end_ns)
        before = Counter[int]()
        for step in call.steps:
            inside = {"within": within, "run": before[step.step]} if (within := described[step.step]["within"]) else {}
            before[step.step] += 1
            add(f"step {step.step}: {step.backend}", "step", 0, step.start_ns, step.end_ns, **inside)
            for span in step.spans or ():
                start, end = step.start_ns + int(span.start_ns), step.start_ns + int(span.end_ns)
                add(span.op, step.backend, int(span.thread) + 1, start, end, node=span.node, step=step.step)
    tracks = {track: f"thread {track - 1}" if track else "steps" for track in sorted({e["tid"] for e in events})}
    names = [{"name": "thread_name", "ph": "M", "pid": 1, "tid": t, "args": {"name": n}} for t, n in tracks.items()]
    return {"traceEvents": [*names, *events], "displayTimeUnit": "ns"}
