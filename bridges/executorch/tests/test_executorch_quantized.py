"""PT2E graphs, from our quantizer and from ExecuTorch's."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import delegate_sdk

FLOAT, INT8 = torch.float32, torch.int8


def ours(exported, x):
    return delegate_sdk.quantize(exported, "static", [(x,)], backend="xnnpack_like")


def theirs(exported, x):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    prepared = prepare_pt2e(exported.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    prepared(x)
    return export(convert_pt2e(prepared), (x,))


@pytest.fixture(params=[ours, theirs])
def residual(request, module):
    """A quantized program whose first layer's result has two users, and an input."""

    def forward(self, x):
        y = self.first(x).relu()
        return self.last((self.middle(y.flatten(2)).relu() + y.flatten(2)).unflatten(2, (4, 4)) + y)

    model = module(forward, first=nn.Conv2d(3, 8, 3), middle=nn.Linear(16, 16), last=nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 3, 6, 6)
    return request.param(export(model, (x,)), x), x


def assert_near_pytorch(y, quantized, x):
    """PyTorch simulates integer layers in float32, so a code at a tie may differ by a step."""
    step = quantized.graph.output_node().args[0][0].args[1]
    assert_close(y, quantized.module()(x), rtol=0, atol=1.001 * step)


def test_a_whole_model_is_one_region_with_our_own_runtimes_bits(lowered, alone, residual):
    quantized, x = residual
    inside = lowered(quantized)
    assert (inside.edges, inside.left) == ([([FLOAT], [FLOAT])], [])
    (y,) = inside.load()(x)
    assert torch.equal(y, alone(quantized, x))
    assert_near_pytorch(y, quantized, x)


def test_an_edge_falls_between_a_quantize_and_its_dequantize(lowered, declining, residual):
    quantized, x = residual
    inside = lowered(quantized, declining("linear", "matmul"))
    (inputs, leaving), (entering, outputs) = inside.edges
    assert (inputs, set(leaving), set(entering), outputs) == ([FLOAT], {INT8}, {INT8}, [FLOAT])
    assert (inside.left.count("addmm"), inside.left[-2:]) == (1, ["relu", "quantize_per_tensor"])
    assert_near_pytorch(inside.load()(x)[0], quantized, x)


def test_the_next_partitioner_gets_a_declined_layer_with_its_quantization(lowered, declining):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(4, 5)), torch.randn(1, 3, 6, 6)
    quantized = theirs(export(model, (x,)), x)
    inside = lowered(quantized, declining("conv"), XnnpackPartitioner())
    assert (inside.backends, inside.left) == (["XnnpackBackend", "DelegateSdkBackend"], [])
    assert inside.edges == [([INT8], [FLOAT])]
    assert_near_pytorch(inside.load()(x)[0], quantized, x)


@pytest.mark.parametrize("scheme", ["static", "dynamic", "8da4w", "weight_int8"])
def test_a_scheme_runs_with_a_size_that_varies(lowered, alone, scheme):
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)), torch.randn(6, 32)
    exported = export(model, (x,), dynamic_shapes=[{0: Dim("rows", min=1, max=8)}])
    quantized = delegate_sdk.quantize(exported, scheme, [(x,)], backend="xnnpack_like")
    inside = lowered(quantized)
    assert (len(inside.regions), inside.left) == (1, [])
    assert torch.equal(inside.load()(x[:3])[0], alone(quantized, x[:3]))
