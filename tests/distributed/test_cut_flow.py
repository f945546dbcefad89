"""Cutting models that branch, loop, or have sizes which no input's shape gives."""

import pytest
import torch
import torch.nn.functional as F
from support.flow_graphs import branch
from support.helpers import assert_close, module, reload
from torch import nn, randn
from torch.export import Dim, export

from delegate_sdk import DelegateError
from delegate_sdk.distributed import cut
from delegate_sdk.distributed.halves import split
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.lowering.pipeline import positional_signature


def branches(m, x):
    y = m.first(torch.cond(x.sum() > 0, lambda x: m.inner(x), lambda x: x * 2, (x,)))
    return torch.while_loop(lambda y: y.sum() < 99, lambda y: (y + 1,), (y.abs(),))[0]


def mask_before(m, x):
    return m.first(x[x[:, 0] > 0]).cumsum(0)


def mask_after(m, x):
    return m.first(x)[x[:, 0] > 0] * 2


def count_alone(m, x):
    kept = x[x[:, 0] > 0]
    return m.first(kept.sum(0, keepdim=True)) * torch.ones(kept.shape[0], 1)


def scaled_before(m, x):
    return m.first(F.interpolate(x.T[None], scale_factor=0.7)[0].T) + x.sum()


def scaled_after(m, x):
    return m.first(x.sum(0, keepdim=True)) * torch.ones(torch.sym_int(x.shape[0] * 0.7), 1)


def exported(forward):
    torch.manual_seed(0)
    net = module(forward, first=nn.Linear(4, 4), inner=nn.Linear(4, 4)).requires_grad_(False)
    return net, export(net, (randn(9, 4),), dynamic_shapes=({0: Dim.AUTO},))


@pytest.mark.parametrize("forward", [branches, mask_before, mask_after, count_alone, scaled_before, scaled_after])
def test_the_halves_compute_the_model(forward):
    net, program = exported(forward)
    sender, receiver = map(reload, halves := cut(program, "first", 8))
    takes_x = "x" in halves.receiver.methods["forward"].signature.arguments.keys
    Q = torch.ops.quantized
    net.first.register_forward_hook(
        lambda _, x, y: Q.embedding_bag_byte_unpack(Q.embedding_bag_byte_prepack(y)) if len(y) else y
    )
    for x in (randn(9, 4) + 1, randn(20, 4), -randn(5, 4).abs()):
        with torch.compiler.set_stance("force_eager"):
            assert_close(receiver.run(*[x][:takes_x], sent=sender.run(x)), net(x))


def test_a_weight_in_a_body_is_part_of_the_cuts_identity_and_no_cut_lies_there():
    _, program = exported(branches)
    sent = reload(cut(program, "first", 8).sender).run(randn(3, 4))
    program.state_dict["inner.weight"].add_(1)
    with pytest.raises(DelegateError, match="was fixed to"):
        reload(cut(program, "first", 8).receiver).run(sent=sent)
    with pytest.raises(DelegateError, match="outside its branches and loops"):
        cut(program, "inner", 8)


def test_a_size_that_may_be_negative_is_refused_unless_it_is_checked():
    def forward(m, x, count):
        n = count.item()
        if m.checked:
            torch._check(n >= 0)
        return m.first(x[n:].sum(0)) * x[:n]

    net, args = module(forward, first=nn.Linear(4, 4), checked=False), (randn(5, 4), torch.tensor(2))
    with pytest.raises(DelegateError, match=r"may be negative; say that it is not with torch\._check"):
        cut(export(net, args), "first", 8)
    net.checked = True
    sender, receiver = map(reload, cut(export(net, args), "first", 8))
    assert receiver.run(args[0], 3, sent=sender.run(args[0], 3)).shape == (3, 4)


def test_random_draws_and_complex_rows_are_refused():
    graph = branch()
    signature, places = positional_signature(graph), {"pick": ["pick"]}
    with pytest.raises(DelegateError, match="draws random numbers"):
        split(graph, signature._replace(reads=(GENERATOR,)), places, 8)
    with pytest.raises(DelegateError, match="pick is complex"):
        split(graph, signature, places, 8, complex_sources=["pick"])
