"""Chooses a scale and a zero point by the error that they cause."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.hooks.scales import spanning

_BINS = 4096
_SHARES = np.geomspace(1 / 16, 1, 49)  # of an extreme, to try as the range's end
# Clipping pushes all its errors one way, and other inputs reach further than the calibration.
_CLIPPING_WEIGHT = 2
_ROOM = {1: 1.125, 2: 2.0}  # by the bytes of a code: how far past its extremes a range goes that must not clip


class Histogram:
    """Of one value over all calls. The bins span a power of two each way, which doubles as needed."""

    def __init__(self) -> None:
        self.low = self.high = 0.0
        self._reach, self._counts, self._rounded = 2.0**-40, np.zeros(_BINS), 0.0

    def add(self, x: Any, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)
        while max(-self.low, self.high) >= self._reach:
            self._reach, self._counts = 2 * self._reach, np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
        self._counts += torch.histc(x / self._reach, _BINS, -1, 1).numpy()
        self._rounded += int(torch.count_nonzero(x))  # zero has a code of its own

    def error(self, scales: Any, lows: Any, highs: Any) -> Any:
        """The sum of squared errors, for each candidate."""
        centers = (np.arange(_BINS) + 0.5 - _BINS / 2) * (2 * self._reach / _BINS)
        clipped = _beyond(centers, self._counts, highs) + _beyond(-centers[::-1], self._counts[::-1], -lows)
        return self._rounded * scales**2 / 12 + _CLIPPING_WEIGHT * clipped


def _beyond(centers: Any, counts: Any, ends: Any) -> Any:
    """For each end, the sum of (x - end) ** 2 over the numbers past it."""
    first = np.searchsorted(centers, ends + (centers[1] - centers[0]))
    count, total, squares = (np.append(np.cumsum((counts * centers**n)[::-1])[::-1], 0)[first] for n in range(3))
    return np.maximum(squares - 2 * ends * total + ends**2 * count, 0)


def choose(
    histograms: Sequence[Histogram], dtype: str, needs: QuantizationNeeds, *, whole: bool, exact: bool
) -> tuple[float, int]:
    """A `whole` range leaves room past the extremes. An `exact` one, for constants, ends at them."""
    low, high = min(h.low for h in histograms), max(h.high for h in histograms)
    width = np.dtype(dtype).itemsize
    if exact or whole or width > 1:
        room = 1 if exact else _ROOM[width]
        return _only(*spanning(np.array([room * low]), np.array([room * high]), dtype, needs))
    lows, highs = (ends.ravel() for ends in np.meshgrid(np.unique(low * _SHARES), np.unique(high * _SHARES)))
    scales, zero_points = spanning(lows, highs, dtype, needs)
    ends = [(end - zero_points) * scales for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)]
    best = np.argmin(sum(h.error(scales, *ends) for h in histograms))
    return _only(scales[best:], zero_points[best:])


def fixed(low: float, high: float, dtype: str, needs: QuantizationNeeds) -> tuple[float, int]:
    """As chips and TFLite have it, `high` lies one step past the last code: (0, 1) gives the scale 1 / 256."""
    return _only(*spanning(np.array([low], float), np.array([high], float), dtype, needs, past=1))


def _only(scales: Any, zero_points: Any) -> tuple[float, int]:
    return float(np.float32(scales[0])), int(zero_points[0])
