"""contiguous and reshape return a view at some sizes. Those are refused just where a write would show it."""

import io
import itertools

import pytest
import torch
from support.helpers import assert_close, module, reload
from torch import randn
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import InputError


def turned(y):
    return y.transpose(1, 2).contiguous()


def copy_then_write(y):
    h = turned(y)
    y.add_(1)
    return h


def read_then_write(y):
    total = y.sum()
    return turned(y).add_(1) * total + torch.ones_like(y).sum()


def part_of(cut):
    def forward(y):
        first, second = cut(y)
        return first.contiguous().add_(1) * second

    return forward


# name: (a function of y[b, n, 4], where it is refused)
CASES = {
    "contiguous": (lambda y: turned(y).relu_().transpose(1, 2) + y, lambda b, n: n == 1),
    "reshape": (lambda y: (y[0].t().reshape(-1).add_(1), y), lambda b, n: n == 1),
    "source_written": (copy_then_write, lambda b, n: n == 1),
    "two_copies": (lambda y: (turned(turned(y)).add_(1), y), lambda b, n: n == 1),
    "siblings": (lambda y: (turned(y), turned(y).add_(1)), lambda b, n: n == 1),
    "either": (lambda y: (y.transpose(0, 1).contiguous().add_(1), y), lambda b, n: 1 in (b, n)),
    "both": (lambda y: (y[..., :2].contiguous().add_(1), y), lambda b, n: b == n == 1),
    "no_grad": (lambda y: (torch.no_grad()(lambda y: turned(y).add_(1))(y), y), lambda b, n: n == 1),
    "parts_that_meet": (part_of(lambda y: (y[..., :2], y[..., 1:3])), lambda b, n: b == n == 1),
    "never_read": (lambda y: turned(y).relu_(), None),
    "read_before": (read_then_write, None),
    "copied_after": (lambda y: (turned(y.add_(1)), y), None),
    "residual": (lambda y: turned(y).add_(y.transpose(1, 2)), None),
    "cloned": (lambda y: (turned(y).clone().add_(1), y), None),
    "other_chunk": (part_of(lambda y: y.chunk(2, 2)), None),
    "other_slice": (part_of(lambda y: (y[..., :2], y[..., 2:])), None),
    "other_index": (part_of(lambda y: (y[..., 0], y[..., 1])), None),
}
SHAPES = ({0: Dim("b", max=9), 1: Dim("n", max=9)},)


@pytest.mark.parametrize("name", CASES)
def test_only_the_sizes_at_which_a_write_shows_are_refused(name):
    forward, refused = CASES[name]
    net = module(lambda m, x: forward(x * 1))
    session = reload(delegate_sdk.lower(export(net, (randn(3, 5, 4),), dynamic_shapes=SHAPES)))
    for b, n in itertools.product((1, 2, 9), repeat=2):
        x = randn(b, n, 4)
        if refused and refused(b, n):
            with pytest.raises(InputError, match=r"[bn] != 1 .*makes no copy.*clone"):
                session.run(x)
        else:
            assert_close(session.run(x), net(x))


def test_the_next_call_reads_state():
    net = module(lambda m, x: m.table[:, : x.shape[0]].contiguous().add_(x), table=randn(2, 6))
    exported = export(net, (randn(3),), dynamic_shapes=({0: Dim.AUTO(max=6)},))
    session, x = reload(delegate_sdk.lower(exported)), randn(5)
    assert_close(session.run(x), net(x))
    with pytest.raises(InputError, match="!= 6"):
        session.run(randn(6))


def test_a_copy_of_an_input_may_be_written():
    net, x = module(lambda m, x: turned(x).relu_()), randn(2, 1, 4)
    session = reload(delegate_sdk.lower(export(net, (randn(3, 5, 4),), dynamic_shapes=SHAPES)))
    assert_close(session.run(x), net(x.clone()))


def saved(exported):
    torch.export.save(exported, stream := io.BytesIO())
    return torch.export.load(io.BytesIO(stream.getvalue()))


def test_a_program_from_a_file_is_guarded_too():
    net = module(lambda m, x: CASES["contiguous"][0](x * 1))
    session = reload(delegate_sdk.lower(saved(export(net, (randn(3, 5, 4),), dynamic_shapes=SHAPES))))
    assert_close(session.run(x := randn(1, 2, 4)), net(x))
    with pytest.raises(InputError, match="makes no copy"):
        session.run(randn(3, 1, 4))


@pytest.mark.parametrize("rows", [Dim("n", max=9), Dim("past", max=9) + 1], ids=["plain", "derived"])
def test_the_refusal_outlasts_quantizing_and_saving(rows):
    net = module(lambda m, scale, x: CASES["contiguous"][0](m.layer(x) * scale), layer=torch.nn.Linear(4, 4))
    exported = export(net, (2, randn(3, 5, 4)), dynamic_shapes=(None, {1: rows}))
    session = reload(delegate_sdk.lower(saved(delegate_sdk.quantize(exported, "dynamic"))))
    assert session.run(2, randn(3, 2, 4)).shape == (3, 2, 4)
    with pytest.raises(InputError, match="makes no copy"):
        session.run(2, randn(3, 1, 4))
