"""Times dequantization to bfloat16 on a GPU, beside a plain device copy and PyTorch. Prints a table.

Bandwidth counts bytes read plus bytes written; the kernel's target is 85% of the copy's. "From host" includes
allocation and the transfer. Needs a CUDA build of torch.
"""

import argparse
import statistics
import sys
import time

import ml_dtypes
import numpy as np
import torch
from delegate_cuda_dq import DeviceArray, dequantize_rowwise, quantize_rowwise
from delegate_cuda_dq.formats import LAYOUTS
from delegate_cuda_dq.gpu.choice import find_gpu
from delegate_cuda_dq.gpu.slabs import Job, slabs

from delegate_sdk.ops.rowwise import Layout


def seconds(call, repeats=20):
    def once():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    return statistics.median(once() for _ in range(5))


def in_pytorch(packed, layout):
    codes, trailer = packed[:, : -layout.trailer_bytes], packed[:, -layout.trailer_bytes :].contiguous()
    scale, bias = trailer.view(getattr(torch, layout.trailer)).float().split(1, 1)
    if layout.bits < 8:
        shifts = torch.arange(0, 8, layout.bits, dtype=torch.uint8, device=packed.device)
        codes = (codes[..., None] >> shifts & (2**layout.bits - 1)).flatten(1)
    return torch.addcmul(bias, codes.float(), scale).bfloat16()


def measure(x, bits):
    gpu, layout, packed = find_gpu("cuda"), Layout.of(bits), quantize_rowwise(x, bits)
    result = DeviceArray(gpu.driver, x.shape, np.dtype(ml_dtypes.bfloat16))
    (slab,) = slabs([Job(LAYOUTS[layout], packed, result)], sys.maxsize)
    slab.write(staged := np.empty(slab.nbytes, np.uint8))
    resident, on_device = torch.from_numpy(staged).cuda(), torch.from_numpy(packed).cuda()
    with gpu.driver.current():
        kernel = seconds(lambda: gpu.launch(slab, resident.data_ptr(), 0))
    assert result.numpy().tobytes() == dequantize_rowwise(packed, bits, device="cpu").tobytes()
    moved = packed.nbytes + 2 * x.size
    source, target = (torch.empty(moved // 2, dtype=torch.uint8, device="cuda") for _ in range(2))
    copy = seconds(lambda: target.copy_(source))
    others = (
        seconds(lambda: in_pytorch(on_device, layout)),
        seconds(lambda: dequantize_rowwise(packed, bits, device="cuda"), 3),
        seconds(lambda: in_pytorch(torch.from_numpy(packed).cuda(), layout), 3),
    )
    rates = (f"{moved / taken / 1e9:.0f}" for taken in (kernel, copy))
    return [str(bits), *rates, f"{copy / kernel:.0%}", *(f"{taken * 1e3:.3f}" for taken in (kernel, *others))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(1_000_000, 256), metavar=("ROWS", "COLUMNS"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs an NVIDIA GPU and a CUDA build of torch")
    x = np.random.default_rng(0).standard_normal(options.shape, np.float32)
    heads = ["bits", "kernel, GB/s", "copy, GB/s", "share", "kernel, ms", "PyTorch, ms"]
    heads += ["from host, ms", "PyTorch from host, ms"]
    print(f"{torch.cuda.get_device_name()}, {x.shape[0]:,} x {x.shape[1]}\n")
    for cells in (heads, ["---"] * len(heads), *(measure(x, bits) for bits in (8, 4, 2))):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
