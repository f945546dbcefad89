"""Measures a quantized model against the float one, and raises layers' precision until it is close enough."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.calibration import Calls, Runner
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.schemes import FLOAT
from delegate_sdk.progress import counted

_RANKING_CALLS = 4  # each layer is tried alone on these, and the search itself uses all
_MOST_RETRIED = 8  # raised layers that are each tried lower again


class Recipe(Protocol):
    layers: list[str]

    def build(self, raised: Mapping[str, str], quick: bool = False) -> Draft: ...


class Attempt(NamedTuple):
    draft: Draft
    raised: dict[str, str]
    snr: list[float]

    @property
    def worst(self) -> float:
        return min(self.snr)


def signal_to_noise(exact: Draft, quantized: Draft, calls: Iterable[Sequence[Any]]) -> list[float]:
    """In decibels, for each float output, over all the calls."""
    runners = Runner(exact), Runner(quantized)
    return _decibels(tuple(runner.run(leaves) for runner in runners) for leaves in calls)


def _decibels(results: Iterable[Sequence[Sequence[Any]]]) -> list[float]:
    powers: dict[int, Any] = collections.defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for wanted, got in results:
        for index, (x, y) in enumerate(zip(wanted, got, strict=True)):
            if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()):
                y = y if y.shape == x.shape else torch.zeros_like(x)  # a size from data has changed
                x, y = x[x.isfinite()], y[x.isfinite()]
                powers[index] += torch.stack([part.abs().double().square().sum() for part in (x, x - y)])
    ratios = [
        torch.where(noise == 0, math.inf, signal / noise).nan_to_num(0, math.inf) for signal, noise in powers.values()
    ]
    return [float(10 * ratio.log10()) for ratio in ratios]


def reach(exact: Draft, recipe: Recipe, calls: Calls, ladder: Sequence[str], decibels: float) -> Attempt:
    """The attempt that raises the fewest layers, each by as little as will do; or else the best that there is.

    `ladder` has the precisions above the scheme's own, in order.
    """

    def attempt(raised: dict[str, str]) -> Attempt:
        draft = recipe.build(raised)
        return Attempt(draft, raised, signal_to_noise(exact, draft, calls.shown("Measuring the error")))

    best = attempt({})
    if not best.snr:
        raise DelegateError("min_snr needs a float output to measure; have the model return its scores too")
    if best.worst >= decibels or not ladder:
        return best
    top = attempt(dict.fromkeys(recipe.layers, ladder[-1]))
    if top.worst < decibels:
        return max(best, top, key=lambda tried: tried.worst)
    best = top

    def will_do(raised: dict[str, str]) -> bool:
        nonlocal best
        if (tried := attempt(raised)).worst >= decibels:
            best = tried
        return best is tried

    order = _by_harm(exact, recipe, calls)
    bisect.bisect(range(1, len(order)), False, key=lambda count: will_do(dict.fromkeys(order[:count], ladder[-1])))
    chosen = [name for name in reversed(order) if name in best.raised]
    for name in chosen[1:_MOST_RETRIED]:  # the bisection has tried without the first
        will_do({other: level for other, level in best.raised.items() if other != name})
    for lower in reversed(ladder[:-1]):
        if not will_do(dict.fromkeys(best.raised, lower)) and len(best.raised) > 1:
            for name in [name for name in chosen if name in best.raised][:_MOST_RETRIED]:
                will_do(best.raised | {name: lower})
    return best


def _by_harm(exact: Draft, recipe: Recipe, calls: Calls) -> list[str]:
    """The layers, from the one whose rounding alone moves the outputs most."""
    given = list(itertools.islice(calls, _RANKING_CALLS))
    wanted, snr = list(map(Runner(exact).run, given)), {}
    for name in counted("Trying each layer", recipe.layers, len(recipe.layers)):
        alone = recipe.build({other: FLOAT for other in recipe.layers if other != name}, quick=True)
        snr[name] = min(_decibels(zip(wanted, map(Runner(alone).run, given), strict=True)))
    return sorted(snr, key=snr.__getitem__)
