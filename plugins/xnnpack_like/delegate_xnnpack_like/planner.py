"""From a graph with fixed sizes to kernel calls."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.hooks import in_place_updates
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_xnnpack_like.builder import Builder, constant
from delegate_xnnpack_like.fusion import chain_in
from delegate_xnnpack_like.lowerings import lowering_for
from delegate_xnnpack_like.views import View

# With an empty operand, these results depend on no element of any other.
_CONSTANT_WHEN_EMPTY = ("matmul", "attention", "sum", "mean", "choose_qparams", "adaptive_avg_pool")


def plan(b: Builder, graph: Graph) -> None:
    edges = [b.new(value.dtype, value.type.static_shape) for value in (*graph.inputs, *graph.outputs)]
    for number, view in enumerate(edges):
        view.buffer.edge = number
    b.views.update(zip(graph.inputs, edges, strict=False))
    outputs = edges[len(graph.inputs) :]
    b.homes = {graph.outputs[index]: outputs[index] for index in in_place_updates(graph)}
    b.read_once = {node.output for node in graph.nodes if graph.sole_user(node.output)}
    for node in graph.nodes:
        b.node = node
        b.views.update(zip(node.outputs, _lower(b, node), strict=True))
    b.node = None
    for value, output in zip(graph.outputs, outputs, strict=True):
        view = b.view(value)
        buffer = view.buffer
        if buffer.edge is None and buffer.array is None and buffer.nbytes == output.buffer.nbytes and view.is_dense():
            buffer.edge = output.buffer.edge  # its kernel writes the caller's array
        elif buffer is not output.buffer:
            b.copy(view, output)


def _lower(b: Builder, node: Node) -> list[View]:
    chain = chain_in(node)
    assert not isinstance(chain, Decline)  # the schedule's reader has checked
    head, lowering = chain.head, lowering_for(chain.head)
    assert not isinstance(lowering, Decline), lowering
    wanted = node.op.body.outputs if isinstance(node.op, ops.Fused) else node.outputs
    b.views.update({inner: b.view(outer) for inner, outer in chain.inner.items()})
    if head.op.name in _CONSTANT_WHEN_EMPTY and any(value.type.size == 0 for value in head.inputs):
        with np.errstate(all="ignore"):
            return [constant(result) for result in node.op.kernel(node)(*map(_zeros, node.inputs))]
    if all(value.type.size == 0 for value in wanted):
        return [b.new(value.dtype, value.type.static_shape) for value in wanted]
    results = lowering(b, chain)
    if isinstance(results, View):
        return [b.reshape(results, wanted[0].type.static_shape)]
    return [results[value] for value in wanted]


def _zeros(value: Value) -> np.ndarray:
    return value.data if value.is_constant else np.zeros(value.type.static_shape, value.dtype)
