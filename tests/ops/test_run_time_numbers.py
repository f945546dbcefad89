"""Numbers and sizes that are known only when the model runs."""

import pytest
import torch
from support.helpers import check, module, reload
from torch.export import Dim
from torch.nn import functional as F

import delegate_sdk
from delegate_sdk.frontend import decompose

ON_SIZES = {
    "float arithmetic": lambda x: (
        x / torch.sym_sqrt(x.shape[-1]),
        x * x.shape[0],
        x * x.shape[1] ** -0.5 + 1 / x.shape[0],
    ),
    "attention scale": lambda x: F.scaled_dot_product_attention(x, x, x),
    "decompositions": lambda x: (F.softplus(x), x.logsumexp(1), x.roll(1, 1), x.lerp(x * 2, 0.3), F.normalize(x)),
    "statistics": lambda x: (x.var(1), x.std(), *x.median(1), F.instance_norm(x[None]), torch.cdist(x, x * 2)),
    "positions": lambda x: (x.flip(1), x.tril(), x.diagonal(), *x.topk(2), x.argmax(), x.repeat(2, 1)),
    "windows": lambda x: (x.unfold(1, 2, 2), F.max_pool1d(x, 2, return_indices=True), x.t().as_strided((2,), (3,))),
    "creation": lambda x: (torch.arange(1, x.shape[1], 2), torch.eye(x.shape[0]), x.new_full((2,), x.shape[1] / 2)),
    "losses": lambda x: (F.cross_entropy(x, x.argmin(1)), F.smooth_l1_loss(x, x * 3), F.logsigmoid(x)),
}
ON_ITEMS = {
    "float": lambda x, n: (x * x.max().item(), x.clamp(max=x.mean().item()), x / (x.abs().sum().item() + 1)),
    "integer": lambda x, n: (x + n.item(), n * (n.item() // 2 - 7), x > n.item(), x.new_full((2,), n.item())),
    "decomposed": lambda x, n: torch.addcmul(x, x, x, value=n.item()),
    "position": lambda x, n: x.select(0, n.item()),
    "returned": lambda x, n: (n.item() + 1, n.item() / 2, x.max().item()),
}


@pytest.mark.parametrize("name", ON_SIZES)
def test_one_file_serves_every_size(name):
    net, shapes = module(lambda m, x: ON_SIZES[name](x)), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    check(net, torch.randn(4, 6), dynamic_shapes=shapes, more=[(torch.randn(9, 4),), (torch.randn(3, 12),)])


@pytest.mark.parametrize("name", ON_ITEMS)
def test_item_follows_the_data(name):
    net = module(lambda m, x, n: ON_ITEMS[name](x, n))
    check(net, torch.randn(4, 3), torch.tensor(1), more=[(torch.randn(4, 3), torch.tensor(-3))])


def test_the_models_assertion_on_data_is_kept():
    def forward(m, x, n):
        count = n.item()
        torch._check(count >= 0)
        return x * count

    session = reload(check(module(forward), torch.ones(2), torch.tensor(3)))
    with pytest.raises(delegate_sdk.InputError, match="assertion fails"):
        session.run(torch.ones(2), torch.tensor(-1))


def test_a_decomposition_that_pins_a_size_is_refused_and_leaves_the_program_dynamic(monkeypatch):
    monkeypatch.setitem(decompose._OURS, "aten::mish", lambda x: torch.stack([x[i] for i in range(len(x))]))
    exported = torch.export.export(module(lambda m, x: F.mish(x)), (torch.ones(13),), dynamic_shapes=({0: Dim("n")},))
    with pytest.raises(delegate_sdk.UnsupportedError, match="one size only"):
        delegate_sdk.lower(exported)
    assert next(iter(exported.graph.nodes)).meta["val"].shape[0].node.expr.is_Symbol


def test_what_a_decomposition_assumes_is_checked_on_each_call(monkeypatch):
    monkeypatch.setitem(decompose._OURS, "aten::mish", lambda x: x + 1 if x.shape[0] > 10 else x)
    exported = torch.export.export(module(lambda m, x: F.mish(x)), (torch.ones(17),), dynamic_shapes=({0: Dim("n")},))
    session = reload(delegate_sdk.lower(exported))
    assert session.run(torch.ones(11)).tolist() == [2] * 11
    with pytest.raises(delegate_sdk.InputError, match="decomposition of aten"):
        session.run(torch.ones(10))


def test_equal_calls_are_decomposed_once():
    decompose._trace.cache_clear()
    check(module(lambda m, x: F.softshrink(F.softshrink(F.softshrink(x)), 1)), torch.randn(5) * 3)
    assert decompose._trace.cache_info().misses == 2
