"""The payload: which conversions a step does, in which formats."""

from typing import NamedTuple

from delegate_cuda_dq.formats import ELEMENTS, INTEGERS, LAYOUTS, SCHEMA
from delegate_sdk import FormatError, GraphError
from delegate_sdk.ir import Decline, Graph, Node
from delegate_sdk.ops import rowwise


class Conversion(NamedTuple):
    node: int
    codes: int
    element: int


class Transfer(NamedTuple):
    quantize: tuple[Conversion, ...]
    dequantize: tuple[Conversion, ...]


def formats_of(node: Node) -> tuple[int, int] | Decline:
    """The node's codes and element, or why there is no kernel for it."""
    if isinstance(node.op, rowwise.QuantizeRowwise | rowwise.DequantizeRowwise):
        if node.inputs[0].quant or node.output.quant:
            return Decline("its rows are floats or packed bytes, with no quantization of their own")
        real = node.inputs[0] if node.op.name == "quantize_rowwise" else node.output
        return LAYOUTS[node.op.layout], ELEMENTS[real.dtype]
    if node.op.name == "dequantize_dynamic":
        return Decline("its scale is computed at run time")
    if node.op.name != "dequantize":
        return Decline(f"no kernel for {node.op.name}; it only dequantizes, and quantizes rows")
    x, quant = node.inputs[0], node.inputs[0].quant
    if quant is None or not quant.per_channel(x.shape, quant.axis or 0):
        return Decline("it dequantizes per tensor or per channel, not per group")
    if x.dtype not in INTEGERS or node.output.dtype not in ELEMENTS:
        return Decline(f"no kernel from {x.dtype} to {node.output.dtype}")
    return INTEGERS[x.dtype], ELEMENTS[node.output.dtype]


def plan(graph: Graph) -> Transfer | Decline:
    conversions: dict[Node | None, Conversion] = {}
    quantize = []
    for index, node in enumerate(graph.nodes):
        if isinstance(formats := formats_of(node), Decline):
            return formats
        conversions[node] = Conversion(index, *formats)
        if node.op.name == "quantize_rowwise":
            quantize.append(conversions[node])
        elif node.output.users:
            return Decline(f"{node.name} is made on the GPU, and read again in the same step")
    if any(value.producer is None for value in graph.outputs):
        return Decline("an output is not the result of a conversion")
    decoded = (conversions[value.producer] for value in graph.outputs if not value.made_by("quantize_rowwise"))
    return Transfer(tuple(quantize), tuple(decoded))


def write(transfer: Transfer) -> bytes:
    return SCHEMA.write({name: [entry._asdict() for entry in group] for name, group in transfer._asdict().items()})


def read(data: bytes, graph: Graph) -> Transfer:
    """The payload, once it is known to be just what `graph` calls for."""
    root = SCHEMA.read(data)
    groups = root.quantize, root.dequantize
    stored = Transfer(*(tuple(Conversion(c.node, c.codes, c.element) for c in group) for group in groups))
    try:
        graph.verify()
        expected = plan(graph)
    except GraphError as error:
        expected = Decline(str(error))
    if stored != expected:
        problem = expected.reason if isinstance(expected, Decline) else "it lists other conversions"
        raise FormatError(f"the cuda_dq payload does not fit its graph ({problem}); lower the model again")
    return stored
