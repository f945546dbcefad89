"""Tells whether two sets of independent draws come from one distribution. Draws that do fail once in a million."""

import numpy as np

RISK = 1e-7  # for each of the few checks
STRAYS = 25  # that many of the most extreme draws all come from one set with a chance of 2**-25


def ranks(values, tolerance):
    """Each value's rank in its column, where values that differ only by rounding share one."""
    order = np.argsort(values, 0)
    ordered = np.take_along_axis(values, order, 0)
    steps = ~np.isclose(ordered[1:], ordered[:-1], tolerance, tolerance / 10, equal_nan=True)
    places = np.where(steps, np.arange(1, len(values))[:, None], 0)
    result = np.empty(values.shape)
    np.put_along_axis(result, order, np.maximum.accumulate(np.pad(places, ((1, 0), (0, 0))), 0), 0)
    return result


def assert_same_columns(pooled, what):
    """Kolmogorov and Smirnov's test of the first half of the rows against the second, for each column."""
    count, order = len(pooled) // 2, np.argsort(pooled, 0)
    lead = np.cumsum(np.where(order < count, 1, -1), 0)[:-1]
    distance = np.abs(lead * (np.diff(np.take_along_axis(pooled, order, 0), axis=0) != 0)).max() / count
    limit = np.sqrt(np.log(2 * pooled.shape[1] / RISK) / count)
    assert distance <= limit, f"the distributions of {what} differ by {distance:.2f}, and chance explains {limit:.2f}"


def assert_same_distribution(ours, theirs, tolerance=0):
    """Both have one draw in each row. A draw's elements may depend on each other."""
    count, pooled = len(ours), np.concatenate([ours, theirs])
    if not pooled.size:
        return
    pooled = np.stack([pooled.real, pooled.imag], -1) if pooled.dtype.kind == "c" else pooled
    pooled = pooled.astype(np.float64).reshape(2 * count, -1)
    for name, holds in {"finite": np.isfinite(pooled), "whole": pooled == np.round(pooled)}.items():
        assert not holds[count:].all() or (~holds[:count].all(1)).sum() < STRAYS, f"some numbers are not {name}"
    places = ranks(pooled, tolerance)
    assert_same_columns(places, "an element")
    # Summaries of a whole draw show a shift too small to see in one element, and elements that move together.
    centered = (places - places.mean(0)) / count
    neighbours = centered * np.roll(centered, 1, 1)
    summaries = [centered.mean(1), (centered**2).mean(1), neighbours.mean(1), pooled.min(1), pooled.max(1)]
    assert_same_columns(ranks(np.stack(summaries, 1), max(tolerance, 1e-9)), "a draw's mean, spread, order or range")
