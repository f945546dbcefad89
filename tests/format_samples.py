"""Small programs that between them use every part of the format: golden files, and seeds for fuzzing."""

import numpy as np
from small_graphs import F16, F32, I8, coded, floats, linear, weight

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType, dims, symbol
from delegate_sdk.ir.signature import Guard, Tree
from delegate_sdk.ir.types import INT64
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature

BACKENDS = ("host", "xnnpack_like", "nnpi_like", "cuda_dq")
STATE = {"total": np.arange(8, dtype=F32).reshape(2, 4), "cache": np.zeros((4, 4), F32)}
N = symbol("n", 1, 16)


def _conv(graph, rng, x, like=None):
    kernel, bias = weight(graph, rng, 4, 2, 3, 3, quantized=bool(x.quant)), graph.constant(rng.normal(size=4), F32)
    return graph.add(ops.Conv((1, 1), (1, 1), (1, 1), (1, 1)), x, kernel, bias, like=like)


def float_layers(graph, rng):
    x = graph.add(ops.OPS["relu"](), _conv(graph, rng, graph.input("x", floats(1, 2, 4, 4))))
    x = graph.add(ops.Reshape((1, 16)), graph.add(ops.MaxPool((2, 2), (2, 2), (0, 0), (1, 1)), x))
    graph.outputs = [graph.add(ops.Softmax(1), linear(graph, rng, x, 3))]


def int8(graph, rng):
    x = graph.add(ops.Quantize(), graph.input("x", floats(1, 2, 3, 3)), like=coded(0.03, -3))
    x = graph.add(ops.Reshape((4, 9)), _conv(graph, rng, x, coded(0.04, 5)), like=coded(0.04, 5))
    graph.outputs = [linear(graph, rng, x, 5, coded(0.05, 1))]


def four_bit(graph, rng):
    quant = Quantization(rng.uniform(0.01, 0.1, (3, 2)).astype(F32), rng.integers(-2, 3, (3, 2)), -8, 7)
    matrix, bias = graph.constant(rng.integers(-8, 8, (3, 64)), I8, quant), graph.constant(np.zeros(3), F32)
    graph.outputs = [graph.add(ops.Linear(), graph.input("x", floats(2, 64)), matrix, bias)]


def dynamic(graph, rng):
    x = graph.add(ops.OPS["tanh"](), linear(graph, rng, graph.input("x", floats(N, 4)), 6))
    graph.outputs = [graph.add(ops.Reshape((2 * N, 3)), x)]
    return positional_signature(graph)._replace(guards=(Guard(dims.apply("le", N, 12), "n <= 12"),))


def stateful(graph, rng):
    x = graph.input("x", floats(2, 4))
    signature = positional_signature(graph)._replace(reads=(*STATE,), writes=(*STATE,))
    total, cache = (graph.input(name, floats(*array.shape)) for name, array in STATE.items())
    total = graph.add(ops.OPS["add"](), total, x)
    result = graph.add(ops.MatMul(), total, cache)
    graph.outputs = [result, total, graph.add(ops.SliceUpdate(axis=0, start=1, size=2, step=1), cache, x)]
    return signature._replace(result=Tree("tuple", (Tree("tensor"),)))


def indexed(graph, rng):
    x = graph.add(ops.Take(), weight(graph, rng, 5, 4), graph.input("ids", TensorType(INT64, (3,))))
    x = graph.add(ops.Concat(1), x, graph.add(ops.Slice(axis=1, start=1, size=2, step=2), x))
    graph.outputs = [graph.add(ops.Permute((1, 0)), x)]


def fused(graph, rng):
    x = graph.input("x", floats(2, 3))
    graph.outputs = [graph.add(ops.OPS["mul"](), graph.add(ops.OPS["sigmoid"](), x), x)]
    ops.fuse(graph, graph.nodes, "swish", (True, 2, 0.5, "tile"))


def rowwise(graph, rng):
    x, codes = graph.input("x", floats(N, 8)), graph.input("codes", coded(0.25, 2, N, 3))
    packed = {bits: graph.add(ops.rowwise.QuantizeRowwise(bits), x) for bits in (8, 4)}
    restored = [graph.add(ops.rowwise.DequantizeRowwise(bits), rows) for bits, rows in packed.items()]
    graph.outputs = [*restored, graph.add(ops.Dequantize(F16), codes)]


METHODS = {
    build.__name__: build for build in (float_layers, int8, four_bit, dynamic, stateful, indexed, fused, rowwise)
}


def program(backend, names=METHODS):
    methods = {}
    for name in names:
        graph = Graph()
        signature = METHODS[name](graph, np.random.default_rng(0))
        methods[name] = graph, signature or positional_signature(graph)
    chip = backend == "nnpi_like"
    targets = find_targets([] if backend == "host" else [backend], {backend: {"cores": 2}} if chip else None)
    buckets = {"n": [3]} if chip and {"dynamic", "rowwise"} & set(names) else None
    return lower_graphs(methods, STATE if "stateful" in names else {}, targets, False, buckets=buckets)


def arguments(method, rng, n=3):
    """Inputs for any method whose arguments are tensors, with every named dimension at `n`."""
    arrays = []
    for value in method.inputs[: method.signature.arguments.leaves]:
        shape = [dims.substitute(dim, {s.name: n for s in dims.symbols(dim)}) for dim in value.shape]
        data = rng.integers(0, 5, shape) if value.dtype.kind in "iub" else rng.standard_normal(shape)
        arrays.append(np.asarray(data).astype(value.dtype))
    return arrays
