"""Finds the runs of nodes that one kernel call computes."""

import math
from dataclasses import dataclass, field

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Array, Decline, DType, Graph, Node, Value

FLOAT32 = np.dtype(np.float32)
_ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid")
_CLAMPS = ("relu", "clamp")
_LINEARS = ("linear", "dynamic_linear", "grouped_linear", "mixed_linear")
_LAYERS = (*_LINEARS, "conv")
_ARITHMETIC = ("add", "sub", "mul")


@dataclass(repr=False, eq=False)
class Chain:
    """A node and what follows it in its kernel: a residual add, a clamp, then an activation."""

    nodes: list[Node]
    residual: Value | None = None
    low: float = -math.inf  # in codes, if the result is quantized
    high: float = math.inf
    activation: str = "copy"
    inner: dict[Value, Value] = field(default_factory=dict)  # for a Fused node: its body's inputs, to its own

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output


def is_bytes(value: Value) -> bool:
    """Whether the value is 8-bit codes with one scale, and a zero point among them."""
    quant = value.quant
    if quant is None or not quant.per_tensor or value.dtype.itemsize != 1:
        return False
    return 0 <= int(quant.zero_point) + 128 * (value.dtype.kind == "i") <= 255


def is_half(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16")


def is_lookup(node: Node) -> bool:
    """Whether a table of 256 entries computes the node."""
    single = node.op.elementwise and len(node.inputs) == len(node.outputs) == 1 and node.op.name != "reinterpret"
    return single and is_bytes(node.inputs[0]) and is_bytes(node.output)


def is_depthwise(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Conv) and 1 < node.op.groups == node.inputs[1].shape[0] and node.inputs[1].shape[1] == 1
    )


def on_codes(node: Node, codes: Array) -> Array:
    """The reference's results for a node that `is_lookup`."""
    with np.errstate(all="ignore"):
        return node.op.kernel(node)(codes)[0]


def _alone(node: Node) -> Chain:
    quant = node.output.quant
    return Chain([node], low=quant.qmin, high=quant.qmax) if quant else Chain([node])


def chain_from(graph: Graph, head: Node) -> Chain:
    chain = _alone(head)

    def follower() -> Node | None:
        return graph.sole_user(chain.result) if len(chain.nodes[-1].outputs) == 1 else None

    if is_lookup(head):
        while (node := follower()) and is_lookup(node):
            chain.nodes.append(node)
    elif head.op.name == "choose_qparams":
        users = (user for user in head.output.users if user.inputs == (head.inputs[0], *head.outputs))
        chain.nodes += [user for user in users if _quantizes_with(head, user)][:1]
    elif head.op.name in (*_LAYERS, *_ARITHMETIC) and head.output.dtype == FLOAT32:
        _extend_floats(graph, chain)
    elif head.op.name in (*_LAYERS, *_ARITHMETIC) and is_bytes(head.output):
        node, quant = follower(), head.output.quant
        clamps = node and node.op.name in _CLAMPS and node.output.type == head.output.type
        if node and clamps and quant and quant.scale > 0 and not any(map(math.isnan, _bounds(node))):
            chain.low, chain.high = on_codes(node, np.array([chain.low, chain.high], head.output.dtype)).tolist()
            chain.nodes.append(node)
    return chain


def _quantizes_with(choice: Node, user: Node) -> bool:
    if not isinstance(choice.op, ops.ChooseQParams) or not isinstance(user.op, ops.QuantizeDynamic):
        return False
    limits = np.iinfo(user.op.dtype)
    same_range = (user.op.qmin, user.op.qmax) == (choice.op.qmin, choice.op.qmax)
    fits = user.op.dtype.itemsize == 1 and limits.min <= user.op.qmin and user.op.qmax <= limits.max
    return same_range and fits and user.output.quant is None


def _bounds(node: Node) -> tuple[float, float]:
    return (node.op.low, node.op.high) if isinstance(node.op, ops.Clamp) else (0.0, math.inf)


def _extend_floats(graph: Graph, chain: Chain) -> None:
    is_layer = chain.head.op.name in _LAYERS

    def following(*names: str) -> list[Node]:
        """The next node if it has one of these names, after any reshapes of a linear layer's dense result."""
        passed: list[Node] = []
        node = graph.sole_user(chain.result)
        while node and node.op.name == "reshape" and chain.head.op.name in _LINEARS and not node.output.quant:
            passed.append(node)
            node = graph.sole_user(node.output)
        plain = node and all(value.dtype == FLOAT32 for value in (*node.inputs, node.output))
        return [*passed, node] if node and plain and node.op.name in names else []

    if is_layer and not is_depthwise(chain.head) and (found := following("add")):
        mine = [chain.result, *(node.output for node in found[:-1])][-1]
        others = [value for value in found[-1].inputs if value is not mine]
        if len(others) == 1 and others[0].shape == mine.shape:
            chain.residual = others[0]
            chain.nodes += found
    if (found := following(*_CLAMPS)) and not any(map(math.isnan, _bounds(found[-1]))):
        chain.low, chain.high = _bounds(found[-1])
        chain.nodes += found
    if is_layer and (found := following(*_ACTIVATIONS)):
        chain.activation = found[-1].op.name
        chain.nodes += found


def fuse_chains(graph: Graph) -> None:
    # A result that is ready last is the one to add the residual: nothing then has to wait, or be kept longer.
    for node in reversed([node for node in graph.nodes if node.op.name in _LAYERS]):
        _fuse(graph, node)
    for node in graph.nodes:
        if node in graph:
            _fuse(graph, node)


def _fuse(graph: Graph, head: Node) -> None:
    nodes = chain_from(graph, head).nodes
    if len(nodes) > 1:
        ops.fuse(graph, nodes, "xnnpack_like")


def chain_in(node: Node) -> Chain | Decline:
    """The chain that a node of an optimized graph stands for."""
    if not isinstance(node.op, ops.Fused):
        return _alone(node)
    body = node.op.body
    chain = chain_from(body, body.nodes[0]) if body.nodes else None
    made = [value for member in body.nodes for value in member.outputs]
    if chain is None or chain.nodes != body.nodes or not set(body.outputs) <= set(made):
        return Decline(f"no kernel for the fused {node.op.kind}")
    chain.inner = dict(zip(body.inputs, node.inputs, strict=True))
    return chain
