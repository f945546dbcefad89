"""A backend as lowering sees it, and the node that stands for a region it has compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from delegate_sdk.format.parts import Step
from delegate_sdk.hooks import Claim, Payload, Qdq
from delegate_sdk.hooks.plugins import Plugin
from delegate_sdk.ir import Decline, Graph, Node, Op, TensorType, dims
from delegate_sdk.ir.dims import Symbol
from delegate_sdk.ops.control import Control


@dataclass(frozen=True)
class Target:
    plugin: Plugin
    options: Any
    # For `delegate_link`, the graph of each payload, by its id.
    graphs: dict[int, tuple[Graph, Payload]] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return self.plugin.name

    def qdq(self, node: Node) -> Qdq:
        return self.plugin.call("delegate_qdq", node.name, node=node, options=self.options) or Qdq()

    def ask(self, graph: Graph, node: Node) -> bool | Claim | Decline:
        """The backend's answer for the node as it is; never False."""
        if self.plugin.backend.limits.static_shapes and not is_static(node):
            return Decline("it takes static shapes only; name sizes with lower(buckets=...)")
        if is_folded(node) and not self.qdq(node).folded:
            return Decline(f"it does not take {node.op.labels[0]} on quantized types")
        before = node.op, node.inputs, node.outputs
        with graph.deriving(node.name, ()) as added:
            answer = self.plugin.call("delegate_partition", node.name, node=node, graph=graph, options=self.options)
        if added or node not in graph or before != (node.op, node.inputs, node.outputs):
            problem = "it changed the graph; rewrite in a `prepare` rule or in delegate_optimize"
            raise self.plugin.fault("delegate_partition", node.name, problem)
        if isinstance(answer, Claim):
            if node not in answer.nodes or not all(member in graph for member in answer.nodes):
                problem = "a Claim holds the offered node, and others of the graph that it was given"
                raise self.plugin.fault("delegate_partition", node.name, problem)
            if taken := [member for member in answer.nodes if isinstance(member.op, Delegated)]:
                return Decline(f"its pattern {answer.kind} holds {taken[0].name}, which an earlier backend took")
            if taken := [member for member in answer.nodes if isinstance(member.op, Control)]:
                return Decline(f"its pattern {answer.kind} holds {taken[0].name}, which the runtime runs by itself")
        if isinstance(answer, Claim | Decline):
            return answer
        return bool(answer) or Decline(f"it does not take {node.op.labels[0]}")


class Delegated(Op):
    name = "delegated"
    sees_quantization = True
    step: Step
    sizes: frozenset[Symbol]  # those that the region mentions

    @property
    def symbols(self) -> set[Symbol]:
        return set(self.sizes)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [value.type for value in self.step.outputs]

    def __repr__(self) -> str:
        return f"delegated<{self.step.backend}: {', '.join(self.step.ops)}>"


def is_static(node: Node) -> bool:
    return node.op.is_static and all(value.type.is_static for value in (*node.inputs, *node.outputs))


def is_folded(node: Node) -> bool:
    """Whether the node has implicit q or dq."""
    recodes = node.op.name in ("quantize", "dequantize", "reinterpret")
    return not recodes and any(value.quant for value in (*node.inputs, *node.outputs))


def estimate(size: dims.Dim) -> int:
    """A number for a size that may be symbolic: unbounded dimensions count as 128."""
    sizes = {s.name: max(s.low, 128) if s.high is None else s.high for s in dims.symbols(size)}
    result = dims.substitute(size, sizes)
    assert isinstance(result, int)
    return result


def arithmetic(nodes: Sequence[Node]) -> int:
    return sum(estimate(node.op.arithmetic(node)) for node in nodes)
