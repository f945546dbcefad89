"""Runs small models on the host and on each installed backend, against the exported program's own answers."""

import copy
import dataclasses
import functools
from typing import Any

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import delegate_sdk
from delegate_sdk.hooks import Backend, Decline, QuantizationNeeds, hookimpl
from delegate_sdk.hooks.plugins import installed
from support.helpers import assert_close, reload

on_every_backend = pytest.mark.parametrize(
    "backends", [pytest.param([], id="host"), *(pytest.param([name], id=name) for name in installed())]
)


class Takes:
    """A backend that claims the named ops, in any form, and runs them on the reference runtime."""

    def __init__(self, *names, name="takes", **needs):
        self.names, self.name, self.needs = names, name, QuantizationNeeds(**needs)

    @hookimpl
    def delegate_backend(self):
        return Backend(self.name, quantization=self.needs)

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name in self.names or Decline("not one of its ops")


@dataclasses.dataclass
class Case:
    net: Any
    args: tuple
    more: list = dataclasses.field(default_factory=list)  # later calls on the same session
    kwargs: dict = dataclasses.field(default_factory=dict)
    dynamic: Any = None
    scheme: str | None = None
    # How far a float result may be off, as a share of its range: a tie that is rounded the other way
    # moves a quantized value by one step in 255. None for a model with no rounded activations.
    steps: float | None = None


@functools.cache
def prepared(build):
    """The exported program, and each call with PyTorch's answer."""
    torch.manual_seed(0)
    case = build()
    exported = torch.export.export(case.net, copy.deepcopy(case.args), case.kwargs, dynamic_shapes=case.dynamic)
    if case.scheme:
        exported = delegate_sdk.quantize(
            exported, case.scheme, [(case.args, case.kwargs)] if case.kwargs else [case.args]
        )
    oracle = exported.module()
    if case.more:  # running it would change the state that is still to be lowered
        oracle = copy.deepcopy(oracle)
    with torch.no_grad():
        calls = [
            (args, pytree.tree_map_only(torch.Tensor, torch.clone, oracle(*copy.deepcopy(args), **case.kwargs)))
            for args in (case.args, *case.more)
        ]
    return case, exported, calls


def run_case(build, backends):
    case, exported, calls = prepared(build)
    program = delegate_sdk.lower(exported, backends=backends)
    with reload(program, backends=[b for b in backends if not isinstance(b, str)]) as session:
        results = [session.run(*args, **case.kwargs) for args, _ in calls]
    for got, (_, want) in zip(results, calls, strict=True):  # afterwards, as no call may overwrite a result
        if case.steps is None:
            assert_close(got, want)
        else:
            assert_within_steps(got, want, case.steps)
    return program


def assert_within_steps(got, want, steps=1):
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        span = float(np.ptp(theirs.detach().numpy())) if theirs.is_floating_point() else 255
        assert_close(ours, theirs, rtol=1e-5, atol=steps * span / 254)


def all_ops(program):
    return [op for step in program.describe()["steps"] for op in step["ops"]]


def file_size(program, folder):
    program.save(folder / "model.dlg")
    return (folder / "model.dlg").stat().st_size
