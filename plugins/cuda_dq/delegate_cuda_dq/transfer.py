"""The payload: which conversions a step does, in which formats."""

import struct
from typing import NamedTuple

import flatbuffers

from delegate_cuda_dq import transfer_generated as fb
from delegate_cuda_dq.formats import ELEMENTS, INTEGERS, LAYOUTS
from delegate_sdk import FormatError, GraphError
from delegate_sdk.ir import Decline, Graph, Node
from delegate_sdk.ops import rowwise

_IDENTIFIER = b"CUDQ"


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
    builder = flatbuffers.Builder(256)
    root = fb.TransferT(*([fb.ConversionT(*conversion) for conversion in group] for group in transfer))
    builder.Finish(root.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


def read(data: bytes, graph: Graph) -> Transfer:
    """The payload, once it is known to be just what `graph` calls for. FlatBuffers itself checks nothing."""
    try:
        graph.verify()
        expected = plan(graph)
        if isinstance(expected, Decline):
            raise ValueError(expected.reason)
        if bytes(data[4:8]) != _IDENTIFIER:
            raise ValueError("it is not a cuda_dq payload")
        root = fb.Transfer.GetRootAs(data)
        stored = ((root.Quantize, root.QuantizeLength()), (root.Dequantize, root.DequantizeLength()))
        for (entry, count), wanted in zip(stored, expected, strict=True):
            entries = map(entry, range(count))
            if count != len(wanted) or tuple((c.Node(), c.Codes(), c.Element()) for c in entries) != wanted:
                raise ValueError("it lists other conversions")
    except (GraphError, ValueError, TypeError, IndexError, struct.error) as error:
        raise FormatError(f"the cuda_dq payload does not fit its graph ({error}); lower the model again") from None
    return expected
