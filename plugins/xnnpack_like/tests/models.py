"""PyTorch models, lowered and compared with PyTorch."""

import numpy as np
import torch
from torch import nn

import delegate_sdk

from .running import opened


def module(forward, **parts):
    """A module in eval mode with this forward(self, ...), these submodules, and these tensors as buffers."""
    built = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        (built.register_buffer if isinstance(part, torch.Tensor) else built.add_module)(name, part)
    return built.eval()


def assert_close(got, want, rtol=1e-4, atol=1e-5):
    several = isinstance(want, tuple)
    assert isinstance(got, tuple) == several
    for ours, theirs in zip(got, want, strict=True) if several else [(got, want)]:
        theirs = theirs.detach().numpy()
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol, atol, strict=True)


def check(net, *args, more=(), dynamic_shapes=None, strict=True, **tolerance):
    """The lowered `net`, once its calls on `args` and `more` have matched PyTorch's."""
    exported = torch.export.export(net, args, dynamic_shapes=dynamic_shapes)
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=strict)
    with opened(program) as session:
        for inputs in (args, *more):
            assert_close(session.run(*inputs), net(*inputs), **tolerance)
    return program
