"""Exact rules that move reshapes and permutes down, so that their neighbours meet and they meet each other."""

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Graph, Node, Quantization, Shape, TensorType, Value, dims
from delegate_sdk.passes.cleanup import FOLDING_ALLOWANCE_BYTES, keeps_codes, moves_exactly, permuted_quantization
from delegate_sdk.passes.engine import Replacement, rule

_LOOK_BACK = 6  # elementwise ops between two permutes; keeps the pass linear


def _reshaped_quantization(quant: Quantization, old: Shape, new: Shape) -> Quantization | None:
    """The same parameters for the same elements in another shape, if their axis survives whole."""
    if quant.per_tensor:
        return quant
    if quant.axis is None:
        return None
    for axis, size in enumerate(new):
        if size == old[quant.axis] and dims.product(new[:axis]) == dims.product(old[: quant.axis]):
            shape = [-1 if other == axis else 1 for other in range(len(new))]
            return quant.with_parameters(quant.scale.reshape(shape), quant.zero_point.reshape(shape))
    return None


@rule("quantize", "convert", "rescale")
def sink_reshape(graph: Graph, node: Node) -> Replacement:
    """op(reshape(x)) -> reshape(op(x))"""
    view, result = node.inputs[0].made_by("reshape"), node.output.type
    if view is None or not keeps_codes(view):
        return None
    x, quant = view.inputs[0], result.quant
    if quant and (quant := _reshaped_quantization(quant, result.shape, x.shape)) is None:
        return Decline("the reshape splits or merges an axis along which the scales vary")
    if not moves_exactly(result):
        return Decline("a reshape could not move these codes unchanged")
    moved = graph.add_node(node.op, [x], [TensorType(result.dtype, x.shape, quant)]).output
    with graph.derived_from(view):
        return graph.add_node(view.op, [moved], [result]).output


def _permuted_type(type_: TensorType, axes: tuple[int, ...]) -> TensorType:
    shape = tuple(type_.shape[axis] for axis in axes)
    return TensorType(type_.dtype, shape, type_.quant and permuted_quantization(type_.quant, axes))


def _absorb(graph: Graph, value: Value, axes: tuple[int, ...], met: list[Node], depth: int) -> Value | None:
    """`value` permuted by `axes`, with no more permutes than before. Those that it meets go into `met`."""
    node, rank = value.producer, len(axes)
    if value.type.rank == 0:
        return value
    if value.is_constant:
        if value.quant or value.data.nbytes > FOLDING_ALLOWANCE_BYTES:
            return None
        return graph.constant(value.data[(None,) * (rank - value.type.rank)].transpose(axes))
    if node is None or value.type.rank != rank:
        return None
    if isinstance(node.op, ops.Permute) and keeps_codes(node):
        met.append(node)
        merged = tuple(node.op.axes[axis] for axis in axes)
        if merged == tuple(range(rank)):
            return node.inputs[0]
        return graph.add(ops.Permute(merged), node.inputs[0], like=value.type) if graph.sole_user(value) else None
    if not depth or not node.op.elementwise or len(node.outputs) != 1 or not graph.sole_user(value):
        return None
    operands: dict[Value, Value] = {}
    for operand in dict.fromkeys(node.inputs):
        if (moved := _absorb(graph, operand, axes, met, depth - 1)) is None:
            return None
        operands[operand] = moved
    with graph.derived_from(node):
        return graph.add_node(node.op, [operands[v] for v in node.inputs], [_permuted_type(value.type, axes)]).output


@rule("permute")
def cancel_permutes(graph: Graph, node: Node) -> Replacement:
    """permute(f(permute(x), ...)) -> f(x, ...) for elementwise f, with one permute left where the two differ.

    A permute with none to meet stays where it is, since backends fuse it with its neighbours.
    """
    assert isinstance(node.op, ops.Permute)
    if _permuted_type(node.inputs[0].type, node.op.axes) != node.output.type:
        return Decline("the permute also requantizes")
    if not moves_exactly(node.output.type):
        return Decline("the permute may change these codes")
    met: list[Node] = []
    result = _absorb(graph, node.inputs[0], node.op.axes, met, _LOOK_BACK)
    return result if met else None


SINKING_RULES = (sink_reshape, cancel_permutes)
