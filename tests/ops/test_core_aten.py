"""Every overload that PyTorch tags as Core ATen converts, decomposes, or is refused for a stated reason."""

import pytest
import torch
from support.helpers import assert_close, module, reload, steps
from torch import nn
from torch.nn import functional as F

import delegate_sdk.frontend.aten
from delegate_sdk.frontend.builder import CONVERTERS
from delegate_sdk.frontend.decompose import refusal_reason

from .core_aten import DECOMPOSED, REFUSED, aten, core_overloads, randn


def test_each_core_overload_is_accounted_for():
    overloads = core_overloads()
    assert len(overloads) >= 193
    rest = {op.name()[6:]: op for op in overloads if op.name() not in CONVERTERS}
    transforms = {"_fft_c2r", "_fft_r2c"}  # their converters are among those for complex tensors
    assert rest.keys() == DECOMPOSED.keys() | transforms | set().union(*REFUSED.values())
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
