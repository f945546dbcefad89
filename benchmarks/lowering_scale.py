"""How the cost of lowering and saving grows with a model's nodes, and with its partitions. Export is not counted.

Function calls are counted as well as seconds, since they do not depend on the machine or its load.
"""

import argparse
import cProfile
import sys
import tempfile
import time

import torch

import delegate_sdk
from delegate_sdk.hooks import Backend, hookimpl

MOST_GROWTH = 15  # for ten times the size
NODES_PER_BLOCK = 4


class Dense:
    """Takes everything but cumsum."""

    @hookimpl
    def delegate_backend(self):
        return Backend("dense")

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name != "cumsum"


class Tower(torch.nn.Module):
    """Residual blocks of four nodes. With `broken`, one node in each is a cumsum, which ends a partition."""

    def __init__(self, nodes, broken):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(nodes // NODES_PER_BLOCK))
        self.broken = broken

    def forward(self, x):
        for layer in self.layers:
            y = layer(x).relu()
            x = x + (y.cumsum(1) if self.broken else y.sigmoid())
        return x


def export(nodes, broken):
    return torch.export.export(Tower(nodes, broken), (torch.randn(2, 8),))


def lower(exported, backend):
    program = delegate_sdk.lower(exported, [backend])
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/tower.dlg")
    return program


def count_calls(exported, backend):
    with cProfile.Profile() as profile:
        lower(exported, backend)
    return sum(entry.callcount for entry in profile.getstats())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="of the larger model; the other has a tenth")
    parser.add_argument("--backend", help="an installed one; default: one that takes all but cumsum")
    options = parser.parse_args()
    backend, linear = options.backend or Dense(), True
    lower(export(NODES_PER_BLOCK, True), backend)  # imports and caches
    print(f"{'nodes':>8}{'partitions':>12}{'seconds':>10}{'calls':>14}")
    for broken in (False, True):
        costs = []
        for nodes in (options.nodes // 10, options.nodes):
            exported = export(nodes, broken)
            start = time.perf_counter()
            program = lower(exported, backend)
            costs.append((time.perf_counter() - start, count_calls(exported, backend)))
            partitions = sum(step["backend"] is not None for step in program.describe()["steps"])
            print(f"{nodes:>8}{partitions:>12}{costs[-1][0]:>10.2f}{costs[-1][1]:>14,}", flush=True)
        seconds, calls = (large / small for small, large in zip(*costs, strict=True))
        print(f"{'growth':>20}{seconds:>9.1f}x{calls:>13.1f}x")
        linear &= calls <= MOST_GROWTH
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
