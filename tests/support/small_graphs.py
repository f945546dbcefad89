"""Builds and runs graphs by hand, for tests that need no torch."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.types import is_float
from delegate_sdk.lowering.pipeline import find_buckets, find_targets, lower_graphs, positional_signature

F16, BF16, F32, F64, I8, U8 = (DTYPES[n] for n in ("float16", "bfloat16", "float32", "float64", "int8", "uint8"))


def floats(*shape, dtype=F32):
    return TensorType(dtype, shape)


def coded(scale, zero_point=0, *shape, dtype=I8):
    return TensorType(dtype, shape, Quantization(scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max))


def sample(type_, rng, spread=4):
    if is_float(type_.dtype):
        return np.asarray(rng.standard_normal(type_.shape) * spread).astype(type_.dtype)
    low, high = (type_.quant.qmin, type_.quant.qmax) if type_.quant else (0, 100)
    return np.asarray(rng.integers(low, high + 1, type_.shape)).astype(type_.dtype)


def samples(graph, rng):
    return [sample(value.type, rng) for value in graph.inputs]


def weight(graph, rng, *shape, quantized=False, dtype=F32):
    """Float, or int8 with a scale for each output channel."""
    size = np.sqrt(np.prod(shape[1:]))
    if not quantized:
        return graph.constant(rng.standard_normal(shape) / size, dtype)
    scales = rng.uniform(0.5, 1.5, (shape[0], *[1] * (len(shape) - 1))).astype(F32) / F32.type(73 * size)
    return graph.constant(rng.integers(-127, 128, shape), I8, Quantization(scales, 0, -127, 127))


def linear(graph, rng, x, width, like=None):
    dtype = x.type.real.dtype
    matrix = weight(graph, rng, width, x.shape[-1], quantized=bool(x.quant), dtype=dtype)
    return graph.add(ops.Linear(), x, matrix, graph.constant(rng.standard_normal(width), dtype), like=like)


def chain(type_, *steps):
    """A graph of one input and these steps: ops, or (op, the quantized type of its result)."""
    graph = Graph()
    value = graph.input("x", type_)
    for step in steps:
        op, like = step if isinstance(step, tuple) else (step, None)
        value = graph.add(op, value, like=like)
    graph.outputs = [value]
    return graph


def names(graph):
    return [node.op.name for node in graph.nodes]


def evaluate(graph, *inputs):
    graph.verify()
    return ops.interpreter(graph)(*inputs)


def assert_same_bits(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        bits = f"u{ours.itemsize}"
        np.testing.assert_array_equal(np.array(ours).view(bits), np.array(theirs).view(bits))


def lowered(graph, backends=(), options=None, strict=False, buckets=None, dump=None):
    graph, targets = graph.copy(), find_targets(backends, options)
    methods = {"forward": (graph, positional_signature(graph))}
    return lower_graphs(methods, {}, targets, strict, buckets=find_buckets(buckets, options, targets), dump=dump)
