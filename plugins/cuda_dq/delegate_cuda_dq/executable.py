"""A loaded payload."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_cuda_dq import cpu
from delegate_cuda_dq.formats import ELEMENTS
from delegate_cuda_dq.gpu.array import DeviceArray
from delegate_cuda_dq.gpu.choice import stream_handle
from delegate_cuda_dq.gpu.pipeline import Gpu
from delegate_cuda_dq.gpu.slabs import Channels, Job
from delegate_cuda_dq.transfer import Transfer
from delegate_sdk.hooks import Executable, Run
from delegate_sdk.ir import Array, Graph, Node, TensorType

Decode = Callable[[Sequence[Array], Sequence[Any]], None]


class Converter(Executable):
    thread_safe = True

    def __init__(self, transfer: Transfer, gpu: Gpu | None, stream: Any, device_outputs: bool) -> None:
        self._transfer, self._gpu, self._device_outputs = transfer, gpu, device_outputs
        self._stream, self._handle = stream, stream_handle(stream)  # the handle lives only as long as the object

    def allocate(self, index: int, type_: TensorType) -> DeviceArray | None:
        if self._gpu is None or not self._device_outputs or type_.dtype not in ELEMENTS:
            return None
        return DeviceArray(self._gpu.driver, type_.static_shape, type_.dtype)

    def plan(self, graph: Graph) -> Run:
        constants = {value: np.asarray(value.data, order="C") for value in graph.constants}
        encoded = [(graph.nodes[entry.node], entry.codes) for entry in self._transfer.quantize]
        decoded = [(graph.nodes[entry.node], entry.codes) for entry in self._transfer.dequantize]
        packed = {index: value for index, value in enumerate(graph.outputs) if value.made_by("quantize_rowwise")}
        decode = _on_cpu(decoded) if self._gpu is None else _on_gpu(decoded, self._gpu, self._handle)

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            arrays = constants | dict(zip(graph.inputs, inputs, strict=True))
            arrays.update((value, outputs[index]) for index, value in packed.items())
            for node, codes in encoded:
                if node.output not in arrays:
                    arrays[node.output] = np.empty(node.output.type.static_shape, np.uint8)
                cpu.quantize(codes, arrays[node.inputs[0]], arrays[node.output])
            for index, value in packed.items():
                if outputs[index] is not arrays[value]:  # one result in two outputs
                    np.copyto(outputs[index], arrays[value])
            targets = [output for index, output in enumerate(outputs) if index not in packed]
            decode([arrays[node.inputs[0]] for node, _ in decoded], targets)

        return run


def _on_cpu(conversions: Sequence[tuple[Node, int]]) -> Decode:
    def decode(sources: Sequence[Array], targets: Sequence[Array]) -> None:
        for (node, codes), source, target in zip(conversions, sources, targets, strict=True):
            if node.op.name == "dequantize_rowwise":
                cpu.dequantize(codes, source, target)
            else:
                with np.errstate(all="ignore"):
                    target[...] = node.op.kernel(node)(source)[0]

    return decode


def _on_gpu(conversions: Sequence[tuple[Node, int]], gpu: Gpu, stream: int) -> Decode:
    formats = [(codes, _channels(node.inputs[0].type)) for node, codes in conversions]

    def decode(sources: Sequence[Array], targets: Sequence[Any]) -> None:
        results = [t if isinstance(t, DeviceArray) else DeviceArray(gpu.driver, t.shape, t.dtype) for t in targets]
        triples = zip(formats, sources, results, strict=True)
        gpu.dequantize([Job(codes, source, result, channels) for (codes, channels), source, result in triples], stream)
        for result, target in zip(results, targets, strict=True):
            if result is not target:
                result._copy_to(target)

    return decode


def _channels(type_: TensorType) -> Channels | None:
    if (quant := type_.quant) is None:
        return None
    pairs = np.stack([quant.scale.reshape(-1), quant.zero_point.reshape(-1).astype(np.float32)], 1)
    return Channels(pairs, math.prod(type_.static_shape[0 if quant.axis is None else quant.axis + 1 :]))
