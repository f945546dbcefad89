"""What goes into a region, and what crosses its edges."""

import pytest
import torch
from delegate_executorch import DelegatePartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim, export
from torch.nn import functional
from torch.testing import assert_close

from delegate_sdk import DelegateError, PluginError
from delegate_sdk.hooks import Backend, hookimpl


def test_a_convolutional_network_gives_our_own_runtimes_bits(lowered, alone):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 8, 8)
    exported = export(model, (x,))
    inside = lowered(exported)
    assert (inside.edges, inside.left) == ([([torch.float32], [torch.float32])], [])
    (y,) = inside.load()(x)
    assert torch.equal(y, alone(exported, x))
    assert_close(y, model(x))


def test_a_transformer_keeps_its_big_ops_and_takes_any_length(lowered, module, alone):
    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    class Watching:
        @hookimpl
        def delegate_partition(self, node):
            offered.add(node.op.name)

    model, offered = module(forward, norm=nn.RMSNorm(16), qkv=nn.Linear(16, 48)), set()
    exported = export(model, (torch.randn(1, 5, 16),), dynamic_shapes=[{1: Dim("length", min=1, max=32)}])
    inside = lowered(exported, DelegatePartitioner(["xnnpack_like"], extensions=[Watching()]))
    assert (len(inside.regions), inside.left) == (1, [])
    assert {"linear", "attention", "rms_norm"} <= offered
    assert "softmax" not in offered
    run = inside.load()
    for length in (5, 32, 1, 7):
        (y,) = run(x := torch.randn(1, length, 16))
        assert_close(y, model(x))
    assert torch.equal(y, alone(exported, x))


def test_a_size_crosses_an_edge_as_a_number(lowered, module, declining):
    def forward(self, x):
        batch, length, _ = x.shape
        return self.layer(x.reshape(batch * length, 3)).tanh().reshape(batch, length, 4) * 2

    model = module(forward, layer=nn.Linear(3, 4))
    sizes = [{0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=9)}]
    inside = lowered(export(model, (torch.randn(2, 5, 3),), dynamic_shapes=sizes), declining("tanh"))
    assert inside.left == ["tanh"]
    assert int in inside.edges[1][0]
    run = inside.load()
    for x in (torch.randn(4, 9, 3), torch.randn(3, 2, 3)):
        assert_close(run(x), [model(x)])


def test_a_declined_op_goes_to_the_next_partitioner_with_the_reason(lowered, declining, caplog):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.Linear(8, 2)), torch.randn(3, 4)
    inside = lowered(export(model, (x,)), declining("sigmoid"), XnnpackPartitioner())
    assert (inside.backends, inside.left) == (["DelegateSdkBackend", "XnnpackBackend", "DelegateSdkBackend"], [])
    told = [record.getMessage() for record in caplog.records if record.name == "delegate_executorch"]
    assert told == ["aten_sigmoid_default (aten.sigmoid.default) is left to ExecuTorch: xnnpack_like: no sigmoid today"]
    assert_close(inside.load()(x), [model(x)])


def test_a_big_op_that_is_declined_is_broken_up_for_executorch(lowered, declining):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), torch.randn(3, 4)
    inside = lowered(export(model, (x,)), declining("linear", "matmul"))
    assert "addmm" in inside.left
    assert "tanh" not in inside.left
    assert_close(inside.load()(x), [model(x)])


def test_an_op_that_cannot_be_imported_is_left_alone(lowered, module, caplog):
    torch.library.define("bridge_test::twice", "(Tensor x) -> Tensor")
    torch.library.register_fake("bridge_test::twice", torch.empty_like)
    model = module(lambda self, x: torch.ops.bridge_test.twice(x.relu()).tanh())
    with pytest.raises(RuntimeError, match=r"Missing out variants: \{'bridge_test::twice'\}"):
        lowered(export(model, (torch.randn(3),)))
    assert caplog.text.count("is left to ExecuTorch") == 1
    assert "(bridge_test.twice.default) is left to ExecuTorch: it is a custom op with no definition" in caplog.text


def test_branches_and_sizes_from_data_stay_with_executorch(lowered, module, caplog):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.inner(x), lambda x: -x, (self.outer(x),))
        return y.tanh(), (x[0] > 0).nonzero()

    model, x = module(forward, outer=nn.Linear(4, 4), inner=nn.Linear(4, 4)), torch.rand(2, 4)
    inside = lowered(export(model, (x,)))
    assert len(inside.regions) == 2
    assert "branches and loops are not delegated" in caplog.text
    assert "depends on the data" in caplog.text
    for given in (x, x - 0.9):
        assert_close(inside.load()(given), list(model(given)))


def test_two_regions_read_one_weight(lowered, module, declining):
    def forward(self, x):
        y = self.layer(torch.cat([x, self.rows])).tanh()
        return self.layer(torch.cat([y, self.rows]))

    model, x = module(forward, layer=nn.Linear(4, 4), rows=torch.randn(2, 4)), torch.randn(3, 4)
    inside = lowered(export(model, (x,)), declining("tanh"))
    assert (len(inside.regions), inside.left) == (2, ["tanh"])
    assert_close(inside.load()(x), [model(x)])


def test_regions_draw_different_random_numbers(lowered, module, declining):
    def forward(self, x):
        first = (x + torch.rand(64)).tanh()
        return first, first * 0 + torch.rand(64)

    inside = lowered(export(module(forward), (x := torch.zeros(64),)), declining("tanh"))
    first, second = inside.load()(x)
    assert (len(inside.regions), inside.left) == (2, ["tanh"])
    assert not torch.allclose(first, second.tanh())


def test_channels_last_inputs_and_outputs_are_copied_and_right(lowered, caplog):
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    (y,) = lowered(export(model, (x,))).load()(x)
    assert_close(y, model(x), check_stride=True)
    assert caplog.text.count("not in the contiguous dim order") == 2


def test_attention_hands_its_result_to_an_op_of_executorch(lowered, module, declining):
    def forward(self, x):
        q = x.transpose(1, 2)
        return functional.scaled_dot_product_attention(q, q, q).tanh()

    model, x = module(forward), torch.randn(2, 5, 3, 8)
    inside = lowered(export(model, (x,)), declining("tanh"))
    assert inside.left == ["tanh"]
    assert_close(inside.load()(x), [model(x)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.uint8])
def test_other_dtypes_and_tensors_with_no_axes_cross_edges(lowered, module, dtype):
    model, inputs = module(lambda self, x, k: (x + k, x > k)), (torch.arange(6).to(dtype), torch.tensor(2, dtype=dtype))
    inside = lowered(export(model, inputs))
    assert inside.left == []
    assert_close(inside.load()(*inputs), list(model(*inputs)), rtol=0, atol=0)


def test_empty_tensors_and_repeated_outputs(lowered, module):
    def forward(self, empty, x):
        y = torch.cat([empty, x]).relu()
        return empty * 2, y, y, x, x.clone()

    model, inputs = module(forward), (torch.randn(0, 3), torch.randn(2, 3))
    inside = lowered(export(model, inputs))
    assert len(inside.regions) == 1
    assert_close(inside.load()(*inputs), list(model(*inputs)))


def test_a_backend_that_cannot_run_there_is_refused_while_lowering(lowered):
    class InPython:
        @hookimpl
        def delegate_backend(self):
            return Backend("in_python")

        @hookimpl
        def delegate_partition(self):
            return True

    exported = export(nn.ReLU(), (torch.randn(3),))
    with pytest.raises(PluginError, match="in_python runs only under Python"):
        lowered(exported, DelegatePartitioner([InPython()]))
    with pytest.raises(PluginError, match="no_such_chip"):
        lowered(exported, DelegatePartitioner(["no_such_chip"]))
    with pytest.raises(DelegateError, match="backends must be a list"):
        DelegatePartitioner("xnnpack_like")
