"""What `describe` tells a bridge about each method and step."""

import types

import pytest
import torch

import delegate_sdk
from delegate_sdk.hooks import Backend, Payload, hookimpl


def test_a_step_names_its_exported_nodes_and_says_whether_it_runs_from_c():
    class NoTanh:
        @hookimpl
        def delegate_partition(self, node):
            return False if node.op.name == "tanh" else None

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid(), torch.nn.Tanh())
    exported = torch.export.export(model, (torch.randn(2, 4),))
    steps = delegate_sdk.lower(exported, ["xnnpack_like"], extensions=[NoTanh()]).describe()["steps"]
    assert [(step["backend"], step["native"], step["sources"]) for step in steps] == [
        ("xnnpack_like", True, ["linear", "sigmoid"]),
        (None, False, ["tanh"]),
    ]


def test_a_method_says_what_it_changes_and_which_arguments_are_numbers():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))

        def forward(self, n, x, y):
            return (self.total.add_(x) + y.mul_(2))[:n]

    inputs = 3, torch.ones(8), torch.ones(8)
    exported = torch.export.export(Model(), inputs, dynamic_shapes=[torch.export.Dim.DYNAMIC, None, None])
    method = delegate_sdk.lower(exported).describe()["methods"]["forward"]
    assert [leaf.get("number") for leaf in method["inputs"]] == [True, None, None]
    assert (method["reads"], method["writes"], method["mutates"]) == (["total"], ["total"], ["y"])


@pytest.mark.parametrize("opaque", [False, True])
def test_a_step_says_whether_it_is_opaque(opaque):
    chip = types.SimpleNamespace(
        delegate_backend=hookimpl(lambda: Backend("chip", library="libchip.so")),
        delegate_partition=hookimpl(lambda node: node.op.name == "relu"),
        delegate_serialize=hookimpl(lambda graph: Payload(keep_graph=not opaque)),
    )
    exported = torch.export.export(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), (torch.ones(4),))
    assert [step["opaque"] for step in delegate_sdk.lower(exported, [chip]).describe()["steps"]] == [opaque, False]
