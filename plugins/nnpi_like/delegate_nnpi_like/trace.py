"""The cost model's timeline, for people and for Perfetto. Nothing here is measured."""

from collections.abc import Mapping, Sequence
from typing import Any

from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.payload import read_schedule
from delegate_sdk import Program
from delegate_sdk.hooks import Span


def simulated_timeline(program: Program, method: str = "forward") -> list[Span]:
    """When the cost model has each task run, with its core as `thread`, in the method's first bucket.

    The chip's steps follow each other; those of the host and other backends take no time here.
    """
    spans: list[Span] = []
    for graph, payload in program.payloads("nnpi_like", method):
        start = max((span.end_ns for span in spans), default=0)
        tasks = read_schedule(Layout(graph), payload.data)
        spans += [Span(t.name, t.ops, start + t.start_ns, start + t.end_ns, t.core) for t in tasks]
    return spans


def perfetto_trace(timelines: Mapping[str, Sequence[Span]]) -> dict[str, Any]:
    """JSON data that ui.perfetto.dev opens, with a process for each named timeline and a track for each core."""
    events: list[dict[str, Any]] = []
    for process, (label, spans) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"{label} (simulated)"}})
        for core in sorted({span.thread for span in spans}):
            track = {"pid": process, "tid": process * 10_000 + core}
            events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": f"core {core}"}})
            events += [
                {
                    "ph": "X",
                    "name": s.node,
                    "cat": s.op,
                    **track,
                    "ts": s.start_ns / 1e3,
                    "dur": (s.end_ns - s.start_ns) / 1e3,
                }
                for s in spans
                if s.thread == core
            ]
    return {"traceEvents": events}
