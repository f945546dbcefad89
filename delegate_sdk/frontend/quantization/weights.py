"""Rounds weights to symmetric codes, and puts the op that dequantizes them into the graph."""

from typing import Any

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.layers import arguments
from delegate_sdk.frontend.quantization.rounding import RANGES

_LEAST_SCALE = 2.0**-100  # a block of zeros borrows the largest scale instead, which suits any chip


def weight_of(draft: Draft, layer: Any) -> tuple[Any, Any]:
    """The layer's weight as the model stores it, and a key that tied weights share."""
    weight = draft.stored(arguments(layer)["weight"])
    return weight, _key(weight)


def _key(weight: Any) -> tuple[Any, ...]:
    return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def check_finite(weight: Any, layer: Any) -> None:
    if not (weight.amin().isfinite() and weight.amax().isfinite()):  # these copy nothing, and pass a NaN on
        raise DelegateError(f"the weight of {layer.name} is not finite; name its layer in skip")


def replace_weight(draft: Draft, layer: Any, dequantize: tuple[Any, ...]) -> None:
    draft.set_argument(layer, "weight", draft.call(layer, *dequantize))


def stored_in_groups(draft: Draft, codes: Any, scales: Any, bits: int) -> tuple[Any, ...]:
    """The op that gives a weight from its codes and the scales of each row's groups, and its arguments."""
    block = [size // count for size, count in zip(codes.shape, scales.shape, strict=True)]
    codes, scales = draft.add_buffer("codes", codes), draft.add_buffer("scales", scales)
    return torch.ops.torchao.dequantize_affine.default, codes, block, scales, None, torch.int8, *RANGES[bits]


class Weights:
    """Each weight is stored once for all the layers that quantize it alike."""

    def __init__(
        self, draft: Draft, bits: int, per_channel: bool, group_size: int, powers_of_two: bool = False
    ) -> None:
        self._draft, self._bits, self._per_channel, self._group_size = draft, bits, per_channel, group_size
        self._powers_of_two = powers_of_two
        self._known: dict[Any, Any] = {}

    def quantize(self, layer: Any, kind: str) -> None:
        rounded = self.rounded(layer, weight_of(self._draft, layer)[0], int(kind == "conv_transpose"))
        self._draft.set_argument(layer, "weight", rounded)

    def rounded(self, layer: Any, weight: Any, axis: int = 0, stacked: bool = False) -> Any:
        """A node before `layer` that gives the rounded weight. A `stacked` one is several matrices."""
        if (key := (_key(weight), axis, stacked)) not in self._known:
            check_finite(weight, layer)
            self._known[key] = self._stored(weight, axis, stacked)
        return self._draft.call(layer, *self._known[key])

    def _stored(self, weight: Any, axis: int, stacked: bool) -> tuple[Any, ...]:
        """The op that gives the rounded weight, and its arguments."""
        rows = weight.transpose(0, axis)
        width = rows.shape[-1] if stacked else rows[0].numel()
        if self._bits == 4:
            block = width if width % self._group_size else self._group_size
        else:
            block = width if self._per_channel else weight.numel()
        scale = self.scales(blocks := rows.reshape(-1, block))
        rounded = (blocks / scale[:, None]).round_().clamp_(*RANGES[self._bits]).to(torch.int8)
        rounded = rounded.reshape(rows.shape).transpose(0, axis).contiguous()
        if self._bits == 4 or (stacked and self._per_channel):
            return stored_in_groups(self._draft, rounded, scale.reshape(*weight.shape[:-1], -1), self._bits)
        return self.stored_bytes(rounded, scale, axis)

    def scales(self, blocks: Any) -> Any:
        """One for each row."""
        low, high = RANGES[self._bits]
        scale = torch.maximum(blocks.amax(1).float() / high, blocks.amin(1).float() / low)
        scale = torch.where(scale > _LEAST_SCALE, scale, scale.max().clamp(min=_LEAST_SCALE))
        return scale.log2().ceil().exp2() if self._powers_of_two else scale

    def stored_bytes(self, codes: Any, scale: Any, axis: int = 0) -> tuple[Any, ...]:
        add, decomposed, limits = self._draft.add_buffer, torch.ops.quantized_decomposed, (*RANGES[8], torch.int8)
        if self._per_channel:
            operands = add("codes", codes), add("scales", scale), None, axis
            return decomposed.dequantize_per_channel.default, *operands, *limits
        return decomposed.dequantize_per_tensor.default, add("codes", codes), scale.item(), 0, *limits
