"""`make check-large-weights`: one weight past 2 GiB is lowered, saved, loaded and run. Linux; needs 6 GiB of memory."""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import torch

import delegate_sdk
from delegate_sdk.format.reader import read_program

WIDTH, ROWS = 16384, 33000


def memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", default=[])
    backends = parser.parse_args().backend
    # The second layer lies wholly past the 2 GiB mark.
    net = torch.nn.Sequential(torch.nn.Linear(WIDTH, ROWS, device="meta"), torch.nn.Linear(ROWS, 4, device="meta"))
    net, x = net.to_empty(device="cpu").eval().requires_grad_(False), torch.randn(1, WIDTH)
    net[0].weight.copy_(torch.randn(WIDTH) / WIDTH**0.5).mul_(torch.randn(ROWS, 1))
    for parameter in (net[0].bias, net[1].weight, net[1].bias):
        parameter.normal_(std=ROWS**-0.5)
    weights, exported = sum(p.nbytes for p in net.parameters()), torch.export.export(net, (x,))
    with tempfile.TemporaryDirectory() as folder:
        path, before = Path(folder) / "large.dlg", forget_peak()
        delegate_sdk.lower(exported, backends=backends).save(path)
        lowering = (memory("VmHWM") - before) / weights
        before = forget_peak()
        read_program(path)
        reading = (memory("VmHWM") - before) / weights
        with delegate_sdk.load(path) as session:
            loaded = (memory("VmRSS") - before) / weights
            np.testing.assert_allclose(session.run(x), net(x).numpy(), rtol=1e-4, atol=1e-4)
        print(f"weights {weights / 2**30:.2f} GiB, file {path.stat().st_size / 2**30:.2f} GiB; the result is PyTorch's")
    print(f"memory added, as a multiple of the weights: peak in lowering and saving {lowering:.2f},")
    print(f"peak in reading and checking {reading:.2f}, resident after loading {loaded:.2f}")
    assert weights > 2**31
    assert lowering <= 1.5
    assert reading <= 0.05
    assert loaded <= 1.3


if __name__ == "__main__":
    main()
