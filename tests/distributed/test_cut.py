import numpy as np
import pytest
import torch
from support.helpers import assert_close, module, reload, steps
from torch import nn
from torch.export import Dim, export

from delegate_sdk import DelegateError, InputError
from delegate_sdk.distributed import as_tensor, cut

Q = torch.ops.quantized


def rounded(x, width="byte"):
    packed = getattr(Q, f"embedding_bag_{width}_prepack")(x.reshape(-1, x.shape[-1]))
    return getattr(Q, f"embedding_bag_{width}_unpack")(packed).reshape(x.shape)


def recommender():
    def forward(self, dense, ids):
        return {"score": self.top(self.bottom(dense) * self.tables[0](ids) + self.tables[1](ids))}

    tables = nn.ModuleList([nn.Embedding(50, 8), nn.Embedding(50, 8)])
    net = module(forward, tables=tables, bottom=nn.Linear(3, 8), top=nn.Linear(8, 2)).requires_grad_(False)
    args, batch = (torch.randn(4, 3), torch.tensor([1, 49, 0, 7])), Dim("batch")
    return net, args, export(net, args, dynamic_shapes=({0: batch}, {0: batch}))


def weights(program):
    graphs = [step.graph for step in program.methods["forward"].variants[0].steps]
    return sorted(value.shape for graph in graphs for value in graph.constants)


@pytest.mark.parametrize(("bits", "width"), [(8, "byte"), (4, "4bit"), (2, "2bit")])
def test_the_halves_compute_the_model_with_rounded_rows(bits, width):
    net, (dense, ids), exported = recommender()
    halves = cut(exported, "tables", bits)
    assert weights(halves.sender) == [(50, 8)] * 2 and (50, 8) not in weights(halves.receiver)
    assert steps(halves.sender)[0][1].count("quantize_rowwise") == 2
    sender, receiver = map(reload, halves)
    for rows in (4, 1):
        first, second = (rounded(table(ids[:rows]), width) for table in net.tables)
        want = {"score": net.top(net.bottom(dense[:rows]) * first + second)}
        assert_close(receiver.run(dense[:rows], sent=sender.run(ids=ids[:rows])), want)
    with pytest.raises(InputError, match="axis 0"):
        receiver.run(dense, sent=sender.run(ids[:3]))


def test_the_receiver_can_hand_over_bfloat16():
    net, (_, ids), exported = recommender()
    halves = cut(exported, "tables.1", 8, hand_over="bfloat16")
    assert weights(halves.receiver) == []
    result = reload(halves.receiver).run(sent=reload(halves.sender).run(ids))
    tensor = as_tensor(result)
    assert torch.equal(tensor, rounded(net.tables[1](ids)).bfloat16()) and tensor.data_ptr() == result.ctypes.data


def test_only_the_named_place_is_lossy():
    def forward(self, x):
        hidden = x.exp()
        return self.inner(hidden), hidden

    net, x = module(forward, inner=nn.Tanh()), torch.randn(3, 8)
    for at in ("inner", "tanh"):
        sender, receiver = map(reload, cut(export(net, (x,)), at, 2))
        assert_close(receiver.run(sent=sender.run(x)), (rounded(x.exp().tanh(), "2bit"), x.exp()), atol=1e-3)


def test_sizes_that_no_tensor_shows_reach_the_receiver():
    inner = module(lambda self, x: x.flatten(0, 1))
    net = module(lambda self, x: self.inner(x).reshape(x.shape).sum(1) / x.shape[1], inner=inner)
    exported = export(net, (torch.randn(2, 3, 8),), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    sender, receiver = map(reload, cut(exported, "inner", 8))
    for x in (torch.randn(2, 6, 8), torch.randn(4, 3, 8)):
        assert_close(receiver.run(sent=sender.run(x)), rounded(x).mean(1))


def test_halves_of_another_model_or_cut_do_not_fit():
    _, (dense, ids), exported = recommender()
    receiver = reload(cut(exported, "tables", 8).receiver)
    assert np.isfinite(receiver.run(dense, sent=reload(cut(exported, "tables", 8).sender).run(ids))["score"]).all()
    for other in (cut(recommender()[2], "tables", 8), cut(exported, "tables", 8, trailer="float16")):
        with pytest.raises(InputError, match="cut"):
            receiver.run(dense, sent=reload(other.sender).run(ids))


def test_bad_cuts_are_explained():
    exported = recommender()[2]
    counter = module(lambda self, x: x + self.count.add_(1), count=torch.zeros(1))
    for arguments, keywords, message in [
        ((exported, "tabels", 8), {}, "no submodule or node 'tabels'.*tables"),
        ((exported, [], 8), {}, "at must be"),
        ((exported, "top", 2), {}, "multiple of 4 columns"),
        ((exported, "top", 5), {}, "bits must be"),
        ((exported, "top", 8), {"hand_over": "int8"}, "hand_over must be"),
        ((exported, "top", 8), {"options": {"nobody": {}}}, "nobody"),
        ((counter, "", 8), {}, "torch.export.export"),
        ((export(counter, (torch.ones(8),)), "", 8), {}, "changes its buffers"),
    ]:
        with pytest.raises(DelegateError, match=message):
            cut(*arguments, **keywords)
