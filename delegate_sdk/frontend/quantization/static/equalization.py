"""Evens out the ranges of a value's channels, and moves the difference into the weights around it.

Between two layers this is cross-layer equalization, and after a norm it is SmoothQuant. How far to go is decided for
each group, by the rounding noise that its readers would then give.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.layers import arguments, is_transposed
from delegate_sdk.frontend.quantization.schemes import Scheme
from delegate_sdk.frontend.quantization.static.channels import Group
from delegate_sdk.frontend.quantization.static.measuring import ChannelSizes, Sizes
from delegate_sdk.frontend.quantization.static.steps import Placement
from delegate_sdk.ir import equalized

_POWERS = [(a, w) for a in (0.25, 0.5, 0.75, 1) for w in (0, 0.25, 0.5)]  # of the activations' and the weights' ranges
_QUIETEST = 1 / 16  # of the mean range: a channel that the calibration hardly woke may be louder on other inputs
_HALVES = (0, 1, (slice(None), 0), (slice(None), 1))
_WORTH_AN_OP = 0.8  # of the noise, at most, for a multiplication to be added


def equalize(draft: Draft, groups: Sequence[Group], sizes: Sizes, placement: Placement, scheme: Scheme) -> None:
    steps = placement.steps(draft)
    made = {step.last for step in steps if step.gives_codes}
    rounded = {step.last for step in steps if step.gives_codes and not step.keeps_scale}
    rounded |= {x for step in steps for x in step.operands} - made
    equalizer, floats = _Equalizer(draft, sizes, scheme), placement.float_parts(draft)
    for group in groups:
        if any(placement.op(x) in scheme.needs.output_ranges for x in group.values) and group.writers:
            continue  # a fixed range suits the values as they are
        reader = group.readers[0]
        # With no layer to do the dividing, it takes a multiplication, which is only cheap among float ops.
        if group.writers or ({reader, reader.args[0]} <= floats and made.isdisjoint(group.values)):
            equalizer.equalize(group, rounded)
    draft.drop_unused()


def _blocks(layer: Any, weight: Any) -> Any:
    """A view of the weight as [groups, outputs, inputs, taps]."""
    blocks = weight.view(arguments(layer).get("groups", 1), -1, weight.shape[1], weight[0, 0].numel())
    return blocks.transpose(1, 2) if is_transposed(layer) else blocks


class _Matrix:
    """What the noise of a layer depends on: for each output and input, the largest tap and the sum of squares."""

    def __init__(self, draft: Draft, layer: Any) -> None:
        blocks = _blocks(layer, draft.stored(arguments(layer)["weight"]).float().contiguous())
        self.sizes, self.squares, self.taps = (
            blocks.abs().amax(3),
            blocks.square().sum((1, 3)).flatten(),
            blocks.shape[3],
        )
        self.rows, self.columns = self.sizes.amax(2).flatten(), self.sizes.amax(1).flatten()

    def noise(self, scales: Any, energy: Any, in_input: Any, per_channel: bool) -> Any:
        """As a share of the result's power, if a scaled channel of the input has the noise `in_input`."""
        by_group = (len(self.sizes), 1, -1)
        steps = (self.sizes * scales.view(by_group)).amax(2) / 127
        steps = steps if per_channel else steps.amax().expand_as(steps)
        in_weights = (steps.square().sum(1) * (energy / scales**2).view(by_group).sum((1, 2))).sum() * self.taps / 12
        return (in_input * (scales**2 * self.squares).sum() + in_weights) / (self.squares * energy).sum()


class _Equalizer:
    def __init__(self, draft: Draft, sizes: Sizes, scheme: Scheme) -> None:
        self._draft, self._sizes, self._per_channel = draft, sizes, scheme.per_channel
        self._levels = 2 ** (8 * getattr(torch, scheme.precision).itemsize) - 1
        self._symmetric = scheme.needs.symmetric_activations or scheme.precision == "int16"

    def equalize(self, group: Group, rounded: Collection[Any]) -> None:
        """`rounded` are the values that get a scale of their own."""
        sizes = {x: self._sizes[x, axis] for x, axis in group.values.items()}
        if not all(size.peaks().any() for size in sizes.values()):
            return
        counted = [size for x, size in sizes.items() if x in rounded] or [sizes[group.readers[0].args[0]]]
        readers = [(_Matrix(self._draft, layer), sizes[layer.args[0]].energy) for layer in group.readers]
        writers = (
            [] if self._per_channel else [_Matrix(self._draft, x) for x in group.writers if "norm" not in op_name(x)]
        )

        def noise(scales: Any) -> float:
            in_input = sum(self._step(size, scales) ** 2 / 12 for size in counted)
            for matrix in writers:  # their one scale rounds small rows as coarsely as large ones
                gain = counted[0].energy.sum() / matrix.squares.sum()
                in_input += ((matrix.rows / scales).max() / 127) ** 2 / 12 * matrix.sizes.shape[2] * matrix.taps * gain
            return float(sum(m.noise(scales, energy, in_input, self._per_channel) for m, energy in readers))

        columns = _joint([matrix.columns for matrix, _ in readers])
        parts = [part for part in _HALVES if all(size.peaks(part).any() for size in counted)]

        def from_peaks(power: float, against: float, part: Any = ...) -> Any:
            return _joint([size.peaks(part) for size in counted]) ** power / columns**against

        # Scales from half of the samples are judged by the range that they give to all of them.
        plain = torch.ones_like(columns)
        tried = [(noise(plain) * (1 if group.writers else _WORTH_AN_OP), None)]
        for powers in _POWERS:
            noises = [noise(from_peaks(*powers, part)) for part in parts]
            tried.append((sum(noises) / len(noises), from_peaks(*powers)))
            if writers:
                scales = _joint([matrix.rows for matrix in writers]) ** powers[0] / columns ** powers[1]
                tried.append((noise(scales), scales))
        best = min(tried, key=lambda pair: pair[0])[1]
        if best is not None:
            self._apply(group, best / best.log().mean().exp())

    def _step(self, size: ChannelSizes, scales: Any) -> Any:
        low, high = (size.lows / scales).min(), (size.highs / scales).max()
        return (2 * torch.maximum(high, -low) if self._symmetric else high - low) / self._levels

    def _apply(self, group: Group, scales: Any) -> None:
        for layer in group.readers:
            weight = self._own_weight(layer)
            (blocks := _blocks(layer, weight)).mul_(scales.view(len(blocks), 1, -1, 1))
        for node in group.writers:
            weight = self._own_weight(node)
            if "norm" in op_name(node):
                weight.div_(scales)
            else:
                (blocks := _blocks(node, weight)).div_(scales.view(len(blocks), -1, 1, 1))
            if (bias := self._draft.stored(arguments(node).get("bias"))) is not None:  # it may be a single number
                self._draft.set_argument(node, "bias", self._draft.add_buffer("equalized_bias", bias.float() / scales))
        for node, axis in group.values.items() if group.writers else ():
            node.meta["custom"] = node.meta.get("custom", {}) | {equalized.KEY: axis}
        if not group.writers:
            ((x, axis),) = group.values.items()
            factors = self._draft.add_buffer("smoothing", (1 / scales).view(-1, *[1] * (-1 - axis)))
            smooth = self._draft.call(min(group.readers), torch.ops.aten.mul.Tensor, x, factors)
            for layer in group.readers:
                layer.update_arg(0, smooth)

    def _own_weight(self, node: Any) -> Any:
        """A float32 copy, which only this node reads."""
        tensor = self._draft.stored(arguments(node)["weight"]).to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )
        self._draft.set_argument(node, "weight", self._draft.add_buffer("equalized_weight", tensor))
        return tensor


def _joint(ranges: list[Any]) -> Any:
    """For each channel, the largest share that it has in any of them."""
    shares = torch.stack([sizes / sizes.max().clamp(min=1e-30) for sizes in ranges]).amax(0)
    return shares.clamp(min=max(float(shares.mean()) * _QUIETEST, 1e-4))
