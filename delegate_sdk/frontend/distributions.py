"""Distributions in terms of uniform and normal draws, written on torch tensors and traced like a decomposition.

Those that reject draws make a fixed number of attempts at once, and keep the first that passes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

# An attempt fails less than 5% of the time for gamma, and 30% for the counts; so all fail less than once in 10**15.
_GAMMA_ATTEMPTS, _COUNT_ATTEMPTS = 12, 30
_SMALL_MEAN, _SMALL_COUNTS = 10, 48  # with a smaller mean, a count is that large less than once in 10**17
_MOST_CATEGORIES = 1 << 24  # PyTorch's limit


def _uniform(*shape: Any) -> Any:
    """Neither 0 nor 1, so that its logarithm is finite and negative."""
    return torch.rand(shape, dtype=torch.float64).clamp_min(2.0**-54)


def _exponential(x: Any, rate: float = 1.0) -> Any:
    """Never 0, whose logarithm gumbel_softmax would take."""
    least = torch.finfo(x.dtype).smallest_normal * torch.finfo(x.dtype).eps if rate < math.inf else 0
    return (_uniform(*x.shape).log() / -rate).clamp_min(least).to(x.dtype)


def _geometric(x: Any, probability: float) -> Any:
    return (_uniform(*x.shape).log() / math.log1p(-probability)).ceil().to(x.dtype)


def _cauchy(x: Any, median: float = 0.0, width: float = 1.0) -> Any:
    return (median + width * (math.pi * (_uniform(*x.shape) - 0.5)).tan()).to(x.dtype)


def _log_normal(x: Any, mean: float = 1.0, deviation: float = 2.0) -> Any:
    normal = torch.randn(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return (mean + deviation * normal).exp().to(x.dtype)


def _multinomial(weights: Any, count: Any, replacement: bool = False) -> Any:
    weights, categories = weights.double(), weights.shape[-1]
    sums = weights.cumsum(-1)
    total = sums.select(-1, -1).unsqueeze(-1)
    valid = (weights >= 0).all() & ((total > 0) & (total < math.inf)).all()
    torch._assert_async(valid, "multinomial's probabilities are finite, not negative, and not all zero")
    is_single = isinstance(count, int) and count == 1
    if not replacement and not is_single:  # a race, in which each arrives at the rate of its weight
        return (weights / -_uniform(*weights.shape).log()).topk(count).indices
    targets = _uniform(*weights.shape[:-1], count) * total
    if is_single:
        return (sums <= targets).sum(-1, keepdim=True).clamp_max(categories - 1)
    passed = torch.zeros_like(targets, dtype=torch.int64)
    for bit in reversed(range((categories if isinstance(categories, int) else _MOST_CATEGORIES).bit_length())):
        further = (passed + (1 << bit)).clamp_max(categories)
        passed = torch.where(sums.gather(-1, further - 1) <= targets, further, passed)
    return passed.clamp_max(categories - 1)


def _first(attempts: Any, passed: Any) -> Any:
    return attempts.gather(0, passed.int().argmax(0, keepdim=True)).select(0, 0)


def _log_gamma_draw(shape: Any) -> Any:
    """Marsaglia and Tsang's method. A shape below 1 is raised by 1, and the draw scaled back."""
    shape = shape.double()
    d = torch.where(shape < 1, shape + 1, shape) - 1 / 3
    normal = torch.randn(_GAMMA_ATTEMPTS, *shape.shape, dtype=torch.float64)
    cube = (1 + normal * (9 * d).rsqrt()) ** 3
    passed = (cube > 0) & (_uniform(*normal.shape).log() < normal * normal / 2 + d * (1 - cube + cube.log()))
    return (d * _first(cube, passed)).log() + torch.where(shape < 1, _uniform(*shape.shape).log() / shape, 0)


def _gamma(shape: Any) -> Any:
    return _log_gamma_draw(shape).exp().to(shape.dtype).clamp_min(torch.finfo(shape.dtype).smallest_normal)


def _dirichlet(shape: Any) -> Any:
    limits = torch.finfo(shape.dtype)
    return _log_gamma_draw(shape).softmax(-1).to(shape.dtype).clamp(limits.smallest_normal, 1 - limits.eps / 2)


def _log_factorial(k: Any) -> Any:
    """Stirling's series, four further on, where it is good to 1e-8."""
    x = k + 5
    series = (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x
    return (x - 0.5) * x.log() - x + math.log(2 * math.pi) / 2 + series - ((k + 1) * (k + 2) * (k + 3) * (k + 4)).log()


def _count(mean: Any, log_chance: Callable[[Any], Any], a: Any, b: Any, center: Any, log_height: Any) -> Any:
    """By inversion for a small mean, and else by Hörmann's transformed rejection, whose hat the last four describe."""
    counts = torch.arange(_SMALL_COUNTS, dtype=torch.float64).reshape(-1, *[1] * mean.dim())
    sums = log_chance(counts).exp().cumsum(0)
    small = (sums < _uniform(*mean.shape) * sums.select(0, -1)).sum(0)
    u = _uniform(_COUNT_ATTEMPTS, *mean.shape) - 0.5
    margin = 0.5 - u.abs()
    attempts = ((2 * a / margin + b) * u + center).floor()
    level = (_uniform(*u.shape) / (a / (margin * margin) + b)).log() + log_height
    large = _first(attempts, (attempts >= 0) & (level <= log_chance(attempts)))
    return torch.where(mean < _SMALL_MEAN, torch.where(mean > 0, small, 0), large)


def _poisson(rates: Any) -> Any:
    torch._assert_async((rates >= 0).all(), "poisson's rates are not negative")
    mean = rates.double()
    b = 0.931 + 2.53 * mean.sqrt()
    hat = -0.059 + 0.02483 * b, b, mean + 0.43, (1.1239 + 1.1328 / (b - 3.4)).log()
    return _count(mean, lambda k: k * mean.log() - mean - _log_factorial(k), *hat).to(rates.dtype)


def _binomial(trials: Any, probability: Any) -> Any:
    n, given = torch.broadcast_tensors(trials.double().clamp_min(0), probability.double().clamp(0, 1))
    p = torch.minimum(given, 1 - given)

    def log_chance(k: Any) -> Any:
        ways = _log_factorial(n) - _log_factorial(k) - _log_factorial(n - k)
        return torch.where(k <= n, ways + k * p.log() + (n - k) * (-p).log1p(), -math.inf)

    deviation = (n * p * (1 - p)).sqrt()
    b = 1.15 + 2.53 * deviation
    height = ((2.83 + 5.1 / b) * deviation).log() + log_chance(((n + 1) * p).floor())
    count = _count(n * p, log_chance, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, height)
    return torch.where(given.isnan(), given, torch.where(given > 0.5, n - count, count)).to(trials.dtype)


DISTRIBUTIONS: dict[str, Callable[..., Any]] = {
    "aten::exponential": _exponential,
    "aten::geometric": _geometric,
    "aten::cauchy": _cauchy,
    "aten::log_normal": _log_normal,
    "aten::multinomial": _multinomial,
    "aten::_standard_gamma": _gamma,
    "aten::_sample_dirichlet": _dirichlet,
    "aten::poisson": _poisson,
    "aten::binomial": _binomial,
}
