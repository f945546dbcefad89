"""Rounds a matrix to codes with a scale for each group of columns, a block of rows at a time."""

from typing import Any

import torch

RANGES = {8: (-127, 127), 4: (-8, 7)}
# Where a group's largest weight may land before rounding. The scale takes the sign that puts it there, so most
# candidates use -8, which has no positive twin.
_LANDINGS = {8: (127.0, 126.0, 125.0), 4: (-8.0, -9.2, -8.8, -8.4, -7.6, -7.2, -6.8, 7.4, 6.9)}
_BLOCK = 2**16  # weights, so that each pass over them runs in the processor's cache
_FLOAT16_STEP = 2.0**-24  # between its smallest numbers


def group_width(width: int, group_size: int) -> int:
    return width if width % group_size else group_size


def search_scales(weight: Any, bits: int, group: int, importance: Any = None) -> Any:
    """The scales [rows, groups] of least squared error, in which each column counts by its `importance`."""
    low, high = RANGES[bits]
    importance = torch.ones(weight.shape[1]) if importance is None else importance / importance.max()
    counts = importance.float().view(-1, group).t().contiguous()[:, :, None]
    scales = torch.empty(len(weight), weight.shape[1] // group, dtype=torch.float32)
    for rows, found in zip(_blocks(weight), _blocks(scales, weight), strict=True):
        # As [column of a group, group, row], a sum over each group adds whole vectors.
        x = rows.float().unflatten(1, (-1, group)).permute(2, 1, 0).contiguous()
        most, least = x.amax(0), x.amin(0)
        peak = torch.where(most > -least, most, least)
        x = x / torch.where(peak == 0, 1, peak)  # so that no square overflows or vanishes
        weighted, best, scale = x * counts, torch.zeros_like(peak), torch.zeros_like(peak)
        for landing in _LANDINGS[bits]:
            codes = (x * landing).round_().clamp_(low, high)
            overlap, energy = (codes * weighted).sum(0), codes.square_().mul_(counts).sum(0)
            fitted = overlap / energy  # by least squares, which takes overlap * fitted off the error
            gain = overlap * fitted
            scale, best = torch.where(gain > best, fitted, scale), torch.fmax(gain, best)
        found.copy_((scale * peak).t())
    return _narrowed(scales)


def _narrowed(scales: Any) -> Any:
    """Scales that are not zero, in float16 unless the largest would overflow it or keep fewer than 5 bits."""
    sizes = scales.abs()
    largest = float(sizes.max())
    if largest > torch.finfo(torch.float16).max or 0 < largest < 16 * _FLOAT16_STEP:
        return sizes.clamp_(min=torch.finfo(torch.float32).tiny).copysign_(scales)
    # Small scales have few bits. Rounding one down would clip its group's largest weight.
    return sizes.div_(_FLOAT16_STEP).ceil_().clamp_(min=1).mul_(_FLOAT16_STEP).copysign_(scales).half()


def nearest_codes(weight: Any, scales: Any, bits: int) -> Any:
    codes = torch.empty(weight.shape, dtype=torch.int8)
    for rows, steps, found in zip(_blocks(weight), _blocks(scales, weight), _blocks(codes), strict=True):
        groups = rows.float().unflatten(1, (steps.shape[1], -1)) / steps.float()[:, :, None]
        found.copy_(groups.round_().clamp_(*RANGES[bits]).flatten(1))
    return codes


def _blocks(matrix: Any, weight: Any = None) -> Any:
    return matrix.split(max(1, _BLOCK // (matrix if weight is None else weight).shape[1]))
