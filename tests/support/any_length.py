"""Lets torch.export keep the length of a recurrent layer's sequence dynamic."""

import contextlib

import torch
from torch.export import _patches


@contextlib.contextmanager
def any_length(cell):
    """For use inside `forward`. PyTorch remembers which kernel an earlier export chose, so that is forgotten."""
    chosen = getattr(torch.ops.aten, cell).input._dispatch_cache
    with getattr(_patches, f"register_{cell}_while_loop_decomposition")():
        chosen.clear()
        try:
            yield
        finally:
            chosen.clear()
