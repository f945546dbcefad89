"""Times the ops that xnnpack_like runs in plain C or composes, against the numpy host and eager PyTorch."""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional as F

import delegate_sdk
from delegate_sdk.runtime.session import open_program

randn = torch.randn


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cases():
    """By name: a function or a module, and its inputs."""
    rows, image = torch.randint(10_000, (100_000,)), randn(1, 64, 64, 64)
    return {
        "sort 1 x 150k": (torch.sort, randn(1, 150_000)),
        "sort 4096 x 64": (torch.sort, randn(4096, 64)),
        "sort 32k x 8": (torch.sort, randn(32_768, 8)),
        "top 50 of 150k": (lambda x: x.topk(50), randn(1, 150_000)),
        "top 2 of 4096 x 64": (lambda x: x.topk(2), randn(4096, 64)),
        "argmax 1 x 150k": (lambda x: x.argmax(-1), randn(1, 150_000)),
        "argmax 256 x 1000": (lambda x: x.argmax(-1), randn(256, 1000)),
        "argmax 16k x 32": (lambda x: x.argmax(-1), randn(16_384, 32)),
        "argmax of 21 channels": (lambda x: x.argmax(1), randn(1, 21, 256, 256)),
        "cumsum along rows": (lambda x: x.cumsum(1), randn(256, 1024)),
        "cumsum down columns": (lambda x: x.cumsum(0), randn(256, 1024)),
        "cumsum of int64": (lambda x: x.cumsum(0), rows),
        "any": (lambda x: x.any(-1), randn(512, 1024) > 4),
        "index_add of rows": (lambda x, i, y: x.index_add(0, i, y), randn(10_000, 64), rows, randn(100_000, 64)),
        "scatter_add of rows": (
            lambda x, i, y: x.scatter_add(0, i[:, None].expand(-1, 64), y),
            *(randn(10_000, 64), rows, randn(100_000, 64)),
        ),
        "scatter_add of elements": (lambda x, i, y: x.scatter_add(0, i, y), randn(10_000), rows, randn(100_000)),
        "nonzero_static": (lambda x: x.nonzero_static(size=150_000), randn(512, 512) > 0),
        "searchsorted": (torch.searchsorted, randn(1000).sort()[0], randn(100_000)),
        "atan2": (torch.atan2, randn(100_000), randn(100_000)),
        "conv3d 3x3x3": (nn.Conv3d(64, 64, 3, padding=1), randn(1, 64, 8, 28, 28)),
        "conv3d depthwise": (nn.Conv3d(96, 96, 3, padding=1, groups=96), randn(1, 96, 8, 28, 28)),
        "conv3d transposed": (nn.ConvTranspose3d(64, 32, 2, 2), randn(1, 64, 16, 16, 16)),
        "conv2d, computed weight": (lambda x, w: F.conv2d(x, w, padding=1), image, randn(64, 64, 3, 3)),
        "depthwise, computed weight": (lambda x, w: F.conv2d(x, w, groups=64), image, randn(64, 1, 3, 3)),
        "transposed, computed weight": (lambda x, w: F.conv_transpose2d(x, w, stride=2), image, randn(64, 64, 3, 3)),
        "max_pool3d": (nn.MaxPool3d(2), randn(1, 32, 16, 56, 56)),
        "max_pool2d with indices": (nn.MaxPool2d(2, return_indices=True), image),
        "grid_sample": (lambda x, g: F.grid_sample(x, g, align_corners=False), image, randn(1, 64, 64, 2) / 2),
        "antialiased resize": (lambda x: F.interpolate(x, 224, mode="bicubic", antialias=True), randn(1, 3, 480, 640)),
        "matmul in float64": (torch.matmul, randn(256, 256).double(), randn(256, 256).double()),
    }


def least_ms(function, inputs, seconds=0.1):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        function(*inputs)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names have one of these")
    words = parser.parse_args().words or [""]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| ms on one thread | xnnpack_like | host | PyTorch |\n| --- | --- | --- | --- |")
    for name, (function, *inputs) in cases().items():
        if not any(word in name for word in words):
            continue
        exported, times = torch.export.export(Call(function), tuple(inputs)), []
        for backends in (["xnnpack_like"], []):
            with open_program(delegate_sdk.lower(exported, backends, strict=bool(backends)), 1, False) as session:
                times.append(least_ms(session.run, [x.numpy() for x in inputs]))
        with torch.no_grad():
            times.append(least_ms(function, inputs))
        print(f"| {name} | {' | '.join(f'{each:.3g}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
