"""A seeded slice of the sweep that `make op-sweep` runs whole."""

import functools
import random

import pytest
import torch

SLICES = {torch.float32: 40, **dict.fromkeys([torch.float16, torch.bfloat16, torch.float64, torch.int64], 10)}
SLICES |= dict.fromkeys([torch.uint8, torch.bool], 10)


@functools.cache
def cases(dtype):
    from .op_samples import OPERATORS, prepare, samples  # seconds to import, so not while collecting

    names = [name for name, info in OPERATORS.items() if dtype in info.supported_dtypes("cpu")]
    return {
        f"{name} {number}": (name, sample, prepare(name, sample))
        for name in random.Random(str(dtype)).sample(names, SLICES[dtype])
        for number, sample in samples(name, dtype, cap=1)
    }


@pytest.mark.parametrize("dtype, mode", [*((dtype, "host") for dtype in SLICES), (torch.float32, "c")], ids=str)
def test_no_sample_is_wrong(dtype, mode):
    from .op_sweep import COUNTED, MODES, judge

    verdicts = {label: judge(*case, mode) for label, case in cases(dtype).items()}
    assert {name: detail for name, (verdict, detail) in verdicts.items() if verdict == "wrong"} == {}
    counted = [verdict for verdict, _ in verdicts.values() if verdict in COUNTED]
    assert counted.count("right") >= MODES[mode][2] * len(counted) > 0, verdicts
