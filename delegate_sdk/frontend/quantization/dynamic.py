"""Rounds the inputs of linear layers at run time, with scales that each call chooses."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.rounding import group_width

aten, torchao = torch.ops.aten, torch.ops.torchao


def quantize_inputs(draft: Draft, layers: Iterable[Any], group_size: int | None) -> None:
    """A scale for each row, or for each of its groups, so that a row's result does not depend on its batch."""
    rounded = {}
    for layer in layers:
        if (x := layer.args[0]) not in rounded:
            rounded[x] = rounded_rows(draft, layer, x, int(layer.args[1].meta["val"].shape[1]), group_size)
        layer.update_arg(0, rounded[x])


def rounded_rows(draft: Draft, layer: Any, x: Any, width: int, group_size: int | None = None, bits: int = 8) -> Any:
    group = group_width(width, group_size or width)
    if any(isinstance(size, int) and size == 0 for size in x.meta["val"].shape):
        return x  # nothing to round, and torchao fails on it
    if group == 1:
        return x  # a scale for each number would lose nothing, and torchao takes such a block for the whole tensor
    if not group_size:
        return _rounded(draft, layer, x, width, False, bits)
    groups = draft.call(layer, aten.unflatten.int, x, -1, [width // group, group])
    return draft.call(layer, aten.flatten.using_ints, _rounded(draft, layer, groups, group, True, bits), -2)


def _rounded(draft: Draft, layer: Any, x: Any, width: int, symmetric: bool, bits: int) -> Any:
    block = [*[1] * (x.meta["val"].ndim - 1), width]
    top = 2 ** (bits - 1) - 1
    mapping, limits = (
        ("SYMMETRIC", (torch.int8, -top, top)) if symmetric else ("ASYMMETRIC", (torch.int8, -top - 1, top))
    )
    # A symmetric zero point is a float by default, and quantizing with one lowers to eight ops instead of one.
    options = {"zero_point_dtype": torch.int32} if symmetric else {}
    # The results are described here, since torchao cannot trace a number of rows that depends on the data.
    like = x.meta["val"]
    rows = like.new_empty(like.shape[:-1]), like.new_empty(like.shape[:-1], dtype=torch.int32)
    chosen = draft.call_giving(
        rows, layer, torchao.choose_qparams_affine.default, x, mapping, block, *limits, **options
    )
    scale, zero_point = (draft.call(layer, operator.getitem, chosen, index) for index in (0, 1))
    codes, floats = (like.new_empty(like.shape, dtype=dtype) for dtype in (torch.int8, torch.float32))
    rounded = draft.call_giving(codes, layer, torchao.quantize_affine.default, x, block, scale, zero_point, *limits)
    operands = rounded, block, scale, None if symmetric else zero_point, *limits
    return draft.call_giving(floats, layer, torchao.dequantize_affine.default, *operands)
