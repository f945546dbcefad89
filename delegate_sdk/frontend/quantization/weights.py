"""Rounds weights to symmetric codes, and puts the op that dequantizes them into the graph."""

from typing import Any

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.layers import arguments

_RANGES = {8: (-127, 127), 4: (-8, 7)}
_LEAST_SCALE = 2.0**-100  # a block of zeros borrows the largest scale instead, which suits any chip


class Weights:
    """Each weight is stored once for all the layers that quantize it alike."""

    def __init__(self, draft: Draft, bits: int, per_channel: bool, group_size: int) -> None:
        self._draft, self._bits, self._per_channel, self._group_size = draft, bits, per_channel, group_size
        self._known: dict[Any, Any] = {}

    def quantize(self, layer: Any, kind: str) -> None:
        given = arguments(layer)
        weight, axis = self._draft.constant(given["weight"]), int(kind == "conv_transpose")
        key = (weight.data_ptr(), weight.shape, weight.stride(), axis)
        if key not in self._known:
            if not torch.isfinite(weight).all():
                raise DelegateError(f"the weight of {layer.name} is not finite; name its layer in skip")
            self._known[key] = self._stored(weight, axis)
        layer.update_arg(list(given).index("weight"), self._draft.call(layer, *self._known[key]))

    def _stored(self, weight: Any, axis: int) -> tuple[Any, ...]:
        """The op that gives the rounded weight, and its arguments."""
        (low, high), add = _RANGES[self._bits], self._draft.add_buffer
        rows = weight.transpose(0, axis)
        width = rows[0].numel()
        if self._bits == 4:
            block = width if width % self._group_size else self._group_size
        else:
            block = width if self._per_channel else weight.numel()
        blocks = rows.reshape(-1, block)
        scale = torch.maximum(blocks.amax(1) / high, blocks.amin(1) / low)
        scale = torch.where(scale > _LEAST_SCALE, scale, scale.max().clamp(min=_LEAST_SCALE))
        rounded = (blocks / scale[:, None]).round_().clamp_(low, high).to(torch.int8)
        codes = add("codes", rounded.reshape(rows.shape).transpose(0, axis).contiguous())
        decomposed = torch.ops.quantized_decomposed
        if self._bits == 4:
            scales = add("scales", scale.reshape(len(weight), -1))
            return torch.ops.torchao.dequantize_affine.default, codes, [1, block], scales, None, torch.int8, low, high
        if self._per_channel:
            return (
                decomposed.dequantize_per_channel.default,
                codes,
                add("scales", scale),
                None,
                axis,
                low,
                high,
                torch.int8,
            )
        return decomposed.dequantize_per_tensor.default, codes, scale.item(), 0, low, high, torch.int8
