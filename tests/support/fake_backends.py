"""Small backends and graphs for testing the hooks, the partitioner and the conformance kit. No torch."""

import tempfile
import types
from pathlib import Path

import numpy as np

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.hooks import Backend, Decline, hookimpl
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature

F32, I8 = np.dtype("float32"), np.dtype("int8")


def backend(takes=(), name="fake", partition=None, **rest):
    """Takes the ops named in `takes`. `rest` holds hooks, without "delegate_", and fields of Backend."""
    hooks = {key: rest.pop(key) for key in ("qdq", "optimize", "serialize", "load") if key in rest}
    hooks["backend"] = lambda: Backend(name, **rest)
    hooks["partition"] = partition or (lambda node: node.op.name in takes or Decline(f"no kernel for {node.op.name}"))
    return types.SimpleNamespace(**{f"delegate_{key}": hookimpl(hook) for key, hook in hooks.items()})


def in_float(*takes):
    """A partition hook for these ops, on float32 only."""

    def partition(node):
        if node.op.name not in takes:
            return Decline(f"no kernel for {node.op.name}")
        floats = all(value.dtype == F32 for value in (*node.inputs, *node.outputs))
        return floats or node.op.name in ("quantize", "dequantize", "convert") or Decline("float32 only")

    return partition


def codes(scale=0.05, zero_point=3, shape=(2, 4)):
    return TensorType(I8, shape, Quantization(np.float32(scale), zero_point))


def graph_of(text, outputs=None, type_=None):
    """From "a = relu x; b = add a x". Names that nothing defines are inputs; the last value is the output."""
    graph, values = Graph(), {}
    for line in text.split(";"):
        name, _, op, *operands = line.split()
        for operand in operands:
            if operand not in values:
                values[operand] = graph.input(operand, type_ or TensorType(F32, (2, 4)))
        with graph.deriving(name, ()):
            values[name] = graph.add(ops.OPS[op](), *map(values.get, operands), like=type_)
    graph.outputs = [values[output] for output in (outputs or name).split()]
    return graph


def lower(graph, *backends, options=None, extensions=(), strict=False):
    targets = find_targets(backends, options, extensions)
    return lower_graphs({"forward": (graph.copy(), positional_signature(graph))}, {}, targets, strict)


def load(program, *backends, **settings):
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        return delegate_sdk.load(Path(folder) / "model.dlg", backends=backends, **settings)


def inputs_for(graph):
    random = np.random.default_rng(0)
    return [(random.standard_normal(v.shape) * (40 if v.quant else 1)).astype(v.dtype) for v in graph.inputs]


def lowered(graph, *backends, atol=1e-6, **settings):
    """The program, once its results are known to be the graph's."""
    program, inputs = lower(graph, *backends, **settings), inputs_for(graph)
    for got, want in zip(load(program, *backends).run(*inputs), ops.interpreter(graph)(*inputs), strict=True):
        np.testing.assert_allclose(got.astype(float), want.astype(float), 1e-5, atol)
    return program


def steps(program):
    return [(step["backend"], " ".join(step["ops"])) for step in program.describe()["steps"]]


def reasons(program):
    return {(entry["backend"], entry["node"]): entry["reason"] for entry in program.describe()["declined"]}
