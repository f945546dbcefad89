"""Shorthands that the core's and the plugins' tests share."""

import copy
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch.utils import _pytree as pytree

import delegate_sdk

QD = torch.ops.quantized_decomposed


def module(forward, **parts):
    """A module in eval mode with this forward(self, ...), these submodules, and these tensors as buffers."""
    built = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            built.register_buffer(name, part)
        else:
            setattr(built, name, part)
    return built.eval()


def quantize(x, scale, zero_point=0):
    return QD.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def dequantize(codes, scale, zero_point=0):
    return QD.dequantize_per_tensor(codes, scale, zero_point, -128, 127, torch.int8)


def rounded(x, scale, zero_point=0):
    return dequantize(quantize(x, scale, zero_point), scale, zero_point)


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def to_numpy(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def reload(program, **options):
    """A session on the program, by way of a real file."""
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        return delegate_sdk.load(Path(folder) / "model.dlg", **options)


def steps(program):
    return [(step["backend"], step["ops"]) for step in program.describe()["steps"]]


def assert_close(got, want, rtol=1e-4, atol=1e-5):
    """`got`, from a session, has the nesting, dtypes, shapes and values of PyTorch's `want`."""
    (got_leaves, got_tree), (want_leaves, want_tree) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert got_tree == want_tree
    for ours, theirs in zip(got_leaves, want_leaves, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        theirs = to_numpy(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), rtol, atol)


def check(net, *args, backends=(), dynamic_shapes=None, more=(), rtol=1e-4, atol=1e-5, **lowering):
    """Exports, lowers, saves and loads `net`, compares calls on `args` and `more` with PyTorch's; gives the program."""
    exported = torch.export.export(net, copy.deepcopy(args), dynamic_shapes=dynamic_shapes)
    program = delegate_sdk.lower(exported, backends=backends, **lowering)
    session = reload(program, backends=[backend for backend in backends if not isinstance(backend, str)])
    for inputs in (args, *more):
        with torch.no_grad():
            want = net(*copy.deepcopy(inputs))
        assert_close(session.run(*inputs), want, rtol, atol)
    return program
