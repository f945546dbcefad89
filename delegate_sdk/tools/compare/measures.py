"""How far one tensor is from another."""

import math
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk.hooks import Tolerance
from delegate_sdk.hooks.drift import allowance, magnitudes
from delegate_sdk.ir import Array, TensorType, Value
from delegate_sdk.ir.types import FLOAT64, is_float


class Error(NamedTuple):
    max_error: float
    snr_db: float  # infinite if there is no error


def real(array: Array, type_: TensorType) -> Array:
    return type_.quant.dequantize(array) if type_.quant else array


def _gap(got: Array, want: Array) -> Array:
    """Zero for matching NaNs and infinities, and infinite where only one side is finite."""
    with np.errstate(all="ignore"):
        a, b = got.astype(FLOAT64), want.astype(FLOAT64)
        gap = np.abs(a - b)
        if not (is_float(got.dtype) or is_float(want.dtype)):
            return np.asarray(np.maximum(gap, got != want))  # float64 cannot tell large integers apart
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(gap), np.inf, gap))


def error(got: Array, want: Array) -> Error:
    """Complex numbers count as their two parts. Tensors of different shapes are infinitely far apart."""
    if got.shape != want.shape:
        return Error(math.inf, -math.inf)
    if "c" in (got.dtype.kind, want.dtype.kind):
        got, want = (np.stack([array.real, array.imag]) for array in (got, want))
    gap = _gap(got, want)
    worst = float(gap.max(initial=0))
    if worst in (0, math.inf):
        return Error(worst, -math.inf if worst else math.inf)
    signal = magnitudes(want)
    signal = signal[signal < 1e30]  # an attention mask's huge fill would drown any noise
    with np.errstate(all="ignore"):
        return Error(worst, float(10 * np.log10(np.sum(signal**2) / np.sum(gap**2))))


def within(got: Array, want: Array, value: Value, tolerance: Tolerance, ops: int = 1, further: Any = 0) -> bool:
    """Whether the stored result of `ops` ops in a row keeps to a tolerance stated for one, plus `further`."""
    gap = _gap(got, want)
    if tolerance.finite_only:
        gap = np.where(np.isfinite(want), gap, 0)
    # Small elements are often what is left of larger ones, so they are held to a typical one's size.
    sizes = magnitudes(want)
    usual = sizes[(sizes > 0) & (sizes < 1e30)]
    sizes = np.maximum(sizes, np.median(usual) if usual.size else 0)
    return bool(np.all(gap <= ops * allowance(value, sizes, tolerance) + further))
