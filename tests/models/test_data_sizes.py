"""Sizes and positions that depend on the data, and sizes that are scaled by a float, against eager PyTorch."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import module, reload
from support.runners import agrees, exported_from, in_both_runtimes, lowered_for, on_every_runner, opened
from torch import nn, randn, tensor
from torch.export import Dim

import delegate_sdk

AUTO = Dim.AUTO


def ids(*shape, below=4):
    return torch.randint(below, shape)


def detections():
    def forward(m, x, threshold):
        y = m.head(x)
        keep = y[:, 4].sigmoid() > threshold
        return m.refine(y[keep]).softmax(-1), y[:, 0][keep].sum(), keep.nonzero(), F.layer_norm(x[keep], (6,))

    calls = [(randn(rows, 6), tensor(at)) for rows, at in ((20, 0.5), (9, 1.0), (30, 0.0), (1, 0.0))]
    return module(forward, head=nn.Linear(6, 5), refine=nn.Linear(5, 3)), calls, ({0: AUTO}, None)


def masks_of_every_form():
    def forward(m, x):
        mask, y = x > 0.5, x * 1
        y[mask] = x[mask].flip(0) * 2
        y[:, mask[0, :, 0]] += 1
        rows, columns = torch.where(mask[0])
        picked = x[mask[..., 0]], x[:, mask[0]], x[torch.arange(2)[:, None], mask[1, :, 1]], x.masked_select(mask[0])
        return y, rows - columns, torch.argwhere(x[0].round()), *picked

    return module(forward), [(randn(2, 3, 4) + shift,) for shift in (0, -9, 9)]


def decomposed_after_a_mask():
    def forward(m, x):
        y = x[x[:, 0] > 0]
        parts = F.normalize(y), y.flip(0), torch.cat([y, x]).var(0), y @ y.T, y.cumsum(0), y[1:] - y[:-1]
        return *parts, y.repeat(2, 1), torch.arange(y.shape[0]) * y.shape[0], F.glu(y[:, :2]), y.sort(0)[0], y[:2]

    return module(forward), [(randn(6, 3),), (randn(6, 3) - 9,), (torch.cat([randn(5, 3) - 9, torch.ones(1, 3)]),)]


def experts():
    def forward(m, x):
        weights, chosen = m.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows, slots = torch.where(chosen == number)
            total = total.index_add(0, rows, expert(x[rows]) * weights[rows, slots].unsqueeze(1))
        return total

    net = module(forward, router=nn.Linear(8, 4), experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4)))
    return net, [(randn(n, 8),) for n in (6, 2, 11)], ({0: AUTO},)


def uniques():
    def forward(m, x):
        both = {"return_inverse": True, "return_counts": True}
        whole, rows = torch.unique(x, **both), torch.unique(x, dim=0, **both)
        runs = torch.unique_consecutive(x[:, 0], **both), torch.unique_consecutive(x.T, dim=1, **both)
        return whole, rows, runs, x.float().unique(), x[:, 0].bincount(minlength=2), x[:, 1].bincount(x[:, 0] / 2)

    return module(forward), [(ids(9, 2),), (ids(20, 2, below=2),), (ids(2, 2, below=1),)], ({0: AUTO},)


def durations():
    net = module(lambda m, x, counts: m.fc(x.repeat_interleave(counts, 0)), fc=nn.Linear(4, 3))
    return net, [(randn(4, 4), tensor(counts)) for counts in ([2, 0, 3, 1], [0, 0, 0, 0], [1, 4, 4, 2])]


def slices_at_any_item():
    def forward(m, x, where):
        start, end = where.tolist()
        return x[start:] * 1, x[:, :end] * 1, x[start:end:2] * 1, x.roll(start, 1), x.tril(end)

    return module(forward), [(randn(6, 5), tensor(pair)) for pair in ([1, 4], [-2, -1], [9, 0], [-9, 9], [3, 2])]


def items_as_lengths():
    def forward(m, x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 6)
        return (
            x.topk(n)[0],
            torch.ones(n, 2) * n,
            x.narrow(0, 6 - n, n) * 1,
            F.pad(x, (n, 0)),
            x.split([n, 6 - n])[1] * 1,
        )

    return module(forward), [(randn(6), tensor(n)) for n in (3, 1, 6)]


def cache_by_position():
    def forward(m, x, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + 2 <= 12)
        m.keys.narrow(1, start, 2).copy_(m.key(x))
        m.values[:, start : start + 2] = x
        return x @ m.keys.transpose(1, 2) @ m.values, m.keys.narrow(1, start, 1) * 1

    net = module(forward, key=nn.Linear(4, 4), keys=torch.zeros(1, 12, 4), values=torch.zeros(1, 12, 4))
    return net, [(randn(1, 2, 4), tensor(at)) for at in (0, 2, 10, 3)]


def filled_cache():
    def forward(m, x, position):
        m.cache.index_copy_(2, position, x)
        keys = m.cache[:, :, : position[0].item() + 1]
        return (x @ keys.transpose(2, 3)).softmax(-1) @ keys

    return module(forward, cache=torch.zeros(1, 2, 8, 4)), [(randn(1, 2, 1, 4), tensor([at])) for at in range(4)]


def constant_masks():
    def forward(m, x):
        return m.fc(x)[:, m.wanted], x.repeat(100, 100)[torch.ones(300, 300).tril(-290).bool()]

    return module(forward, fc=nn.Linear(3, 5), wanted=tensor([1, 0, 1, 1, 0]).bool()), [(randn(3, 3),)]


def scaled_count():
    def forward(m, x):
        y = x[x > 0]
        return y[: torch.sym_int(y.shape[0] * 0.7)] * 1, torch.ones(torch.sym_int(x.abs().max().item() * 2.3))

    return module(forward), [(randn(200),), (torch.arange(200.0) - 29.5,), (-torch.ones(200),)]


MODELS = [detections, masks_of_every_form, decomposed_after_a_mask, experts, uniques, durations, slices_at_any_item]
MODELS += [items_as_lengths, filled_cache, scaled_count]


@on_every_runner
@pytest.mark.parametrize("build", MODELS)
def test_it_equals_eager_pytorch(build, runner):
    assert agrees(build, runner).describe()["control"]


@in_both_runtimes
@pytest.mark.parametrize("build", [cache_by_position, constant_masks])
def test_positions_and_constant_masks_need_no_size_from_data(build, runner):
    described = agrees(build, runner).describe()
    assert not described["control"] and len(described["steps"]) == 1


def test_one_mask_is_counted_once():
    assert len(agrees(detections, "host").describe()["control"]) == 1


@pytest.mark.parametrize("build", [detections, slices_at_any_item, cache_by_position])
def test_a_saved_export_lowers_alike(build):
    net, calls, *dynamic = build()
    torch.export.save(exported_from(net, calls[0], *dynamic), saved := io.BytesIO())
    session = reload(delegate_sdk.lower(torch.export.load(saved)))
    for args in calls:
        for got, want in zip(session.run(*args), net(*args), strict=True):
            np.testing.assert_allclose(got, want.detach(), atol=1e-5)


def two_masks(m, x, y):
    return x[x > 0] + y[y > 0]


def write_at(m, x, at):
    y = torch.zeros(6)
    y[at.item() : at.item() + 2] = x
    return y


def checked_item(m, x, count):
    torch._check((n := count.item()) == 2)
    return x[:n] * n


def at_least_two(m, x, count):
    torch._check((n := count.item()) >= 2)
    return x[:n][:2] * 1


@in_both_runtimes
@pytest.mark.parametrize(
    ("forward", "good", "bad"),
    [
        (two_masks, (torch.ones(3), torch.ones(3)), (torch.ones(3), tensor([1.0, 1, -1]))),
        (write_at, (randn(2), tensor(1)), (randn(2), tensor(5))),
        (checked_item, (randn(4), tensor(2)), (randn(4), tensor(3))),
        (at_least_two, (randn(4), tensor(3)), (randn(4), tensor(1))),
        (lambda m, x: x[x > 0].max(), (torch.ones(3),), (-torch.ones(3),)),
        (lambda m, n: torch.ones(n.item()), (tensor(2),), (tensor(-1),)),
        (lambda m, x, n: x.repeat_interleave(n), (randn(2), tensor([1, 2])), (randn(2), tensor([-1, 2]))),
    ],
)
def test_data_that_export_ruled_out_are_refused(forward, good, bad, runner):
    with opened(runner, lowered_for(runner, exported_from(module(forward), good))) as run:
        with pytest.raises(delegate_sdk.DelegateError):
            run(*bad)
        np.testing.assert_allclose(run(*good)[0], forward(None, *good))


@in_both_runtimes
def test_the_memory_limit_holds_for_a_size_from_data(runner):
    exported = exported_from(module(lambda m, x, n: x.repeat_interleave(n).cumsum(0)[-1:]), (randn(2), tensor([1, 2])))
    with opened(runner, lowered_for(runner, exported), arena_bytes=1 << 20) as run:
        with pytest.raises(delegate_sdk.DelegateError, match="arena_bytes"):
            run(randn(2), tensor([1, 1 << 30]))
        assert run(torch.ones(2), tensor([3, 4])) == [7]


@in_both_runtimes
@pytest.mark.parametrize("factor", [0.7, 1 / 3, 1.1, 2.9])
def test_a_scaled_size_is_rounded_as_pytorch_rounds_it(factor, runner):
    """170 * 0.7 is just under 119, and 30 * 0.7 is 21."""

    def forward(m, x):
        n = x.shape[2]
        lengths = torch.sym_int(n * 0.1 * 7), round(n * factor / 2), -torch.sym_int(-n / factor)
        return F.interpolate(x, scale_factor=factor), *(torch.ones(length) for length in lengths)

    program = lowered_for(runner, exported_from(module(forward), (randn(1, 1, 40),), ({2: AUTO},)))
    assert not program.describe()["control"]
    with opened(runner, program) as run:
        for x in (randn(1, 1, n) for n in range(10, 200, 5)):
            for got, want in zip(run(x), forward(None, x), strict=True):
                np.testing.assert_array_equal(got, want, strict=True)


def test_a_scaled_size_is_fixed_in_a_bucket():
    net = module(lambda m, x: F.interpolate(x, scale_factor=0.7))
    exported = exported_from(net, (randn(1, 1, 40),), ({2: AUTO},))
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=True, buckets=[{"x": (1, 1, 170)}])
    assert program.describe()["methods"]["forward"]["outputs"][0]["shape"] == [1, 1, 118]


@in_both_runtimes
def test_a_square_root_of_a_size(runner):
    def forward(m, x):
        return x[: torch.sym_int(torch.sym_sqrt(x.shape[0]))] * 2

    with opened(runner, lowered_for(runner, exported_from(module(forward), (randn(20),), ({0: AUTO},)))) as run:
        assert [len(run(randn(n))[0]) for n in (9, 24, 25)] == [3, 4, 5]
