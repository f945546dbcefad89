"""How far one tensor is from another."""

import math
from typing import NamedTuple

import numpy as np

from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Array, TensorType, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import FLOAT16, FLOAT64, is_float

_SPACING = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}  # results that agree can still round to neighbours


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


def _magnitudes(want: Array) -> Array:
    magnitudes = np.abs(want.astype(FLOAT64))
    return np.where(np.isfinite(magnitudes), magnitudes, 0)


def error(got: Array, want: Array) -> Error:
    gap = _gap(got, want)
    worst = float(gap.max(initial=0))
    if worst in (0, math.inf):
        return Error(worst, -math.inf if worst else math.inf)
    signal = _magnitudes(want)
    signal = signal[signal < 1e30]  # an attention mask's huge fill would drown any noise
    with np.errstate(all="ignore"):
        return Error(worst, float(10 * np.log10(np.sum(signal**2) / np.sum(gap**2))))


def within(got: Array, want: Array, value: Value, tolerance: Tolerance, ops: int = 1) -> bool:
    """Whether the stored result of `ops` ops in a row keeps to a tolerance stated for one."""
    gap = _gap(got, want)
    if tolerance.finite_only:
        gap = np.where(np.isfinite(want), gap, 0)
    if not is_float(value.dtype):
        rounds = value.quant or value.made_by("quantize_dynamic", "choose_qparams")
        return bool(np.all(gap <= (tolerance.steps * ops if rounds else 0)))
    # A sum that cancels keeps the rounding of its terms, so small elements are held to a typical one's size.
    magnitudes = _magnitudes(want)
    usual = magnitudes[(magnitudes > 0) & (magnitudes < 1e30)]
    typical = np.median(usual) if usual.size else 0
    rounding = tolerance.steps * _SPACING.get(value.dtype, 0)
    return bool(np.all(gap <= ops * (tolerance.atol + (tolerance.rtol + rounding) * np.maximum(magnitudes, typical))))
