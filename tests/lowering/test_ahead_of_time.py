"""A vendor's backend: its own op and blob, no graph in the file, state of its own, and small regions."""

import json

import numpy as np
import pytest
from support.fake_backends import F32, graph_of, load, lower, lowered, steps

import delegate_sdk
from delegate_sdk import PluginError, ops
from delegate_sdk.hooks import Backend, Claim, Decline, Executable, Limits, Payload, hookimpl
from delegate_sdk.testing import assert_conforms

KERNELS = {
    "relu": lambda x: np.maximum(x, 0),
    "sub": np.subtract,
    "gate": lambda x, y: y / (1 + np.exp(-x)),
    "vendor::softsign": lambda x, k: x / (k + np.abs(x)),
}


def softsign(graph, x, k):
    return ops.elementwise(graph, "div", x, ops.elementwise(graph, "add", ops.elementwise(graph, "abs", x), k))


class Device(Executable):
    """Its registers and its count of calls outlive a call."""

    def __init__(self, code):
        self.code, self.closed = code, False
        self.reset()

    def plan(self, graph):
        assert not graph.nodes

        def run(inputs, outputs):
            self.registers, self.calls = list(inputs), self.calls + 1
            for kind, reads, parameters in self.code["instructions"]:
                self.registers.append(KERNELS[kind](*(self.registers[i] for i in reads), *parameters))
            for output, register in zip(outputs, self.code["results"], strict=True):
                output[...] = self.registers[register]

        return run

    def reset(self):
        self.registers, self.calls = [], 0

    def close(self):
        self.closed = True


class Vendor:
    def __init__(self, chip="v1"):
        self.chip, self.devices = chip, []

    @hookimpl
    def delegate_backend(self):
        return Backend("vendor", limits=Limits(max_nodes=2), torch_ops={"vendor::softsign": softsign})

    @hookimpl
    def delegate_partition(self, node, graph):
        if any(value.dtype != F32 or value.is_constant for value in (*node.inputs, *node.outputs)):
            return Decline("float32 activations only")
        user = graph.sole_user(node.output)
        if node.op.name == "sigmoid" and user and user.op.name == "mul":
            other = user.inputs[1]
            if other is not node.output and other not in node.inputs and other.dtype == F32 and not other.is_constant:
                return Claim([node, user], "gate")
        return getattr(node.op, "kind", node.op.name) in KERNELS

    @hookimpl
    def delegate_serialize(self, graph):
        registers = [*graph.inputs, *(node.output for node in graph.nodes)]
        instructions = [
            (getattr(n.op, "kind", n.op.name), [*map(registers.index, n.inputs)], getattr(n.op, "parameters", ()))
            for n in graph.nodes
        ]
        code = {"instructions": instructions, "results": [*map(registers.index, graph.outputs)]}
        return Payload(blobs={"code": json.dumps(code).encode()}, target=self.chip, keep_graph=False)

    @hookimpl
    def delegate_load(self, payload):
        if payload.target != self.chip:
            raise PluginError(f"the file is for {payload.target}; lower it again for {self.chip}")
        self.devices.append(Device(json.loads(payload.blobs["code"].tobytes())))
        return self.devices[-1]


MODEL = "a = relu x; b = sigmoid a; c = mul b y; d = sub c x"


def test_it_runs_its_own_blobs_in_regions_of_its_size():
    assert steps(lowered(graph_of(MODEL), Vendor())) == [("vendor", "relu sigmoid mul"), ("vendor", "sub")]


def test_its_state_lasts_until_reset_and_is_freed_on_close():
    vendor, x = Vendor(), np.ones((2, 4), F32)
    with load(lower(graph_of(MODEL), vendor), vendor) as session:
        session.run(x, x), session.run(x, x)
        assert [device.calls for device in vendor.devices] == [2, 2]
        session.reset()
        assert [(device.calls, device.closed) for device in vendor.devices] == [(0, False)] * 2
    assert all(device.closed for device in vendor.devices)


def test_only_the_right_plugin_runs_a_payload_without_a_graph():
    program = lower(graph_of(MODEL), Vendor())
    with pytest.raises(PluginError, match="only that plugin can run it"):
        load(program, reference=True)
    with pytest.raises(PluginError, match=r"plugin vendor, in delegate_load on .* lower it again for v2"):
        load(program, Vendor("v2"))


def test_it_passes_the_conformance_kit():
    assert assert_conforms(Vendor(), ["relu", "sub"], cases=3).ran > 10


def test_it_claims_a_torch_library_op_as_one_node():
    import torch

    @torch.library.custom_op("vendor::softsign", mutates_args=())
    def custom(x: torch.Tensor, k: float) -> torch.Tensor:
        return x / (k + x.abs())

    custom.register_fake(lambda x, k: torch.empty_like(x))

    class Net(torch.nn.Module):
        def forward(self, x):
            return custom(x.relu() - x, 2.5)

    x, vendor = torch.randn(3, 5), Vendor()
    program = delegate_sdk.lower(torch.export.export(Net(), (x,)), backends=[vendor], strict=True)
    np.testing.assert_allclose(load(program, vendor).run(x), Net()(x), 1e-6)
    assert vendor.devices[-1].code["instructions"] == [["vendor::softsign", [0], [2.5]]]
