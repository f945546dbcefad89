"""A complete backend in pure Python: float linear and relu, with a payload of its own. Run this file to try it."""

import sys
import tempfile

import flatbuffers.flexbuffers as flex
import numpy as np

import delegate_sdk
from delegate_sdk.hooks import Backend, Decline, Executable, hookimpl

KERNELS = {"linear": lambda x, weight, bias: x @ weight.T + bias, "relu": lambda x: np.maximum(x, 0)}


@hookimpl
def delegate_backend():
    return Backend("tiny", "1.0")


@hookimpl
def delegate_partition(node):
    if node.op.name not in KERNELS:
        return Decline(f"no kernel for {node.op.name}")
    # The core then offers a quantized node again, as a float one between dequantize and quantize.
    return all(v.dtype == np.float32 for v in (*node.inputs, node.output)) or Decline("float32 only")


@hookimpl
def delegate_serialize(graph):
    return flex.Dumps([node.op.name for node in graph.nodes])


@hookimpl
def delegate_load(payload):
    class Tiny(Executable):
        def plan(self, graph):
            def run(inputs, outputs):
                values = {v: v.data for v in graph.constants} | dict(zip(graph.inputs, inputs, strict=True))
                for kernel, node in zip(kernels, graph.nodes, strict=True):
                    values[node.output] = kernel(*(values[v] for v in node.inputs))
                for output, value in zip(outputs, graph.outputs, strict=True):
                    output[...] = values[value]

            return run

    kernels = [KERNELS[name] for name in flex.Loads(payload.data)]
    return Tiny()


if __name__ == "__main__":
    import torch

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(), torch.nn.Tanh()), torch.randn(2, 4)
    program = delegate_sdk.lower(torch.export.export(model, (x,)), backends=[sys.modules[__name__]])
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/tiny.dlg")
        print(program, delegate_sdk.load(f"{folder}/tiny.dlg", backends=[sys.modules[__name__]]).run(x), model(x))
