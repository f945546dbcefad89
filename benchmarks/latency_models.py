"""The models that latency.py times. Those defined here have seeded random weights; the others are downloaded."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from deployment import first_output
from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]


class Model(NamedTuple):
    module: nn.Module
    inputs: tuple[Tensor, ...]
    family: str | None = None  # for a transformer, what ONNX Runtime's optimizer calls its kind


class Conv(nn.Module):
    """With batch norm. Its weights keep the signal's size, so that a deep stack's SNR still means something."""

    def __init__(
        self, given: int, made: int, size: int, stride: int = 1, groups: int = 1, then: Activation | None = None
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(given, made, size, stride, padding=size // 2, groups=groups, bias=False)
        self.norm, self.then = nn.BatchNorm2d(made), then
        nn.init.normal_(self.conv.weight, std=((2 if then else 1) / self.conv.weight[0].numel()) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        return self.then(y) if self.then else y


class Classifier(nn.Module):
    def __init__(self, layers: list[nn.Module], width: int) -> None:
        super().__init__()
        self.layers, self.classes = nn.Sequential(*layers), nn.Linear(width, 1000)

    def forward(self, image: Tensor) -> Tensor:
        return self.classes(functional.adaptive_avg_pool2d(self.layers(image), 1).flatten(1))


class BasicBlock(nn.Module):
    def __init__(self, given: int, made: int) -> None:
        super().__init__()
        stride = made // given  # the image halves where the channels double
        self.first, self.second = Conv(given, made, 3, stride, then=functional.relu), Conv(made, made, 3)
        self.skip = nn.Identity() if given == made else Conv(given, made, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.second(self.first(x)) + self.skip(x))


class Gate(nn.Module):
    """Squeeze and excite."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(width, width // 4, 1), nn.Conv2d(width // 4, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.excite(self.squeeze(functional.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


class InvertedBlock(nn.Module):
    def __init__(self, given: int, made: int, stride: int, growth: int, size: int, gated: bool) -> None:
        super().__init__()
        wide, then = given * growth, functional.hardswish if gated else nn.ReLU6()
        self.widen = Conv(given, wide, 1, then=then) if growth > 1 else nn.Identity()
        self.depthwise = Conv(wide, wide, size, stride, groups=wide, then=then)
        self.gate = Gate(wide) if gated else nn.Identity()
        self.narrow, self.adds_input = Conv(wide, made, 1), (given, stride) == (made, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.narrow(self.gate(self.depthwise(self.widen(x))))
        return y + x if self.adds_input else y


class UNet(nn.Module):
    """One level, around the levels below it."""

    def __init__(self, given: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.encode, self.below = self.pair(given, width), UNet(width, *deeper) if deeper else None
        if deeper:
            self.shrink = nn.MaxPool2d(2, stride=2)  # ExecuTorch fails on a pool with no stride given
            self.enlarge, self.decode = nn.ConvTranspose2d(deeper[0], width, 2, 2), self.pair(2 * width, width)

    @staticmethod
    def pair(given: int, made: int) -> nn.Module:
        return nn.Sequential(*(Conv(width, made, 3, then=functional.relu) for width in (given, made)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        if self.below is None:
            return x
        return self.decode(torch.cat([x, self.enlarge(self.below(self.shrink(x)))], 1))


def resnet18() -> Model:
    stem = [Conv(3, 64, 7, 2, then=functional.relu), nn.MaxPool2d(3, stride=2, padding=1)]
    blocks = itertools.starmap(BasicBlock, itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    return Model(Classifier([*stem, *blocks], 512), (torch.randn(1, 3, 224, 224),))


def mobilenet(widths: list[int], halving: set[int], growth: int, size: int, gated: bool, last: int) -> nn.Module:
    """`widths` are the stem's and then each block's; `halving` are the numbers of the blocks with a stride of 2."""
    blocks = [
        InvertedBlock(given, made, 1 + (number in halving), growth if number else 1, size, gated)
        for number, (given, made) in enumerate(itertools.pairwise(widths))
    ]
    stem, top = Conv(3, widths[0], 3, 2, then=nn.ReLU6()), Conv(widths[-1], last, 1, then=nn.ReLU6())
    return Classifier([stem, *blocks, top], last)


def mobilenet_v2() -> Model:
    widths = [32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320]
    module = mobilenet(widths, halving={1, 3, 6, 13}, growth=6, size=3, gated=False, last=1280)
    return Model(module, (torch.randn(1, 3, 224, 224),))


def gated_mobilenet() -> Model:
    widths = [16, 16, *[24] * 2, *[40] * 2, *[80] * 3, *[112] * 2]
    module = mobilenet(widths, halving={1, 3, 5, 8}, growth=4, size=5, gated=True, last=672)
    return Model(module, (torch.randn(2, 3, 224, 224),))


def unet() -> Model:
    module = nn.Sequential()
    module.add_module("levels", UNet(3, 13, 27, 53, 107))
    module.add_module("classes", nn.Conv2d(13, 5, 1))
    return Model(module, (torch.randn(1, 3, 128, 128),))


def minilm() -> Model:
    import transformers

    sizes = {"num_hidden_layers": 6, "num_attention_heads": 12, "hidden_size": 384, "intermediate_size": 1536}
    encoder = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    ids = torch.randint(encoder.config.vocab_size, (1, 128))
    return Model(first_output(encoder, ["input_ids", "attention_mask"]), (ids, torch.ones_like(ids)), "bert")


def ranking_mlp() -> Model:
    module = nn.Sequential()
    for given, made in itertools.pairwise([512, 1024, 1024, 512, 256]):
        module.extend([nn.Linear(given, made), nn.ReLU()])
    return Model(module.append(nn.Linear(256, 1)), (torch.randn(64, 512),))


def tiny_linear() -> Model:
    return Model(nn.Sequential(nn.Linear(64, 64)), (torch.randn(1, 64),))


def vit() -> Model:
    import transformers

    whole = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Model(first_output(whole, ["pixel_values"]), (torch.randn(1, 3, 224, 224),), "vit")


def whisper_encoder() -> Model:
    import transformers

    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Model(first_output(encoder, ["input_features"]), (torch.randn(1, 80, 3000),), "bart")


MODELS = {
    make.__name__: make
    for make in (resnet18, mobilenet_v2, minilm, ranking_mlp, tiny_linear, vit, whisper_encoder, gated_mobilenet, unet)
}


def make_model(name: str) -> Model:
    torch.manual_seed(0)
    model = MODELS[name]()
    model.module.eval()
    return model
