"""The reference runtime: each op's numpy meaning, one after another. It runs host steps and any payload."""

import functools
import time
from collections.abc import Sequence

import numpy as np

from delegate_sdk.hooks import Executable, Run, Span, in_place_updates
from delegate_sdk.hooks.answers import Rounding
from delegate_sdk.ir import Array, Graph, Node
from delegate_sdk.ir.op import Kernel
from delegate_sdk.ops import interpreter


class Reference(Executable):
    thread_safe = True
    updates_in_place = True
    rounding: Rounding | None = None

    def __init__(self, rounding: Rounding | None = None) -> None:
        self.rounding = rounding

    def plan(self, graph: Graph) -> Run:
        return _Plan(graph, self.rounding)

    def profile(self, run: Run, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Span] | None:
        # A subclass may wrap its plans; they are then timed whole.
        return run.profile(inputs, outputs) if isinstance(run, _Plan) else None


def kernel_of(node: Node, rounding: Rounding | None) -> Kernel:
    if rounding is None:
        return node.op.kernel(node)
    from delegate_sdk.toolkit import exact_kernel  # few sessions need it

    return exact_kernel(node, rounding)


class _Plan:
    def __init__(self, graph: Graph, rounding: Rounding | None) -> None:
        self._graph, self._pairs = graph, in_place_updates(graph)
        updaters = {graph.outputs[index].producer for index in self._pairs}
        self._kernels = {
            node: _updater(node) if node in updaters else kernel_of(node, rounding) for node in graph.nodes
        }
        self._compute = interpreter(graph, self._kernels.__getitem__)
        self._timed: tuple[Kernel, list[tuple[Node, int, int]]] | None = None

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._run(self._compute, inputs, outputs)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> list[Span]:
        if self._timed is None:
            log: list[tuple[Node, int, int]] = []
            self._timed = interpreter(self._graph, lambda node: _timed(node, self._kernels[node], log)), log
        compute, log = self._timed
        log.clear()
        origin = time.perf_counter_ns()
        self._run(compute, inputs, outputs)
        return [Span(node.name, "+".join(node.op.labels), start - origin, end - origin) for node, start, end in log]

    def _run(self, compute: Kernel, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        operands = list(inputs)
        for result, operand in self._pairs.items():
            if outputs[result] is not inputs[operand]:
                np.copyto(outputs[result], inputs[operand])
            operands[operand] = outputs[result]
        for output, value in zip(outputs, compute(*operands), strict=True):
            assert (output.dtype, output.shape) == (value.dtype, value.shape), "an op disagrees with its type rule"
            if value is not output:
                np.copyto(output, value)


def _updater(node: Node) -> Kernel:
    def update(target: Array, *operands: Array) -> list[Array]:
        node.op.update(target, *operands)
        return [target]

    return update


def _timed(node: Node, kernel: Kernel, log: list[tuple[Node, int, int]]) -> Kernel:
    @functools.wraps(kernel)
    def run(*operands: Array) -> Sequence[Array]:
        start = time.perf_counter_ns()
        results = kernel(*operands)
        log.append((node, start, time.perf_counter_ns()))
        return results

    return run
