"""Functions that numpy lacks."""

import functools
import math

import numpy as np

from delegate_sdk.ir.types import FLOAT64, Array

_STEP, _LIMIT = 1 / 64, 10.0


@functools.cache
def _erfc_table() -> tuple[Array, Array]:
    points = np.arange(0, _LIMIT + _STEP, _STEP)
    return np.array([math.erfc(p) for p in points]), 2 / math.sqrt(math.pi) * np.exp(-points * points)


def _erfc_parts(x: Array) -> tuple[Array, Array]:
    """erfc at the table point nearest |x|, and erf's rise from there, by a Taylor series good to 1e-9."""
    a = np.fmin(np.abs(x.astype(FLOAT64)), _LIMIT)
    index = np.rint(a / _STEP).astype(np.intp)
    p = index * _STEP
    h, pp = a - p, p * p
    series = 1 + h * (-p + h * ((2 * pp - 1) / 3 + h * (p * (3 - 2 * pp) / 6 + h * (4 * pp * (pp - 3) + 3) / 30)))
    tails, slopes = _erfc_table()
    return tails[index], np.where(np.isnan(x), np.nan, slopes[index] * h * series)


def erf(x: Array) -> Array:
    if x.dtype == FLOAT64:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), FLOAT64)
    tail, rise = _erfc_parts(x)
    return np.asarray(np.copysign(1 - tail + rise, x), x.dtype)


def erfc(x: Array) -> Array:
    if x.dtype == FLOAT64:
        return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x), FLOAT64)
    tail, rise = _erfc_parts(x)
    return np.asarray(np.where(x < 0, 2 - (tail - rise), tail - rise), x.dtype)
