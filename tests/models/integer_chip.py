"""A backend with integer ops and no others, and a network of the kind that such chips are made for."""

import torch
from support import fake_backends
from torch import nn

from delegate_sdk.hooks import Decline, Qdq, QuantizationNeeds

MOBILE_OPS = ("conv", "linear", "add", "mul", "relu", "hardswish", "hardsigmoid", "mean", "max_pool", "avg_pool")
_ALWAYS = ("reshape", "permute", "slice", "rescale")


def integer_chip(ops=MOBILE_OPS, **needs):
    def partition(node):
        if node.op.name not in (*ops, *_ALWAYS):
            return Decline(f"no kernel for {node.op.name}")
        floats = [x for x in (*node.inputs, *node.outputs) if x.dtype.kind == "f" and not x.is_constant]
        return not floats or Decline("the chip has no floats")

    needs = {"activation_dtypes": ("int8", "int16"), "ops": frozenset(ops)} | needs
    return fake_backends.backend(
        partition=partition, qdq=lambda node: Qdq(explicit=False), quantization=QuantizationNeeds(**needs)
    )


def _normalized(*arguments, **settings):
    layer = nn.Conv2d(*arguments, bias=False, **settings)
    norm = nn.BatchNorm2d(layer.out_channels)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.05, 0.5)
    norm.weight.data.uniform_(0.5, 1.5)
    return nn.Sequential(layer, norm)


class Block(nn.Module):
    """An inverted residual with a squeeze-and-excite gate, as in MobileNetV3."""

    def __init__(self, channels, wide, window):
        super().__init__()
        depthwise = _normalized(wide, wide, window, padding=window // 2, groups=wide)
        self.expand = nn.Sequential(_normalized(channels, wide, 1), nn.Hardswish(), depthwise, nn.Hardswish())
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU(), nn.Conv2d(8, wide, 1), nn.Hardsigmoid()
        )
        self.project = _normalized(wide, channels, 1)

    def forward(self, x):
        y = self.expand(x)
        return x + self.project(y * self.gate(y))


def mobile_network():
    """With calls to calibrate on, and an input apart from those."""
    torch.manual_seed(0)
    net = nn.Sequential(
        *(_normalized(3, 8, 3, stride=2, padding=1), nn.Hardswish(), Block(8, 24, 3), nn.MaxPool2d(2)),
        *(Block(8, 32, 5), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 10)),
    )
    return net.eval(), [(torch.randn(1, 3, 32, 32),) for _ in range(8)], torch.randn(1, 3, 32, 32)
