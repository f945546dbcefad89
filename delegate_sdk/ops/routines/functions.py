"""Special functions, in float64."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from delegate_sdk.ir.types import FLOAT64, Array
from delegate_sdk.ops.special import erfc

__all__ = [
    "bessel_i", "erfcx", "erfinv", "frexp", "igamma", "lgamma", "log_ndtr", "ndtri", "nextafter", "polygamma",
    "polynomial", "zeta",
]  # fmt: skip

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # terms summed one by one, after which the asymptotic series reach float64's precision


def _wide(x: Any) -> Array:
    return np.asarray(x, FLOAT64)


def _each(function: Callable[..., float], *operands: Any) -> Array:
    return _wide(np.frompyfunc(function, len(operands), 1)(*map(_wide, operands)))


def _is_pole(x: Any) -> Any:
    return (x <= 0) & (x == np.floor(x))


def lgamma(x: Array) -> Any:
    return _each(lambda v: math.inf if _is_pole(v) or v > 1e305 else math.lgamma(v), x)


def zeta(s: Any, q: Any) -> Any:
    """Hurwitz's, by the Euler-Maclaurin formula."""
    s, q = np.broadcast_arrays(_wide(s), _wide(q))
    mirrored = (q < 0) & (s == np.floor(s))  # the terms below zero are themselves a difference of two zetas
    below = np.where(mirrored, np.ceil(-q), 0)
    total = _zeta(s, q + below) + np.where(mirrored, (-1) ** s * (_zeta(s, 1 - q - below) - _zeta(s, 1 - q)), 0)
    return np.select([s == 1, s < 1, _is_pole(q), (q < 0) & ~mirrored], [np.inf, np.nan, np.inf, np.nan], total)


def _zeta(s: Array, q: Array) -> Any:
    w = q + _SHIFT
    total = sum((q + k) ** -s for k in range(_SHIFT)) + w ** (1 - s) / (s - 1) + w**-s / 2
    term = s * w ** (-s - 1) / 2
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total = total + bernoulli * term
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (w * w * (2 * k + 1) * (2 * k + 2))
    return total


def polygamma(x: Array, order: int) -> Any:
    if order:
        return (-1) ** (order + 1) * float(math.factorial(order)) * zeta(order + 1, x)
    x = _wide(x)
    positive = np.where(x < 0, 1 - x, x)
    w = positive + _SHIFT
    result = np.log(w) - 0.5 / w - sum(1 / (positive + k) for k in range(_SHIFT))
    result = result - sum(bernoulli / (2 * k * w ** (2 * k)) for k, bernoulli in enumerate(_BERNOULLI, 1))
    return np.where(x < 0, np.where(_is_pole(x), np.nan, result - np.pi / np.tan(np.pi * np.fmod(x, 1))), result)


def _gamma_tails(a: float, x: float) -> tuple[float, float]:
    if not (a >= 0 and x >= 0) or a == x == 0 or a == x == math.inf:
        return math.nan, math.nan
    if a in (0, math.inf) or x in (0, math.inf):
        return float(x > a), float(x < a)
    front, steps = math.exp(a * math.log(x) - x - math.lgamma(a)), 200 + int(10 * math.sqrt(min(a, 1e10)))
    if x < a + 1:
        lower = front / a * (1 + float(np.cumprod(x / (a + np.arange(1, steps))).sum()))
        return lower, 1 - lower
    fraction = 0.0  # Legendre's continued fraction, from its far end
    for k in range(steps, 0, -1):
        fraction = k * (a - k) / (x + 2 * k + 1 - a + fraction)
    upper = front / (x + 1 - a + fraction)
    return 1 - upper, upper


def igamma(a: Array, x: Array, upper: bool) -> Any:
    return _each(lambda *pair: _gamma_tails(*pair)[upper], a, x)


def ndtri(p: Array) -> Any:
    inverse, ends = NormalDist().inv_cdf, {0: -math.inf, 1: math.inf}
    return _each(lambda v: inverse(v) if 0 < v < 1 else ends.get(v, math.nan), p)


def erfinv(x: Array) -> Any:
    x = _wide(x)
    series = math.sqrt(math.pi) / 2 * x * (1 + math.pi / 12 * x * x)  # near 0, where 1 - |x| loses x's digits
    return np.where(np.abs(x) < 1e-4, series, np.copysign(ndtri((1 - np.abs(x)) / 2), x) / math.sqrt(2))


def erfcx(x: Array) -> Any:
    x = _wide(x)
    series = 1 + sum(math.prod(range(1, 2 * k, 2)) / (-2 * x * x) ** k for k in range(1, 8))
    return np.where(x < 25, np.exp(x * x) * erfc(x), series / (x * math.sqrt(math.pi)))


def log_ndtr(x: Array) -> Any:
    t = _wide(x) / math.sqrt(2)
    return np.where(t < -1, np.log(erfcx(-t) / 2) - t * t, np.log1p(-erfc(t) / 2))


def bessel_i(x: Array, order: int, scaled: bool) -> Any:
    """Of order 0 or 1; if `scaled`, times exp(-|x|)."""
    a = np.abs(_wide(x))
    near = term = (a / 2) ** order
    for k in range(1, 60):
        term = term * a * a / (4 * k * (k + order))
        near = near + term
    far = term = 1 / np.sqrt(2 * np.pi * a)
    for k in range(1, 20):
        term = term * ((2 * k - 1) ** 2 - 4 * order) / (8 * k * a)
        far = far + term
    result = np.where(a < 25, near * np.exp(-a), far) * np.sign(_wide(x)) ** order
    return result if scaled else result * np.exp(a)


# family: (degree 1, degree k + 1 from degrees k and k - 1); degree 0 is 1
_RECURRENCES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "chebyshev_t": (lambda x: x, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_u": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_v": (lambda x: 2 * x - 1, lambda x, k, p, q: 2 * x * p - q),
    "chebyshev_w": (lambda x: 2 * x + 1, lambda x, k, p, q: 2 * x * p - q),
    "hermite_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    "hermite_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}


def polynomial(x: Any, degree: Any, family: str) -> Any:
    x, degree = np.broadcast_arrays(_wide(x), np.asarray(degree).astype(np.int64))
    x = 2 * x - 1 if family.startswith("shifted_") else x
    first, step = _RECURRENCES[family.removeprefix("shifted_")]
    result, previous, current = _wide(degree == 0), 1, first(x)
    for k in range(1, degree.max() + 1):
        result = np.where(degree == k, current, result)
        previous, current = current, step(x, k, current, previous)
    return result


def frexp(x: Array) -> Any:
    return np.frexp(x)


def nextafter(x: Array, toward: Array, dtype: Any) -> Any:
    return np.nextafter(x.astype(dtype), toward.astype(dtype))
