"""The large ops of language models are found in what people export, and only for backends that claim them."""

import sys

import pytest
import torch
import torch.nn.functional as F
from support.helpers import check, module, steps
from torch import randn
from torch.export import Dim

from delegate_sdk.hooks import Backend, hookimpl

KEYS = 40
SLOTS = torch.arange(KEYS)
TRIANGLE = torch.ones(KEYS, KEYS, dtype=torch.bool).tril()
each_runner = pytest.mark.parametrize("backends", [[], ["xnnpack_like"]], ids=str)


def nodes_of(program, name):
    (variant,) = program.methods["forward"].variants
    return [node for step in variant.steps for node in step.graph.nodes if node.op.name == name]


def labels(program):
    return {label for _, some in steps(program) for label in some}


def by_new_axis(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def attending(mask=lambda at: at[:, None] >= SLOTS, read=by_new_axis, **flags):
    def forward(self, query, key, value, at):
        return F.scaled_dot_product_attention(query, read(key), read(value), mask(at), **flags)

    return module(forward)


def run(net, backends, dtype=torch.float32, heads=2):
    def call(*positions):
        cache = [(randn(1, heads, KEYS, 8) * 3).to(dtype) for _ in range(2)]
        return randn(1, 6, len(positions), 8), *cache, torch.tensor(positions)

    n, more = Dim("n", min=1, max=KEYS), [call(0), call(39), call(30, 2, 17, 17, 5, 9)]
    shapes = ({2: n}, None, None, {0: n})
    return check(net, *call(4, 5, 6), backends=backends, dynamic_shapes=shapes, more=more, strict=bool(backends))


def filled(kept, fill):
    return torch.zeros(kept.shape).masked_fill(~kept, fill)


PROVED = {
    "positions": lambda at: at[:, None] >= SLOTS,
    "mirrored": lambda at: at[:, None] + 1 > torch.arange(KEYS),
    "int32": lambda at: at.int()[None, None, :, None] >= SLOTS,
    "window": lambda at: (at[:, None] >= SLOTS) & (at[:, None] - 5 < SLOTS),
    "distance": lambda at: (at[:, None] - SLOTS >= 0) & (at[:, None] - SLOTS < 5),
    "negated": lambda at: ~((at[:, None] < SLOTS) | (at[:, None] - 3 > SLOTS)),
    "offset": lambda at: at[:, None] > SLOTS - 2,
    "no window": lambda at: SLOTS - at[:, None] < sys.maxsize,
    "no end": lambda at: at[:, None] * 0 + sys.maxsize >= SLOTS,
    "table": lambda at: TRIANGLE[at][None, None],
    "table of four axes": lambda at: TRIANGLE[None, None][:, :, at],
    "minus infinity": lambda at: filled(at[:, None] >= SLOTS, -torch.inf),
}
UNPROVED = {
    "every other key": lambda at: (at[:, None] >= SLOTS) & (SLOTS % 2 == 0),
    "either end": lambda at: (at[:, None] >= SLOTS) | (SLOTS > 35),
    "twice the position": lambda at: at[:, None] >= 2 * SLOTS,
    "a finite fill": lambda at: filled(at[:, None] >= SLOTS, -2.0),
    "a table with holes": lambda at: (TRIANGLE & (SLOTS != 3))[at],
    "one bound for each head": lambda at: at[:, None] + torch.arange(6)[:, None, None] >= SLOTS,
}


@each_runner
@pytest.mark.parametrize("name", [*PROVED, *UNPROVED])
def test_a_mask_becomes_bounds_only_where_that_is_proved(backends, name):
    (node,) = nodes_of(run(attending((PROVED | UNPROVED)[name]), backends), "grouped_attention")
    assert (node.inputs[1].shape[1], len(node.inputs)) == (2, 5 + (name in UNPROVED))


@each_runner
@pytest.mark.parametrize(
    ("net", "dtype", "heads"),
    [
        (attending(read=lambda x: x, enable_gqa=True), torch.float32, 2),
        (attending(lambda at: None, lambda x: x, enable_gqa=True, is_causal=True), torch.float32, 3),
        (attending(read=lambda x: x.repeat_interleave(3, 1)), torch.float32, 2),
        (attending(read=lambda x: x.expand(-1, 6, -1, -1)), torch.float32, 1),
        (attending(read=lambda x: by_new_axis(x.float())), torch.float16, 2),
        (attending(read=lambda x: by_new_axis(x).float()), torch.bfloat16, 2),
        (attending(read=lambda x: by_new_axis(x.float() * (SLOTS[:, None] / 90))), torch.int8, 2),
    ],
    ids=["enable_gqa", "causal", "repeat_interleave", "one head", "float16", "bfloat16", "int8"],
)
def test_attention_reads_the_cache_as_it_is_stored(backends, net, dtype, heads):
    (node,) = nodes_of(run(net, backends, dtype, heads), "grouped_attention")
    assert [value.name for value in node.inputs[1:3]] == ["key", "value"]


@each_runner
def test_heads_that_are_tiled_are_not_taken_for_groups(backends):
    (node,) = nodes_of(run(attending(read=lambda x: x.repeat(1, 3, 1, 1)), backends), "grouped_attention")
    assert node.inputs[1].shape[1] == 6


class KnowsOnly:
    def __init__(self, names):
        self.names = names

    @hookimpl
    def delegate_backend(self):
        return Backend("older")

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name in self.names


def test_a_backend_that_does_not_claim_the_op_sees_the_graph_as_it_was():
    older = {"reshape", "expand", "ge", "attention"}
    assert labels(run(attending(), [KnowsOnly(older), "xnnpack_like"])) == older


def test_a_product_with_a_widened_weight_stays_whole_for_an_older_backend():
    net = module(lambda self, x: x @ self.w.float(), w=(randn(512, 512) / 22).half())
    assert steps(check(net, randn(2, 512), backends=[KnowsOnly({"matmul", "convert"})], strict=True)) == [
        ("older", ["convert", "matmul"])
    ]


def test_the_host_uses_the_op_beside_a_backend_too():
    net, cache = attending(), randn(1, 2, KEYS, 8)
    assert "grouped_attention" in labels(
        check(net, randn(1, 6, 1, 8), cache, -cache, SLOTS[7:8], backends=[KnowsOnly(())])
    )


@pytest.mark.parametrize(("axis", "found"), [(-1, True), (0, False)])
def test_a_norm_that_is_written_out(axis, found):
    net = module(lambda self, x: self.w * (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.5)), w=randn(7))
    assert (labels(check(net, randn(7, 7), backends=["xnnpack_like"])) == {"rms_norm"}) is found


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_tied_16_bit_weight_is_stored_once_and_stays_narrow(tmp_path, dtype):
    def forward(self, ids):
        x = F.embedding(ids, self.table.float())
        return F.linear(x @ self.mixer.float(), self.table.float())

    net = module(forward, table=(randn(2000, 256) / 16).to(dtype), mixer=(randn(256, 256) / 16).to(dtype))
    program = check(net, torch.tensor([[5, 1999, 0]]), backends=["xnnpack_like"], strict=True)
    program.save(tmp_path / "model.dlg")
    assert len(nodes_of(program, "mixed_linear")) == 2
    assert (tmp_path / "model.dlg").stat().st_size < 1.05 * (net.table.nbytes + net.mixer.nbytes)
