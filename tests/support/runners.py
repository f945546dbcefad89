"""Runs one exported model in every way that it can be run, against eager PyTorch."""

import contextlib
import copy
import functools
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import delegate_sdk
from delegate_sdk.hooks.plugins import find_plugin, installed
from delegate_sdk.testing.c_runtime import CSession
from support.helpers import assert_close, reload, to_numpy

on_every_runner = pytest.mark.parametrize("runner", ["host", *installed(), "c"])
in_both_runtimes = pytest.mark.parametrize("runner", ["host", "xnnpack_like", "c"])


def lowered_for(runner, exported, **options):
    backends = {"host": [], "c": ["xnnpack_like"]}.get(runner, [runner])
    return delegate_sdk.lower(exported, backends=backends, strict=runner == "c", **options)


@contextlib.contextmanager
def c_session(program, **options):
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder) / "model.dlg")
        with CSession(Path(folder) / "model.dlg", [find_plugin("xnnpack_like").backend.library], **options) as session:
            yield session


@contextlib.contextmanager
def opened(runner, program, **limits):
    """A function from tensors to the list of the results' leaves."""
    if runner == "c":
        with c_session(program, **{f"max_{name}": limit for name, limit in limits.items()}) as session:
            yield lambda *tensors: session.run(*(to_numpy(x.contiguous()) for x in tensors))
    else:
        with reload(program, limits=delegate_sdk.LoadLimits(**limits)) as session:
            yield lambda *tensors: pytree.tree_leaves(session.run(*tensors))


def exported_from(net, args, dynamic=None):
    with torch.no_grad():
        return torch.export.export(copy.deepcopy(net), copy.deepcopy(args), dynamic_shapes=dynamic)


@functools.cache
def _prepared(build):
    torch.manual_seed(0)
    net, calls, *dynamic = build()
    exported = exported_from(net, calls[0], *dynamic)
    # Without a compiler, a branch or a loop is plain Python.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return exported, [(args, copy.deepcopy(pytree.tree_leaves(net(*copy.deepcopy(args))))) for args in calls]


def agrees(build, runner):
    """`build` gives a model, its calls in order, and perhaps its dynamic shapes. Returns the program."""
    exported, calls = _prepared(build)
    program = lowered_for(runner, exported)
    with opened(runner, program) as run:
        results = [run(*copy.deepcopy(args)) for args, _ in calls]
    for got, (_, want) in zip(results, calls, strict=True):
        assert_close(got, want)
    return program
