"""The hooks."""

from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from delegate_cuda_dq import transfer
from delegate_cuda_dq.executable import Converter
from delegate_cuda_dq.formats import ELEMENTS
from delegate_cuda_dq.gpu.choice import find_gpu
from delegate_sdk.hooks import Backend, Decline, Executable, Payload, Qdq, Tolerance, hookimpl
from delegate_sdk.ir import Graph, Node
from delegate_sdk.passes import Replacement, merge_duplicates, rewrite, rule

PACKAGE = "delegate-cuda-dq"
_DECODERS = ("dequantize", "dequantize_rowwise")


@dataclass(frozen=True)
class LoadOptions:
    device: Any = "auto"  # or "cpu", "cuda", "cuda:N", or a torch.device
    outputs: Literal["numpy", "device"] = "numpy"  # "device" leaves results on the GPU, if one is used
    stream: Any = None  # a CUDA stream's handle, or a torch.cuda.Stream


@hookimpl
def delegate_backend() -> Backend:
    exact = Tolerance(rtol=0, atol=0, steps=0)
    return Backend("cuda_dq", metadata.version(PACKAGE), load_options=LoadOptions, tolerance=exact, package=PACKAGE)


@hookimpl
def delegate_qdq() -> Qdq:
    # Codes cross the edge. Unfolding a quantized op would only take its integer kernel away from another backend.
    return Qdq(folded=False, explicit=False, edge="inside")


@hookimpl
def delegate_partition(node: Node) -> bool | Decline:
    if node.op.name == "convert":
        absorbed = _absorbed(node)
        return absorbed if isinstance(absorbed, Decline) else True
    if node.op.name == "quantize_rowwise" and node.inputs[0].made_by(*_DECODERS, "convert"):
        source = node.inputs[0].producer
        if source is not None and delegate_partition(source):
            return Decline("it quantizes on the CPU, and this operand is made on the GPU")
    formats = transfer.formats_of(node)
    return formats if isinstance(formats, Decline) else True


def _absorbed(convert: Node) -> Node | Decline:
    """The dequantization that can give the convert's result itself."""
    source = convert.inputs[0].made_by(*_DECODERS)
    if source is None or isinstance(transfer.formats_of(source), Decline):
        return Decline("it converts only what it has just dequantized")
    if source.output.dtype != "float32":
        return Decline(f"absorbing it would skip the rounding to {source.output.dtype}")
    if convert.output.dtype not in ELEMENTS:
        return Decline(f"it gives float32, float16 or bfloat16, not {convert.output.dtype}")
    return source


@rule("convert")
def absorb_convert(graph: Graph, node: Node) -> Replacement:
    """convert(dequantize<float32>(x)) -> dequantize<dtype>(x), which computes in float32 and rounds once too."""
    source = _absorbed(node)
    if isinstance(source, Decline):
        return source
    with graph.derived_from(node, source):
        return graph.add(source.op.replace(dtype=node.output.dtype), *source.inputs)


@hookimpl
def delegate_optimize(graph: Graph) -> Graph:
    rewrite(graph, [absorb_convert])
    merge_duplicates(graph)
    return graph


@hookimpl
def delegate_serialize(graph: Graph) -> Payload | Decline:
    planned = transfer.plan(graph)
    return planned if isinstance(planned, Decline) else Payload(transfer.write(planned))


@hookimpl
def delegate_load(graph: Graph, payload: Payload, options: LoadOptions) -> Executable:
    checked = transfer.read(payload.data, graph)
    gpu = find_gpu(options.device) if checked.dequantize else None  # a sender has no use for one
    return Converter(checked, gpu, options.stream, options.outputs == "device")
