"""What a layer's inputs are like, and the rounding of its weights and the correction of its bias that follow."""

from typing import Any

import torch

from delegate_sdk.frontend.quantization.compensation import compensated_codes, damped
from delegate_sdk.frontend.quantization.layers import arguments

_ROWS = 4096  # for each layer, drawn evenly from the calls
_WIDEST = 1280  # columns that make up for each other. Memory and time grow with its square
_OWN_SHARE = 0.05  # see `compensation`. Less than a language model needs: 8 bits overfit less


class LayerInputs:
    """The mean and the second moments of the rows that a linear layer or a convolution multiplies by its weight."""

    def __init__(self, layer: Any, calls: int) -> None:
        given = arguments(layer)
        self._shape, self._groups = given["weight"].meta["val"].shape, given.get("groups", 1)
        self._padding, self._dilation = given.get("padding", ()), given.get("dilation", ())
        self._quota, self._count, self._generator = -(-_ROWS // calls), 0, torch.Generator().manual_seed(0)
        width = self._shape[1:].numel()
        self._total = torch.zeros(self._groups * width, dtype=torch.float64)
        self._block = -(-width // -(-width // _WIDEST))
        widths = [min(self._block, width - start) for start in range(0, width, self._block)]
        self._moments = [torch.zeros(n, n) for n in widths] if self._groups == 1 else []

    def add(self, x: Any) -> None:
        rows = self._rows(x)
        self._total, self._count = self._total + rows.sum(0), self._count + len(rows)
        for moments, block in zip(self._moments, rows.split(self._block, 1), strict=False):
            moments.addmm_(block.t(), block)

    def _rows(self, x: Any) -> Any:
        """Some of them. A convolution's are its windows, at any position, whatever its stride."""
        window = self._shape[2:]
        x = x.reshape(-1, *x.shape[-1 - len(window) :])
        steps = [self._dilation[axis % len(self._dilation)] for axis in range(len(window))]
        spans = [step * (taps - 1) + 1 for step, taps in zip(steps, window, strict=True)]
        widths = [self._padding_of(axis, span) for axis, span in enumerate(spans) for _ in range(2)]
        x = torch.nn.functional.pad(x, widths[::-1]) if any(widths) else x
        for axis, (step, span) in enumerate(zip(steps, spans, strict=True)):
            x = x.unfold(2 + axis, span, 1)[..., ::step]
        x = x.movedim(1, 1 + len(window))
        places = x.shape[: 1 + len(window)]
        chosen = torch.randperm(places.numel(), generator=self._generator)[: self._quota]
        return x[torch.unravel_index(chosen, places)].flatten(1)

    def _padding_of(self, axis: int, span: int) -> int:
        if isinstance(self._padding, str):
            return span // 2 if self._padding == "same" else 0
        return int(self._padding[axis % len(self._padding)])

    def codes(self, rows: Any, scales: Any) -> Any:
        """For a weight as [outputs, columns], with a scale for each row."""
        codes = (rows / scales).round_().clamp_(-127, 127).to(torch.int8)
        for moments, part, found in zip(self._moments, *(x.split(self._block, 1) for x in (rows, codes)), strict=False):
            if moments.any() and moments.isfinite().all():
                found.copy_(compensated_codes(part, scales, 8, damped(moments, self._count, _OWN_SHARE)))
        return codes

    def shift(self, errors: Any) -> Any:
        """How far errors in the weight, as [outputs, columns], move the mean of each output."""
        means = (self._total / max(self._count, 1)).float().view(self._groups, -1, 1)
        return (errors.view(self._groups, -1, errors.shape[1]) @ means).flatten()
