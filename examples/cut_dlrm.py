"""Cuts a DLRM-style recommender after its embedding tables, and runs the halves as two processes under torchrun.

    python examples/cut_dlrm.py [--bits 8 4] [--batch 512]

The receiver dequantizes on a GPU if there is one. The weights are random. Nothing listens beyond loopback.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from delegate_sdk.distributed import Receiver, Sender, cut

TABLES, ROWS, COLUMNS, FEATURES, BAG = 8, 2000, 128, 13, 4


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, COLUMNS) for _ in range(TABLES))

    def forward(self, ids):
        return torch.stack([table(ids[:, i]).mean(1) for i, table in enumerate(self.tables)], 1)


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = Tables()
        self.bottom = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, COLUMNS), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(COLUMNS + (TABLES + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())

    def forward(self, dense, ids):
        dense = self.bottom(dense)
        features = torch.cat([dense[:, None], self.sparse(ids)], 1)
        return self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))


def prepare(folder, widths, batch):
    torch.manual_seed(0)
    model, dense, ids = Dlrm().eval(), torch.randn(batch, FEATURES), torch.randint(ROWS, (batch, TABLES, BAG))
    np.savez(folder / "batch.npz", dense=dense.numpy(), ids=ids.numpy(), exact=model(dense, ids).detach().numpy())
    exported = torch.export.export(model, (dense, ids))
    for bits in widths:
        halves = cut(exported, "sparse", bits, sender_backends=["cuda_dq"], receiver_backends=["cuda_dq"])
        halves.sender.save(folder / f"sender{bits}.dlg")
        halves.receiver.save(folder / f"receiver{bits}.dlg")


def run_rank(folder, widths):
    batch = np.load(folder / "batch.npz")
    for bits in widths:
        # Across machines, leave `rendezvous` out, and torchrun's own is used.
        link = {"rendezvous": (folder / f"meeting{bits}").as_uri(), "timeout": 120}
        if os.environ["RANK"] == "0":
            with Sender(folder / f"sender{bits}.dlg", **link) as sender:
                sent, plain = sender.send(batch["ids"]), len(batch["ids"]) * TABLES * COLUMNS * 4
                line = f"sent {sent:,} bytes against {plain:,} in fp32, {plain / sent:.2f}x fewer"
        else:
            with Receiver(folder / f"receiver{bits}.dlg", **link) as receiver:
                error = np.abs(receiver.receive(batch["dense"]) - batch["exact"])
                line = f"the click probability is off by at most {error.max():.5f}, and {error.mean():.5f} on average"
        sys.stdout.write(f"{bits} bits: {line}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=int, nargs="+", choices=[8, 4, 2], default=[8, 4])
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given to the ranks
    options = parser.parse_args()
    if options.folder:
        return run_rank(options.folder, options.bits)
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), options.bits, options.batch)
        # torchrun's TCP store would listen on every interface, so the ranks meet through files.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/torchrun"]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        ranks = [__file__, "--folder", folder, "--bits", *map(str, options.bits)]
        return subprocess.run([*torchrun, *ranks], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
