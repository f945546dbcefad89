"""Small programs that xnnpack_like takes whole, and so run from C."""

import numpy as np
from support import control_samples, format_samples
from support.small_graphs import F32, I8, coded, floats, weight

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization
from delegate_sdk.ir.signature import Tree
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature

N = format_samples.N


def _conv(graph, rng, x, outputs, window, groups=1, like=None):
    kernel = weight(graph, rng, outputs, x.shape[1] // groups, window, window, quantized=bool(x.quant))
    op = ops.Conv((1, 1), (window // 2,) * 2, (window // 2,) * 2, (1, 1), groups)
    return graph.add(op, x, kernel, graph.constant(rng.normal(size=outputs), F32), like=like)


def images(graph, rng):
    """Large sizes are worth several threads and Winograd's method, and small ones are not."""
    x = _conv(graph, rng, graph.input("x", floats(1, 16, N, 48)), 16, 3)
    graph.outputs = [_conv(graph, rng, _conv(graph, rng, x, 24, 1), 24, 3, groups=24)]


def coded_images(graph, rng):
    x = _conv(graph, rng, graph.input("x", coded(0.03, -3, 1, 32, N, N)), 8, 3, like=coded(0.05, 2))
    x = _conv(graph, rng, x, 20, 1, like=coded(0.05, -7))
    graph.outputs = [_conv(graph, rng, x, 20, 3, groups=20, like=coded(0.04))]


def derived_size(graph, rng):
    graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", floats(N, 4 * N)))]


def embedding(graph, rng):
    quant = Quantization(rng.uniform(0.01, 0.1, (6, 2)), rng.integers(-2, 3, (6, 2)), -8, 7)
    table = graph.constant(rng.integers(-8, 8, (6, 16)), I8, quant)
    graph.outputs = [graph.add(ops.Take(), table, graph.input("ids", floats(N, dtype=np.dtype("int64"))))]


def swapping(graph, rng):
    """Returns an input, old state, a constant, and one result twice; and moves each state into the other."""
    x = graph.input("x", floats(2))
    signature = positional_signature(graph)._replace(reads=("left", "right"), writes=("left", "right"))
    left, right = (graph.input(name, floats(2)) for name in signature.reads)
    total = graph.add(ops.OPS["add"](), x, left)
    graph.outputs = [x, right, graph.constant(np.zeros(3, F32)), total, total, right, left]
    return signature._replace(result=Tree("tuple", (Tree("tensor"),) * 5))


def cached(graph, rng):
    """Writes a row of its state in place. Position 3 fails after that, and 4 before."""
    row, position = graph.input("row", floats(1, 4)), graph.input("position", floats(1, dtype=np.dtype("int64")))
    signature = positional_signature(graph)._replace(reads=("cache",), writes=("cache",))
    cache = graph.add(ops.Put(), graph.input("cache", floats(4, 4)), position, row)
    factor = graph.add(ops.Take(), graph.constant(np.ones(3, F32)), position)
    graph.outputs = [ops.elementwise(graph, "mul", ops.reduce(graph, "sum", cache, (0,)), factor), cache]
    return signature._replace(result=Tree("tuple", (Tree("tensor"),)))


METHODS = {name: build for name, build in format_samples.METHODS.items() if name != "fused"}
METHODS |= {build.__name__: build for build in (images, coded_images, derived_size, embedding, swapping, cached)}
METHODS |= control_samples.METHODS
STATE = format_samples.STATE | control_samples.STATE | {"left": np.array([1, 2], F32), "right": np.array([3, 4], F32)}


def program(names=METHODS, backends=("xnnpack_like",), **how):
    methods = {}
    for name in names:
        graph = Graph()
        signature = METHODS[name](graph, np.random.default_rng(0))
        methods[name] = graph, signature or positional_signature(graph)
    return lower_graphs(methods, STATE, find_targets(backends, None), bool(backends), **how)
