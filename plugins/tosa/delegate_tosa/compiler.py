"""From core ops to TOSA. A node is taken if lowering it raises no Refusal, so the two cannot disagree."""

from collections.abc import Callable, Sequence

from delegate_sdk import toolkit
from delegate_sdk.ir import Decline, Graph, Node, Value
from delegate_tosa import elementwise, layers
from delegate_tosa.builder import Builder, Refusal, Tensor, require

_MOST_AXES = 6  # at TOSA's level 8K
_Lowering = Callable[..., Tensor]
_SPATIAL: dict[str, _Lowering] = {
    "conv": layers.conv,
    "conv_transpose": layers.conv_transpose,
    "resize": layers.resize,
    **dict.fromkeys(("max_pool", "avg_pool", "adaptive_avg_pool"), layers.pool),
}
_OTHERS: dict[str, _Lowering] = {
    "linear": layers.linear,
    "matmul": layers.matmul,
    "mul": elementwise.multiply,
    **dict.fromkeys(("add", "sub"), elementwise.add),
    **dict.fromkeys(("maximum", "minimum"), elementwise.extreme),
    **dict.fromkeys(("sum", "mean", "max", "min"), elementwise.reduce),
    **dict.fromkeys(("relu", "clamp", "reshape", "permute", "expand", "concat", "slice", "pad"), elementwise.move),
    "rescale": elementwise.move,
}
_ACTIVATIONS = (
    *("sigmoid", "hardsigmoid", "hardswish", "silu", "gelu", "gelu_tanh", "tanh"),
    *("elu", "leaky_relu", "abs", "neg", "erf"),
)
# Without rescale, the operands of a concat share one scale, and it is a plain copy.
QUANTIZED_OPS = frozenset((*_SPATIAL, *_OTHERS, *_ACTIVATIONS)) - {"rescale"}


def is_spatial(node: Node) -> bool:
    """A mean over an image is a pool, which needs no 32-bit copy of it."""
    is_global = node.op.name == "mean" and node.output.type.rank == 4 and set(node.op.attributes["axes"]) == {2, 3}
    return node.op.name in _SPATIAL or is_global


def _lower(b: Builder, node: Node, tensor_of: Callable[[Value], Tensor], spatial: bool) -> Tensor:
    if spatial:
        return _SPATIAL.get(node.op.name, layers.pool)(b, node, tensor_of(node.inputs[0]))
    if toolkit.lookup_table(node) is not None:
        return elementwise.table(b, node, tensor_of(_data(node)[0]))
    require(node.op.name in _OTHERS, f"it has no lowering for {node.op.name} of these operands")
    return _OTHERS[node.op.name](b, node, *map(tensor_of, _data(node)))


def _data(node: Node) -> Sequence[Value]:
    """The operands that become tensors."""
    if node.op.name in ("linear", "conv", "conv_transpose"):
        return node.inputs[:1]
    is_table = toolkit.lookup_table(node) is not None
    return [x for x in node.inputs if not (is_table and x.is_constant and x.type.size == 1)]


def problem(node: Node) -> Decline | None:
    def channels_last(value: Value) -> Tensor:
        return Tensor.of(value).shaped((value.shape[0], *value.shape[2:], value.shape[1]))  # type: ignore[arg-type]

    try:
        is_known = node.op.name in (*_SPATIAL, *_OTHERS) or node.op.elementwise  # the last may become a table
        require(is_known, f"it has no lowering for {node.op.name}")
        for value in (*_data(node), *node.outputs):
            quant = value.quant
            require(quant and value.dtype.name in ("int8", "int16"), f"{value.name} is not quantized to int8 or int16")
            require(
                value.dtype.itemsize == 1 or (quant and quant.symmetric), f"{value.name} is int16 with a zero point"
            )
            require(value.type.size and value.type.rank <= _MOST_AXES, f"{value.name} is empty, or has over six axes")
        require(not is_spatial(node) or not node.inputs[0].is_constant, "its input is a constant")
        if (decline := toolkit.check_integer(node)) is not None:
            return decline
        _lower(Builder(), node, channels_last if is_spatial(node) else Tensor.of, is_spatial(node))
    except Refusal as refusal:
        return Decline(str(refusal))
    return None


def compile_graph(graph: Graph) -> bytes:
    """For a graph that `channels_last` has rewritten."""
    b, tensors = Builder(), {value: Tensor.of(value) for value in graph.inputs}

    def tensor_of(value: Value) -> Tensor:
        return tensors[value] if value in tensors else tensors.setdefault(value, Tensor.of(value))

    for node in graph.nodes:
        if node.op.name == "fused":
            image = tensors[node.inputs[0]]
            tensors[node.output] = _lower(b, toolkit.core_nodes(node)[0], lambda _: image, True)  # noqa: B023
        else:
            tensors[node.output] = _lower(b, node, tensor_of, False)
    inputs, outputs = [tensors[value] for value in graph.inputs], list[Tensor]()
    for x in map(tensor_of, graph.outputs):  # each needs a tensor of its own
        is_taken = x in inputs or x in outputs or x.data is not None
        outputs.append(b.add("IDENTITY", [x], x.shaped(x.shape)) if is_taken else x)
    return b.serialize(inputs, outputs)
