"""The scale and zero point that a backend's QuantizationNeeds allow for a range."""

from typing import Any

import numpy as np

from delegate_sdk.hooks.answers import QuantizationNeeds

_LEAST_SCALE = 2.0**-20  # not zero in float16, in which some chips hold scales


def spanning(lows: Any, highs: Any, dtype: str, needs: QuantizationNeeds, past: int = 0) -> tuple[Any, Any]:
    """For numbers or arrays. `highs` lie `past` steps beyond the last code."""
    first, last = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    middle, symmetric = (first + last + 1) // 2, needs.symmetric_activations or dtype == "int16"
    scales = np.maximum(-lows, highs) / (last + past - middle) if symmetric else (highs - lows) / (last + past - first)
    scales = np.maximum(scales, _LEAST_SCALE / (256 if dtype == "int16" else 1))
    if needs.power_of_two_scales:
        scales = 2 ** np.ceil(np.log2(scales))
    return scales, np.full_like(scales, middle) if symmetric else np.clip(first - np.rint(lows / scales), first, last)
