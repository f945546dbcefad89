"""Every overload that PyTorch tags as Core ATen converts, decomposes, or is refused for a stated reason."""

import pytest
import torch
from helpers import assert_close, module, reload, steps
from torch import nn
from torch.nn import functional as F

import delegate_sdk.frontend.aten
from delegate_sdk.frontend.builder import CONVERTERS
from delegate_sdk.frontend.decompose import refusal_reason

aten = torch.ops.aten
REFUSED = {
    "random numbers": {"rand", "randn", "randperm"},
    "depends on the data": {"nonzero"},
    "backward pass": {"_adaptive_avg_pool2d_backward", "avg_pool2d_backward", "convolution_backward"},
    "complex numbers": {"_fft_c2r", "_fft_r2c"},
}


def core_overloads():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    return [op for op in overloads if torch.Tag.core in op.tags]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


# The core overloads that have no converter of their own, each with a call that shows it to work.
DECOMPOSED = {
    "atan2.out": lambda x: aten.atan2.out(x, x + 1, out=torch.empty_like(x)),
    "col2im": lambda x: aten.col2im(x, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
    "var.dim": lambda x: aten.var.dim(x, [1], False),
    "embedding_dense_backward": lambda x: aten.embedding_dense_backward(x, (x[..., 0] > 0).long(), 3, -1, False),
    "native_layer_norm_backward": lambda x: aten.native_layer_norm_backward(
        x * x, x, [6], *aten.native_layer_norm(x, [6], None, None, 1e-5)[1:], None, None, [True, False, False]
    )[0],
    "native_group_norm_backward": lambda x: aten.native_group_norm_backward(
        x * x, x, *aten.native_group_norm(x, None, None, 2, 4, 6, 2, 1e-5)[1:], None, 2, 4, 6, 2, [True, False, False]
    )[0],
    "sym_numel": lambda x: x * aten.sym_numel(x),
    "sym_size.int": lambda x: x * aten.sym_size.int(x, 1),
    "sym_stride.int": lambda x: x * aten.sym_stride.int(x, 1),
    "sym_storage_offset": lambda x: x + aten.sym_storage_offset(x[1]),
    "sym_is_contiguous": lambda x: x * aten.sym_is_contiguous(x),
}


def test_each_core_overload_is_accounted_for():
    overloads = core_overloads()
    assert len(overloads) >= 193
    rest = {op.name()[6:]: op for op in overloads if op.name() not in CONVERTERS}
    assert rest.keys() == DECOMPOSED.keys() | set().union(*REFUSED.values())
    for reason, names in REFUSED.items():
        assert all(reason in refusal_reason(rest[name]) for name in names)


@pytest.mark.parametrize("name", DECOMPOSED)
def test_core_overload_without_a_converter(name):
    x, net = randn(2, 4, 6), module(lambda m, x: DECOMPOSED[name](x))
    assert_close(reload(delegate_sdk.lower(torch.export.export(net, (x,)))).run(x), net(x))


def test_big_ops_stay_whole_in_a_decomposed_program():
    def forward(m, x, ids):
        x = F.instance_norm(m.group(F.max_pool2d(x, 2)))
        x = m.layer(m.linear(x))
        return F.scaled_dot_product_attention(x, x, x, is_causal=True), m.bag(ids)

    parts = {"group": nn.GroupNorm(2, 4), "linear": nn.Linear(4, 8), "layer": nn.LayerNorm(8)}
    net, inputs = module(forward, bag=nn.EmbeddingBag(9, 3), **parts), (randn(2, 4, 6, 8), torch.randint(9, (2, 3)))
    table = torch.export.default_decompositions()
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default)
    exported = torch.export.export(net, inputs).run_decompositions(table)
    targets = {node.target for node in exported.graph.nodes}
    assert {aten.native_layer_norm.default, aten.addmm.default, aten.max_pool2d_with_indices.default} <= targets
    program = delegate_sdk.lower(exported)
    ops = sorted(op for _, names in steps(program) for op in names if op not in ("reshape", "permute"))
    assert ops == ["attention", "embedding_bag", "group_norm", "group_norm", "layer_norm", "linear", "max_pool"]
    assert_close(reload(program).run(*inputs), net(*inputs))
