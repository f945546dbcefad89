"""The two passes over the calibration. What they keep has a fixed size, however many calls there are."""

import collections
import math
from collections.abc import Collection, Iterable
from typing import Any

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.calibration import NOT_FINITE, Calls, Runner
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.static.channels import Group
from delegate_sdk.frontend.quantization.static.layer_inputs import LayerInputs
from delegate_sdk.frontend.quantization.static.ranges import Histogram


class ChannelSizes:
    """Of one value. The samples fall into four parts, so that what suits some of them can be tried on the others."""

    def __init__(self, axis: int, channels: int) -> None:
        self._axis, self._samples, self._rows = axis, 0, 0
        # By the calibration's half, and by a sample's parity.
        self.lows, self.highs = torch.zeros(2, 2, 2, channels)
        self._squares = torch.zeros(channels, dtype=torch.float64)

    def add(self, x: Any, half: int) -> None:
        x = x[None] if x.ndim == -self._axis else x
        rows = x.movedim(self._axis, 1).reshape(len(x), x.shape[self._axis], -1)
        lows, highs = rows.amin(2), rows.amax(2)
        for first in range(min(len(x), 2)):
            part = half, (self._samples + first) % 2
            self.lows[part] = torch.minimum(self.lows[part], lows[first::2].amin(0))
            self.highs[part] = torch.maximum(self.highs[part], highs[first::2].amax(0))
        self._squares += torch.linalg.vector_norm(rows, dim=2).double().square().sum(0)
        self._samples, self._rows = self._samples + len(x), self._rows + len(x) * rows.shape[2]

    @property
    def energy(self) -> Any:
        return (self._squares / max(self._rows, 1)).float()

    def peaks(self, part: Any = ...) -> Any:
        return torch.maximum(self.highs, -self.lows)[part].flatten(0, -2).amax(0)


Sizes = dict[tuple[Any, int], ChannelSizes]  # by value and axis


def survey(draft: Draft, calls: Calls, groups: Iterable[Group], doubtful: Collection[Any]) -> tuple[Sizes, set[str]]:
    """Measures the groups' channels, and gives the names of the masks among the `doubtful` values."""
    sizes = {(x, axis): ChannelSizes(axis, group.channels) for group in groups for x, axis in group.values.items()}
    watchers, masks, runner = collections.defaultdict(list), set(), Runner(draft)
    for (node, _), size in sizes.items():
        watchers[node].append(size)

    def watch(node: Any, value: Any) -> None:
        if not torch.is_tensor(value) or not value.numel():
            return
        for size in watchers.get(node, ()):
            size.add(value, 2 * runner.count // len(calls))
        if node in doubtful and _is_mask(value, any(x.name in masks for x in node.all_input_nodes)):
            masks.add(node.name)

    for leaves in calls.shown("Measuring channels"):
        runner.run(leaves, watch)
    return sizes, masks


def _is_mask(value: Any, from_mask: bool) -> bool:
    """Whether it holds infinities, or stand-ins for them: huge negative numbers, or -100 among zeros, as in Swin."""
    low, high = map(float, value.aminmax())
    if (from_mask and low <= -50) or (low <= -100 and high == 0 and ((value == low) | (value == 0)).all()):
        return True
    return not math.isfinite(high - low) or (low <= -1e4 and high < -low / 100)


def observe(
    draft: Draft, calls: Calls, values: Iterable[Any], layers: Iterable[Any]
) -> tuple[dict[str, Histogram], dict[Any, LayerInputs]]:
    """A histogram of each value, by name, and what each layer's inputs are like."""
    histograms, runner = {x.name: Histogram() for x in values}, Runner(draft)
    inputs = {layer: LayerInputs(layer, len(calls)) for layer in layers}

    def watch(node: Any, value: Any) -> None:
        if not torch.is_tensor(value) or not value.numel():
            return
        if node.name in histograms:
            low, high = map(float, value.aminmax())
            if not math.isfinite(high - low):
                raise DelegateError(NOT_FINITE)
            histograms[node.name].add(value, low, high)
        for layer in [user for user in node.users if user in inputs and user.args[0] is node]:
            inputs[layer].add(value)

    for leaves in calls.shown("Measuring ranges"):
        runner.run(leaves, watch)
    return histograms, inputs
