"""Rounds a layer's columns in turn, each making up for the error of those before it: the method of GPTQ."""

from typing import Any

import torch

from delegate_sdk.frontend.quantization.rounding import RANGES, search_scales

_BLOCK = 2**21  # weights at a time
_BATCH = 64  # columns whose errors reach the rest in one matrix product
# Other inputs do not have all the correlations of the calibration. These enlarge the diagonal of the moments, which
# moves the result toward plain rounding.
_OWN_SHARE = 0.25  # of each entry. On SmolLM2 it takes a tenth to a third off the divergence on other text
_DAMPING = 0.01  # of the mean entry, for columns that are hardly used
_DOUBT = 0.1  # of the mean entry, where there are as many rows as columns; more for fewer rows


def round_compensating(weight: Any, bits: int, group: int, moments: Any, count: int) -> tuple[Any, Any]:
    """Codes and scales that keep `x @ weight.T` close, where `moments` is `x.T @ x` over `count` typical rows."""
    moments = damped(moments, count, _OWN_SHARE)
    scales = search_scales(weight, bits, group, moments.diagonal())
    return compensated_codes(weight, scales, bits, moments), scales


def damped(moments: Any, count: int, own_share: float) -> Any:
    moments = moments.double() / moments.diagonal().double().mean()
    moments.diagonal().mul_(1 + own_share).add_(_DAMPING + _DOUBT * len(moments) / count)
    return moments


def compensated_codes(weight: Any, scales: Any, bits: int, moments: Any) -> Any:
    """For `scales` as [rows, groups], and `damped` moments."""
    width = weight.shape[1]
    group = width // scales.shape[1]
    # Columns are rounded from the last to the first, so those that matter most have the most left to correct them.
    order = moments.diagonal().argsort(stable=True)
    factor = torch.linalg.cholesky(moments[order[:, None], order])
    feedback = factor.div_(factor.diagonal().clone()).t().float().contiguous()
    codes, height = torch.empty(weight.shape, dtype=torch.int8), max(1, _BLOCK // width)
    for rows, steps, found in zip(weight.split(height), scales.split(height), codes.split(height), strict=True):
        columns, steps = rows.t()[order].float().contiguous(), steps.t()[order // group].float().contiguous()
        found[:, order] = _round_columns(columns, steps, feedback, bits).t().to(torch.int8)
    return codes


def _round_columns(columns: Any, steps: Any, feedback: Any, bits: int) -> Any:
    """Column j aims at its weights plus feedback[j, i] times the error of each column i > j.

    With moments = L @ L.T, the output's error is the norm of errors @ L, and that aim cancels its entry j.
    """
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    for end in range(len(columns), 0, -_BATCH):
        start = max(0, end - _BATCH)
        aims = torch.addmm(columns[start:end], feedback[start:end, end:], errors[end:])
        for j in reversed(range(start, end)):
            aim = aims[j - start].addmv_(errors[j + 1 : end].t(), feedback[j, j + 1 : end])
            code = torch.clamp(aim.div_(steps[j]).round_(), *RANGES[bits], out=codes[j])
            torch.addcmul(columns[j], code, steps[j], value=-1, out=errors[j])
    return codes
