"""What `quantize` did. It needs no torch."""

from typing import NamedTuple

_MOST_NAMED = 12  # layers for each reason


class FloatLayer(NamedTuple):
    """A large layer that `quantize` left in float. `weights` and `arithmetic` are its shares of the model's."""

    name: str
    reason: str
    weights: float
    arithmetic: float


class QuantizationReport(NamedTuple):
    """What `quantize` did; `str()` gives it in words. Arithmetic is that of products, at the example's sizes."""

    scheme: str
    weights: float  # the share that is quantized
    arithmetic: float  # the share whose weights and activations both are
    left: tuple[FloatLayer, ...]
    # The layers that `min_snr` chose, the most harmful first, in the form that the argument `precision` takes.
    raised: dict[str, str]
    snr: tuple[float, ...]  # in decibels, of each float output on the calibration, if there was one

    def __str__(self) -> str:
        lines = [
            f"{self.scheme} quantized {self.weights:.1%} of the weights and {self.arithmetic:.1%} of the arithmetic"
        ]
        if self.snr:
            lines.append(f"signal-to-noise ratio on the calibration: {', '.join(f'{x:.1f} dB' for x in self.snr)}")
        lines += [f"raised to {level}: {name}" for name, level in self.raised.items()]
        for reason in dict.fromkeys(layer.reason for layer in self.left):
            layers = [layer for layer in self.left if layer.reason == reason]
            lines.append(f"left in float: {reason}")
            lines += [
                f"  {x.name}: {x.weights:.1%} of the weights, {x.arithmetic:.1%} of the arithmetic"
                for x in layers[:_MOST_NAMED]
            ]
            lines += [f"  and {len(layers) - _MOST_NAMED} smaller ones"] * (len(layers) > _MOST_NAMED)
        return "\n".join(lines)
