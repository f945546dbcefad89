"""Fourier transforms, all as complex ones along one axis at a time, and the windows and frequencies beside them."""

import math
from collections.abc import Sequence
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.aten.pairs import joined, part
from delegate_sdk.frontend.builder import Builder, Converter, converts
from delegate_sdk.ir import Dim, Value, dims
from delegate_sdk.ir.types import BOOL, FLOAT64
from delegate_sdk.ops.movement import resized


def _with_length(b: Builder, z: Value, axis: int, length: Dim) -> Value:
    """Cut short, or padded with zeros."""
    size, none = z.shape[axis], (0,) * z.type.rank
    if not dims.provably_le(size, length):
        z = b.add(ops.Slice(axis, 0, dims.minimum(size, length)), z)
    if not dims.provably_le(length, size):
        z = b.add(ops.Pad(none, resized(none, axis, dims.maximum(length - size, 0))), z)
    return b.reshape(z, resized(z.shape, axis, length))


def _along(b: Builder, z: Value, axis: int, length: Dim, inverse: bool) -> Value:
    b.around.assume(dims.apply("le", 1, length), f"{length} >= 1 (a Fourier transform needs that)")
    order, last = list(range(z.type.rank)), z.type.rank - 2
    order[axis], order[last] = last, axis
    return b.permute(b.add(ops.Fft(inverse), b.permute(_with_length(b, z, axis, length), order)), order)


def _doubled(b: Builder, z: Value, axis: int, length: Dim) -> Value:
    """Half a spectrum, where each frequency also stands for its mirror image, whose real contribution is the same."""
    z = _with_length(b, z, axis, length // 2 + 1)
    steps = b.add(ops.Arange(length // 2 + 1))
    mirrored = b.apply("and", b.apply("gt", steps, 0), b.apply("lt", b.apply("mul", steps, 2), length))
    weights = b.apply("add", mirrored, 1, dtype=z.dtype)
    return b.apply("mul", z, b.reshape(weights, (*steps.shape, *[1] * (z.type.rank - axis - 1))))


def _transform(
    b: Builder, x: Value, axes: Sequence[int], last: Dim | None, half: str, inverse: bool, root: float
) -> Value:
    """`half` says which side has half a spectrum, if any: the "input" or the "result", whose last length is `last`.

    The result is divided by the number of points to the power `root`.
    """
    z = b.cast(x, b.result.dtype)
    z = z if b.examples[0].is_complex() else joined(b, z, 0)
    axes = [axis % (z.type.rank - 1) for axis in axes]
    lengths = {axis: b.result.shape[axis] for axis in axes}
    if half == "result":
        lengths[axes[-1]] = z.shape[axes[-1]] if last in (None, -1) else last
    for axis in reversed(axes) if half == "result" else axes:
        z = _doubled(b, z, axis, lengths[axis]) if half == "input" and axis == axes[-1] else z
        z = _with_length(b, _along(b, z, axis, lengths[axis], inverse), axis, b.result.shape[axis])
    z = part(b, z, 0) if half == "input" else z
    if not root:
        return z
    return b.apply(
        "mul", z, b.apply("rsqrt" if root < 1 else "reciprocal", dims.product(lengths.values()), dtype=FLOAT64)
    )


def _public(half: str, inverse: bool) -> Converter:
    def convert(b: Builder, x: Value, lengths: Any, axes: Any, norm: str | None) -> Value:
        if isinstance(axes, int):
            lengths, axes = [lengths], [axes]
        elif axes is None:
            axes = range(-(b.examples[0].dim() if lengths is None else len(lengths)), 0)
        root = 0.5 if norm == "ortho" else float((norm == "forward") != inverse)
        return _transform(b, x, axes, lengths[-1] if lengths else None, half, inverse, root)

    return convert


# name: (the side that has half a spectrum, whether it is an inverse)
_KINDS = {
    "fft": ("", False),
    "ifft": ("", True),
    "rfft": ("result", False),
    "ihfft": ("result", True),
    "hfft": ("input", False),
    "irfft": ("input", True),
}
# They meet complex tensors, so they are not among the ordinary converters.
TRANSFORMS: dict[str, Converter] = {
    **{f"fft_{name} fft_{name}2 fft_{name}n": _public(*kind) for name, kind in _KINDS.items()},
    "_fft_c2c": lambda b, x, axes, norm, forward: _transform(b, x, axes, None, "", not forward, norm / 2),
    "_fft_r2c": lambda b, x, axes, norm, half: _transform(b, x, axes, None, "result" * half, False, norm / 2),
    "_fft_c2r": lambda b, x, axes, norm, _: _transform(b, x, axes, None, "input", True, norm / 2),
}


def _frequencies(signed: bool) -> Converter:
    def convert(b: Builder, count: Dim, spacing: float) -> Value:
        steps = b.add(ops.Arange(b.result.shape[0]))
        if signed:
            steps = b.add(ops.Where(), b.apply("lt", steps, (count + 1) // 2), steps, b.apply("sub", steps, count))
        return b.apply("div", steps, b.apply("mul", count, spacing, dtype=FLOAT64), dtype=FLOAT64)

    return convert


converts("fft_fftfreq")(_frequencies(signed=True))
converts("fft_rfftfreq")(_frequencies(signed=False))


def _cosines(b: Builder, place: Value, *weights: float) -> Value:
    total = b.cast(weights[0], FLOAT64)
    for order, weight in enumerate(weights[1:], 1):
        total = b.apply("add", total, b.apply("mul", b.apply("cos", b.apply("mul", place, order * math.pi)), weight))
    return total


def _window(shape: Converter) -> Converter:
    """`shape` takes the places, which run from -1 to 1."""

    def convert(b: Builder, length: Dim, periodic: bool = True, *parameters: float) -> Value:
        span = dims.maximum(length - (not periodic), 1)
        place = b.apply("div", b.apply("mul", b.add(ops.Arange(length)), 2), span, dtype=FLOAT64)
        values = shape(b, b.apply("sub", place, 1), *parameters)
        return b.add(ops.Where(), b.cast(dims.apply("eq", length, 1), BOOL), b.cast(1, FLOAT64), values)

    return convert


def _hamming(b: Builder, place: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return _cosines(b, place, alpha, beta)


_WINDOWS: dict[str, Converter] = {
    "hann": lambda b, place: _cosines(b, place, 0.5, 0.5),
    "hamming": _hamming,
    "blackman": lambda b, place: _cosines(b, place, 0.42, 0.5, 0.08),
    "bartlett": lambda b, place: b.apply("sub", 1, b.apply("abs", place)),
}
for _name, _shape in _WINDOWS.items():
    converts(f"{_name}_window", f"{_name}_window.periodic")(_window(_shape))
converts("hamming_window.periodic_alpha", "hamming_window.periodic_alpha_beta")(_window(_hamming))
