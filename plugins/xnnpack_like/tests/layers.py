"""Seeded data, graphs of a layer or two, and how their results are compared."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType

F32, I8, U8 = np.dtype("float32"), np.dtype("int8"), np.dtype("uint8")
random = np.random.default_rng(0)


def noise(*shape):
    return random.standard_normal(shape, F32)


def codes(dtype, *shape):
    """Half of them at the ends of the range, where products are largest."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.clip(random.integers(low - 128, high + 129, shape), low, high).astype(dtype)


def quantized(dtype, scale, zero_point):
    return Quantization(scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)


def layer(op, x, weight, *, zero_point=0, result=None, relu=False):
    """A graph of one linear layer or convolution: in integers if `x` is."""
    output_axis = int(isinstance(op, ops.ConvTranspose))
    graph, outputs = Graph(), weight.shape[output_axis] * (op.groups if output_axis else 1)
    if x.dtype == F32:
        operands, like = (graph.input("x", TensorType(F32, x.shape)), graph.constant(weight)), None
    else:
        shape = [n if axis == output_axis else 1 for axis, n in enumerate(weight.shape)]
        quant = quantized(
            weight.dtype, random.uniform(0.5, 1, shape) / np.sqrt(weight.size / outputs) / 100, zero_point
        )
        x_type = TensorType(x.dtype, x.shape, quantized(x.dtype, 0.02, 9))
        operands = graph.input("x", x_type), graph.constant(weight, quant=quant)
        like = result and TensorType(result, (), quantized(result, 0.05, 7))
    y = graph.add(op, *operands, graph.constant(noise(outputs)), like=like)
    graph.outputs = [graph.add(ops.OPS["relu"](), y, like=like) if relu else y]
    return graph


def conv(stride=1, padding=1, dilation=1, groups=1):
    return ops.Conv((stride,) * 2, (padding,) * 2, (padding,) * 2, (dilation,) * 2, groups)


def assert_near(got, want):
    np.testing.assert_allclose(got[0], want[0], rtol=0, atol=1e-5 * np.abs(want[0][np.isfinite(want[0])]).max())


def assert_right(isa, graph, x, threads):
    got, want, kernels = isa.compare(graph, x, threads=threads)
    assert_near(got, want) if x.dtype == F32 else np.testing.assert_array_equal(got[0], want[0])
    return kernels


def chained(first, op, weight, result):
    (middle,) = first.outputs
    second = layer(op, np.zeros(middle.shape, middle.dtype), weight, result=result)
    second.inputs[0].type = middle.type
    first.outputs = first.inline(second, [middle])
    return first
