"""Chooses the next token from logits."""

import math
from collections.abc import Callable
from numbers import Integral, Real

import numpy as np

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.ir import Array


def sampler(temperature: float, top_p: float, seed: int | None) -> Callable[[Array], int]:
    if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
        raise InputError(f"the temperature must be 0, for the likeliest token, or more, not {temperature!r}")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise InputError(f"top-p must be more than 0 and at most 1, not {top_p!r}")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"the seed must be an integer, 0 or more, not {seed!r}")
    if top_p < 1 and not temperature:
        raise InputError("top-p has no effect at a temperature of 0; give a temperature, such as 0.7")
    generator = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        best = int(logits.argmax())  # a NaN, if there is one
        if not math.isfinite(logits[best]):
            raise DelegateError("the model's logits are not finite; lower it again with a wider cache dtype or scheme")
        if not temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / temperature)
        tokens = _nucleus(weights, top_p) if top_p < 1 else np.arange(len(weights))
        totals = weights[tokens].cumsum()
        return int(tokens[totals.searchsorted(generator.random() * totals[-1], "right")])

    return choose


def _nucleus(weights: Array, top_p: float) -> Array:
    """The fewest tokens that together have `top_p` of the weight."""
    total = weights.sum()
    # Lighter tokens cannot add up to the rest, so they are out, and need no sorting.
    tokens = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: weights[tokens].cumsum().searchsorted(top_p * total) + 1]
