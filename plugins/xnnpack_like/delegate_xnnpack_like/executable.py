"""A loaded payload."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk import InputError
from delegate_sdk.hooks import Decline, Executable, Run, Span
from delegate_sdk.ir import Array, Graph
from delegate_xnnpack_like import _native, engine, fusion, planner
from delegate_xnnpack_like.builder import Builder
from delegate_xnnpack_like.lowerings import linear


class NativeRun:
    """One call into C runs the whole plan."""

    def __init__(self, builder: Builder, graph: Graph, runtime: _native.Runtime) -> None:
        edges = tuple((value.dtype, value.type.static_shape) for value in (*graph.inputs, *graph.outputs))
        code = builder.encode(len(edges))
        self.arena_bytes = code.arena_bytes + code.scratch_bytes * builder.threads
        self.calls = [
            (call.node.name, "+".join(call.node.op.labels), call.kernel) if call.node else ("outputs", "copy", "copy")
            for call in builder.calls
        ]
        self.native = _native.Plan(
            runtime, builder.isa.number, code.words, code.constants, edges, len(graph.inputs), *code[2:]
        )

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
            shared.update(isa=engine.choose_isa(), runtime=_native.Runtime(threads), weights={})
        self._shared, self._threads, self._winograd = shared, threads, winograd
        if not graph.is_static:  # a static graph is planned at load anyway
            builder = self._builder()
            for chain in map(fusion.chain_in, graph.nodes):
                if not isinstance(chain, Decline) and chain.head.op.name in ("linear", "dynamic_linear"):
                    linear.pack(builder, chain.head)

    def _builder(self) -> Builder:
        return Builder(self._shared["isa"], self._threads, self._winograd, self._shared["weights"])

    def plan(self, graph: Graph) -> Run:
        builder = self._builder()
        with np.errstate(all="ignore"):
            planner.plan(builder, graph)
        return NativeRun(builder, graph, self._shared["runtime"])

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
        self._shared["runtime"].close()
        self._shared["weights"].clear()
