"""Layers and data for graphs built by hand, and the chip's sessions on them. It needs no torch."""

import tempfile
from pathlib import Path

import numpy as np

from delegate_sdk import load, lower, ops
from delegate_sdk.ir import Quantization, TensorType

F16, F32, I8, U8 = map(np.dtype, ("float16", "float32", "int8", "uint8"))


def coded(scale, zero_point=0, *shape, dtype=I8):
    return TensorType(dtype, shape, Quantization(scale, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max))


def samples(graph, rng):
    def draw(x):
        return rng.integers(x.quant.qmin, x.quant.qmax + 1, x.shape) if x.quant else rng.standard_normal(x.shape) * 4

    return [draw(x).astype(x.dtype) for x in graph.inputs]


def weight(graph, rng, *shape, quantized):
    """Float, or int8 with a scale for each output channel."""
    size = np.sqrt(np.prod(shape[1:]))
    if not quantized:
        return graph.constant(rng.standard_normal(shape) / size, F32)
    scales = rng.uniform(0.5, 1.5, (shape[0], *[1] * (len(shape) - 1))).astype(F32) / F32.type(73 * size)
    return graph.constant(rng.integers(-127, 128, shape), I8, Quantization(scales, 0, -127, 127))


def linear(graph, rng, x, width, like=None):
    matrix = weight(graph, rng, width, x.shape[-1], quantized=bool(x.quant))
    return graph.add(ops.Linear(), x, matrix, graph.constant(rng.standard_normal(width), F32), like=like)


def on_chip(model, strict=True, **options):
    return lower(model, ["nnpi_like"], {"nnpi_like": options}, strict)


def opened(program, **options):
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        return load(Path(folder) / "model.dlg", **options)


def evaluate(graph, *inputs):
    return ops.interpreter(graph)(*inputs)


def assert_same_bits(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(*(np.array(x).view(f"u{x.itemsize}") for x in (ours, theirs)))
