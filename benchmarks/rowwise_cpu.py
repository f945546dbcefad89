"""Times the rowwise codec against FBGEMM's, one thread each. Both allocate their results. Prints a table.

Results are compared first. Calls alternate between the two, and each figure is a median.
"""

import argparse
import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
from delegate_cuda_dq import dequantize_rowwise, quantize_rowwise

SHAPES = ((4096, 128), (100_000, 256))
FBGEMM_DTYPES = {"float32": 0, "float16": 1, "bfloat16": 5}


def contests(x):
    """(bits, what, our call, FBGEMM's call)"""
    ops = torch.ops.fbgemm
    for bits in (8, 4, 2):
        if bits == 8:
            pack, unpack = ops.FloatToFused8BitRowwiseQuantized, ops.Fused8BitRowwiseQuantizedToFloatOrHalf
        else:
            pack, unpack = ops.FloatToFusedNBitRowwiseQuantizedSBHalf, ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf
        width = () if bits == 8 else (bits,)
        packed = pack(x, *width)
        yield bits, "quantize", partial(quantize_rowwise, x.numpy(), bits), partial(pack.default, x, *width)
        for dtype, number in FBGEMM_DTYPES.items():
            if dtype != "bfloat16" or bits == 8:  # FBGEMM has no narrow codes to bfloat16 on the CPU
                ours = partial(dequantize_rowwise, packed.numpy(), bits, dtype, "cpu")
                yield bits, f"to {dtype}", ours, partial(unpack.default, packed, *width, number)


def check(ours, theirs):
    if theirs.dtype == torch.bfloat16:  # FBGEMM rounds these ties away from zero
        assert np.abs(ours.view(np.int16) - theirs.view(torch.int16).numpy()).max() <= 1
    else:
        assert np.array_equal(ours, theirs.numpy())


def medians(calls, seconds):
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 9:
        for call, samples in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
    return map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--seconds", type=float, default=1, help="for each line of the table")
    options = parser.parse_args()
    try:
        import fbgemm_gpu  # noqa: F401  (registers its ops)
    except ImportError:
        sys.exit("this benchmark needs FBGEMM: pip install fbgemm-gpu-cpu")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| shape | bits | direction | ours, ms | FBGEMM, ms | speed-up |\n| --- | --- | --- | --- | --- | --- |")
    for rows, columns in options.shape or SHAPES:
        for bits, what, *calls in contests(torch.randn(rows, columns)):
            check(*(call() for call in calls))
            ours, theirs = medians(calls, options.seconds)
            figures = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {theirs / ours:.2f}x"
            print(f"| {rows:,} x {columns} | {bits} | {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
