import delegate_executorch
import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.lowered_backend_module import get_lowered_submodules
from executorch.kernels import quantized  # noqa: F401  (ExecuTorch's own quantize and dequantize)
from executorch.runtime import Runtime

import delegate_sdk
from delegate_sdk.hooks import Decline, hookimpl


class Lowered:
    """A program inside ExecuTorch. `regions` are the calls of our backend, and `left` names ExecuTorch's own ops."""

    def __init__(self, exported, *partitioners, config=None):
        partitioners = partitioners or [delegate_executorch.DelegatePartitioner(["xnnpack_like"])]
        edge = to_edge_transform_and_lower(exported, partitioner=list(partitioners))
        self.method = min(edge.methods)
        module = edge.exported_program(self.method).graph_module
        calls = get_lowered_submodules(module)
        self.backends = [lowered.backend_id for _, lowered, _ in calls]
        self.regions = [node for _, lowered, node in calls if lowered.backend_id == "DelegateSdkBackend"]
        self.payloads = [lowered.processed_bytes for _, lowered, _ in calls]
        self.edges = [
            ([getattr(x.meta["val"], "dtype", int) for x in node.args[1:]], [y.meta["val"].dtype for y in node.users])
            for node in self.regions
        ]
        self.left = [node.target._op._opname for node in module.graph.nodes if isinstance(node.target, EdgeOpOverload)]
        self.file = edge.to_executorch(config).buffer

    def load(self, file=None):
        """A function that gives the list of results."""
        program = Runtime.get().load_program(file or self.file)
        method = program.load_method(self.method)
        return lambda *inputs, program=program: [y.clone() for y in method.execute(inputs)]


@pytest.fixture
def lowered():
    torch.manual_seed(0)
    delegate_executorch.register()
    return Lowered


@pytest.fixture
def alone(tmp_path):
    """The one result of a program on our own runtime."""

    def run(exported, *inputs):
        delegate_sdk.lower(exported, ["xnnpack_like"], strict=True).save(tmp_path / "alone.dlg")
        return torch.from_numpy(delegate_sdk.load(tmp_path / "alone.dlg").run(*inputs))

    return run


@pytest.fixture
def module():
    """Makes a module of a function of `self` and the inputs, and of its layers and buffers."""

    def make(forward, **parts):
        model = type("Model", (torch.nn.Module,), {"forward": forward})()
        for name, part in parts.items():
            (model.register_buffer if isinstance(part, torch.Tensor) else model.add_module)(name, part)
        return model.eval().requires_grad_(False)

    return make


@pytest.fixture
def declining():
    """Makes a partitioner for xnnpack_like without some ops."""

    def make(*names):
        class Declining:
            @hookimpl
            def delegate_partition(self, node):
                return Decline(f"no {node.op.name} today") if node.op.name in names else None

        return delegate_executorch.DelegatePartitioner(["xnnpack_like"], extensions=[Declining()])

    return make
