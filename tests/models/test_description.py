"""What `describe` tells a bridge about each step."""

import torch

import delegate_sdk
from delegate_sdk.hooks import hookimpl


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
