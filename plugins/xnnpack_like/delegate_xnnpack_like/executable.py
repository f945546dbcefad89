"""A loaded payload."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk import InputError
from delegate_sdk.hooks import Decline, Executable, Run, Span
from delegate_sdk.ir import Array, Graph
from delegate_xnnpack_like import _native, fusion, planner
from delegate_xnnpack_like.builder import Builder, Machine
from delegate_xnnpack_like.lowerings import linear


class NativeRun:
    """One call into C runs the whole plan."""

    def __init__(self, builder: Builder, graph: Graph) -> None:
        edges = [(value.dtype, value.type.static_shape) for value in (*graph.inputs, *graph.outputs)]
        self.native, self.arena_bytes = builder.finish(edges, len(graph.inputs))
        self.calls = [
            (call.node.name, "+".join(call.node.op.labels), call.kernel) if call.node else ("outputs", "copy", "copy")
            for call in builder.calls
        ]

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array], *stamps: Array) -> None:
        try:
            self.native.run((*inputs, *outputs), *stamps)
        except _native.IndexFault as fault:
            call, index, size = fault.args
            raise InputError(
                f"{self.calls[call][0]}: index {index} is out of range for an axis of size {size}"
            ) from None


class Native(Executable):
    thread_safe = True
    updates_in_place = True

    def __init__(self, graph: Graph, winograd: bool, threads: int, shared: dict[Any, Any]) -> None:
        if not shared:
            shared["machine"] = Machine(threads)
        self._machine: Machine = shared["machine"]
        self._winograd = winograd
        if not graph.is_static:  # a static graph is planned at load anyway
            builder = self._builder()
            for chain in map(fusion.chain_in, graph.nodes):
                if not isinstance(chain, Decline) and chain.head.op.name in ("linear", "dynamic_linear"):
                    linear.pack(builder, chain.head)

    def _builder(self) -> Builder:
        return Builder(self._machine, self._winograd)

    def plan(self, graph: Graph) -> Run:
        builder = self._builder()
        with np.errstate(all="ignore"):
            planner.plan(builder, graph)
        return NativeRun(builder, graph)

    def shortcut(self, run: Run, fallback: Callable[..., Any], single: bool) -> Callable[..., Any] | None:
        return run.native.shortcut(fallback, single) if isinstance(run, NativeRun) else None

    def profile(self, run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Span] | None:
        if not isinstance(run, NativeRun):
            return None
        stamps = np.zeros(len(run.calls), np.int64)
        run(inputs, outputs, stamps)
        spans: list[Span] = []
        for (node, op, _), end in zip(run.calls, stamps.tolist(), strict=True):
            if spans and spans[-1].node == node:
                spans[-1] = spans[-1]._replace(end_ns=end)
            else:
                spans.append(Span(node, op, spans[-1].end_ns if spans else 0, end))
        return spans

    def close(self) -> None:
        self._machine.close()
