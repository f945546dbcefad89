"""Small programs that between them use every part of the format: golden files, and seeds for fuzzing."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.hooks import Backend, Executable, Payload, hookimpl
from delegate_sdk.ir import Graph, Quantization, TensorType, dims, symbol
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.signature import Guard, Tree
from delegate_sdk.ir.types import INT64
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.ops.routine import OPERAND
from support.small_graphs import F16, F32, I8, coded, floats, linear, weight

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


def dynamic_linear(graph, rng):
    x, bias = graph.input("x", floats(2, 32)), graph.constant(rng.normal(size=3), F32)
    scale, zero_point = graph.add_node(ops.ChooseQParams((1,), -128, 127, 1e-7), [x]).outputs
    codes = graph.add(ops.QuantizeDynamic(I8, -128, 127), x, scale, zero_point)
    grouped = graph.constant(rng.integers(-8, 8, (3, 32)), I8, Quantization(rng.uniform(0.01, 0.1, (3, 1)), 0, -8, 7))
    matrices = (weight(graph, rng, 3, 32, quantized=True), grouped)
    graph.outputs = [graph.add(ops.DynamicLinear(), codes, matrix, bias, scale, zero_point) for matrix in matrices]


def attention(graph, rng):
    x, mask = graph.input("x", floats(1, 2, N, 4)), graph.input("mask", floats(1, 1, N, N))
    keys = graph.add(ops.LayerNorm(1e-5), x, weight(graph, rng, 4), weight(graph, rng, 4))
    graph.outputs = [graph.add(ops.Attention(0.5, True), x, keys, x), graph.add(ops.Attention(0.5), x, keys, x, mask)]


def mutating(graph, rng):
    rows, positions = graph.input("rows", floats(5, 4)), graph.input("positions", TensorType(INT64, (1,)))
    changed = graph.add(ops.Put(), rows, positions, graph.input("x", floats(1, 4)))
    graph.outputs = [graph.add(ops.OPS["relu"](), changed), changed]
    return positional_signature(graph)._replace(result=Tree("tuple", (Tree("tensor"),)), mutates=(0,))


def routine(graph, rng):
    x = graph.add(ops.Convert(BFLOAT16), graph.input("x", floats(2, 3)))
    products = graph.add(ops.Routine("cumprod", (OPERAND, 1), (F32,), ((2, 3),)), graph.add(ops.Convert(F32), x))
    graph.outputs = [products]


_STATIC = (float_layers, int8, four_bit, stateful, indexed, fused, dynamic_linear, mutating, routine)
_DYNAMIC = (dynamic, rowwise, attention)
METHODS = {build.__name__: build for build in (*_STATIC, *_DYNAMIC)}


class Vendor(Executable):
    """Compiles ahead of time: its payload has no graph, but a blob of the factors to multiply by."""

    def __init__(self, payload=None):
        self._payload = payload

    @hookimpl
    def delegate_backend(self):
        return Backend("vendor", "1.2", package="delegate-vendor")

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name == "mul"

    @hookimpl
    def delegate_serialize(self, graph):
        return Payload(b"mul", blobs={"factors": graph.constants[0].data}, target="chip 7", keep_graph=False)

    @hookimpl
    def delegate_load(self, graph, payload):
        assert (payload.data, payload.target, payload.keep_graph, graph.nodes) == (b"mul", "chip 7", False, [])
        return Vendor(payload)

    def plan(self, graph):
        return lambda inputs, outputs: np.multiply(inputs[0], self._payload.blobs["factors"].view(F32), outputs[0])


def opaque(backends=(Vendor,)):
    graph = Graph()
    x = graph.add(ops.OPS["mul"](), graph.input("x", floats(N, 4)), weight(graph, np.random.default_rng(0), 4))
    graph.outputs = [graph.add(ops.OPS["tanh"](), x)]
    return lower_graphs({"forward": (graph, positional_signature(graph))}, {}, find_targets(backends, None), False)


def program(backend, names=METHODS):
    methods = {}
    for name in names:
        graph = Graph()
        signature = METHODS[name](graph, np.random.default_rng(0))
        methods[name] = graph, signature or positional_signature(graph)
    chip = backend == "nnpi_like"
    targets = find_targets([] if backend == "host" else [backend], {backend: {"cores": 2}} if chip else None)
    buckets = {"n": [3]} if chip and any(METHODS[name] in _DYNAMIC for name in names) else None
    return lower_graphs(methods, STATE if "stateful" in names else {}, targets, False, buckets=buckets)


def arguments(method, rng, n=3):
    """Inputs for any method whose arguments are tensors, with every named dimension at `n`."""
    arrays = []
    for value, kind in zip(method.inputs, method.signature.arguments.leaf_kinds, strict=False):
        shape = [dims.substitute(dim, {s.name: n for s in dims.symbols(dim)}) for dim in value.shape]
        data = rng.integers(0, 5, shape) if value.dtype.kind in "iub" else rng.standard_normal(shape)
        array = np.asarray(data).astype(value.dtype)
        arrays.append(np.asarray(array[..., 0] + 1j * array[..., 1]) if kind == "complex" else array)
    return arrays
