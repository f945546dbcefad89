"""State, methods, changed inputs, the nesting of calls, and what a file holds."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from support.helpers import assert_close, check, module, reload
from support.model_cases import file_size, on_every_backend
from torch import nn, randn
from torch.export import export

import delegate_sdk
from delegate_sdk import InputError, UnsupportedError


def accumulate(m, x):
    return m.total.add_(x) * 1


@on_every_backend
def test_reset_restores_state_and_sessions_have_their_own(backends):
    net, x = module(accumulate, total=torch.full((3,), 10.0)), torch.ones(3)
    program = delegate_sdk.lower(export(net, (x,)), backends)
    net(x)
    first, second = reload(program), reload(program)
    assert [first.run(x)[0], first.run(x)[0], second.run(x)[0]] == [11, 12, 11]
    first.reset()
    assert [first.run(x)[0], second.run(x)[0]] == [11, 12]


@on_every_backend
def test_methods_share_weights_and_state_under_any_name(backends, tmp_path):
    fc, total, x = nn.Linear(128, 128), randn(128), randn(128)
    add = module(lambda m, x: m.total.add_(m.fc(x)) * 1, fc=fc, total=total)
    peek = module(lambda m: m.inner.fc(m.inner.total), inner=add)
    program = delegate_sdk.lower({"add": export(add, (x,)), "peek": export(peek, ())}, backends)
    assert list(program.state) == ["total"]
    assert file_size(program, tmp_path) < 1.2 * fc.weight.nbytes
    methods = reload(program).methods
    with torch.no_grad():
        for _ in range(2):
            assert_close(methods["peek"](), peek())
            assert_close(methods["add"](x), add(x))


def test_equal_buffers_of_one_name_are_one_state_and_unequal_ones_are_refused():
    x = torch.ones(3)
    first, same, other = (export(module(accumulate, total=torch.full((3,), start)), (x,)) for start in (1.0, 1.0, 2.0))
    methods = reload(delegate_sdk.lower({"a": first, "b": same})).methods
    assert [methods["a"](x)[0], methods["b"](x)[0]] == [2, 3]
    with pytest.raises(UnsupportedError, match=r"total of b.*another type or value"):
        delegate_sdk.lower({"a": first, "b": other})


def test_a_buffer_that_views_state_is_refused():
    total = randn(4)
    programs = {"add": export(module(accumulate, total=total), (randn(4),))}
    programs["peek"] = export(module(lambda m: m.part * 2, part=total[1:]), ())
    with pytest.raises(UnsupportedError, match="view of the state total"):
        delegate_sdk.lower(programs)


def test_a_cache_that_only_strict_export_records_as_state():
    class Cache:
        total = torch.zeros(3)

    net = module(lambda m, x: m.cache.total.add_(x) * 1, total=Cache.total, cache=Cache())
    session = reload(delegate_sdk.lower(export(net, (randn(3),), strict=True)))
    assert [session.run(torch.ones(3))[0] for _ in range(2)] == [1, 2]
    with pytest.raises(UnsupportedError, match="export with strict=True"):
        delegate_sdk.lower(export(net, (randn(3),)))


def test_a_refused_call_leaves_state_alone():
    session = reload(delegate_sdk.lower(export(module(accumulate, total=torch.zeros(3)), (randn(3),))))
    with pytest.raises(InputError):
        session.run(torch.ones(4))
    assert session.run(torch.ones(3))[0] == 1


CACHE_WRITES = {
    "index_copy": lambda cache, at, rows: cache.index_copy_(0, at, rows),
    "index_put": lambda cache, at, rows: cache.index_put_((at,), rows),
    "scatter": lambda cache, at, rows: cache.scatter_(0, at[:, None].expand(2, 3), rows),
}


@on_every_backend
@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_position_out_of_range_leaves_whole_state_or_asks_for_a_reset(backends, write):
    def step(m, at, x):
        for cache in (m.long, m.short):  # so that one takes the position and the other refuses it
            CACHE_WRITES[write](cache, at, x)
        return m.calls.add_(1) + m.long.sum() + m.short.sum()

    net, x = module(step, long=torch.zeros(8, 3), short=torch.zeros(4, 3), calls=torch.zeros(1)), torch.ones(2, 3)
    session = reload(delegate_sdk.lower(export(net, (torch.tensor([0, 1]), x)), backends))
    for wrong in ([3, 4], [2, 8], [2, -9], [2, 2**40], [-(2**63), 2]):
        with pytest.raises(InputError, match="out of range"):
            session.run(np.array(wrong), x)
        try:
            result = session.run(np.array([0, 1]), x)
        except delegate_sdk.DelegateError as error:
            assert "call session.reset()" in str(error)
            session.reset()
            result = session.run(np.array([0, 1]), x)
        assert result.tolist() == [13]
        session.reset()


def test_a_norm_in_training_mode_updates_its_statistics():
    net = module(lambda m, x: m.norm(x) + m.norm.running_mean, norm=nn.BatchNorm1d(3)).train()
    check(net, randn(5, 3) + 4, more=[(randn(5, 3),)])


def test_in_place_ops_through_aliases_of_inputs_and_state():
    def forward(m, x):
        m.total.view(-1).add_(1).relu_()
        return m.drop(x).mul_(2) + x.float().contiguous().add_(1) + m.total

    net, x = module(forward, total=randn(2, 2), drop=nn.Dropout()), randn(2, 2)
    session, twin = reload(delegate_sdk.lower(export(net, (x.clone(),)))), x.clone()
    for _ in range(2):
        assert_close(session.run(x), net(twin))
        torch.testing.assert_close(x, twin)


def test_a_write_after_a_dropout_in_a_sequential_model():
    check(nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.ReLU(inplace=True)).eval(), randn(2, 3))


@on_every_backend
def test_an_input_that_the_model_changes_is_changed(backends):
    net = module(lambda m, x, y: x.add_(y).sum(0))
    session = reload(delegate_sdk.lower(export(net, (randn(2, 3), randn(2, 3))), backends))
    whole, ones = np.zeros((3, 4), np.float32), np.ones((2, 3), np.float32)
    assert session.run(whole[:, ::2].T, ones).tolist() == [2, 2, 2]
    assert whole.tolist() == [[1, 0, 1, 0]] * 3
    for x, problem in [(np.broadcast_to(whole[0, :3], (2, 3)), "read-only"), (ones, "shares memory with y")]:
        with pytest.raises(InputError, match=problem):
            session.run(x, ones)


@dataclasses.dataclass(slots=True)
class Sample:
    features: torch.Tensor
    weight: torch.Tensor | None = None


torch.export.register_dataclass(Sample, serialized_type_name="tests.Sample")
Pair = collections.namedtuple("Pair", "low high")


def test_dataclasses_and_named_tuples():
    net = module(lambda m, sample, pair: (Sample(sample.features * 2, pair.low), Pair(pair.high, pair.low)))
    sample, pair = Sample(randn(2)), Pair(randn(3), randn(4))
    session = reload(delegate_sdk.lower(export(net, (sample, pair))))
    for given in (sample, {"features": sample.features.numpy()}):
        first, second = session.run(pair=pair, sample=given)
        assert_close(first, {"features": sample.features * 2, "weight": pair.low})
        assert_close((second.low, second.high), (pair.high, pair.low))
    with pytest.raises(InputError, match="sample must be a dict with the keys"):
        session.run(Sample(randn(2), randn(2)), pair)


def test_hugging_face_outputs_come_back_as_dicts():
    from transformers.modeling_outputs import BaseModelOutput

    net, x = module(lambda m, x: BaseModelOutput(last_hidden_state=x + 1, attentions=(x, -x))), randn(2)
    result = reload(delegate_sdk.lower(export(net, (), {"x": x}))).run(x=x)
    assert_close(result, {"last_hidden_state": x + 1, "attentions": (x, -x)})


def test_results_are_the_callers_own():
    net, x = module(lambda m, x: (x, m.table, *[x + 1] * 2), table=torch.ones(2)), np.zeros(2, np.float32)
    session = reload(delegate_sdk.lower(export(net, (randn(2),))))
    results = session.run(x)
    for result in results:
        result += 5
    assert [result[0] for result in (*results, *session.run(x))] == [5, 6, 6, 6, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "x is missing"),
        ((randn(2), randn(2)), {}, "takes 1 inputs by position"),
        ((randn(2),), {"x": randn(2)}, "given twice"),
        ((), {"y": randn(2)}, "y is not one of"),
        ((randn(2).double(),), {}, "must be float32, and got float64"),
        ((randn(2, 1),), {}, "must have rank 1"),
        ((randn(3),), {}, "export with dynamic_shapes"),
        (([1.0, 2.0],), {}, "numpy array or CPU tensor"),
    ],
)
def test_wrong_calls_are_named(args, kwargs, message):
    session = reload(delegate_sdk.lower(export(module(lambda m, x: x + 1), (randn(2),))))
    with pytest.raises(InputError, match=message):
        session.run(*args, **kwargs)


def test_an_input_exported_by_keyword_is_asked_for_by_keyword():
    x = randn(2)
    session = reload(delegate_sdk.lower(export(module(lambda m, x, mask: x * mask), (x,), {"mask": randn(2)})))
    with pytest.raises(InputError, match=r"by position \(x\), and got 2; pass \(mask\) by keyword"):
        session.run(x, x)


def test_a_change_to_a_lazily_negated_input_is_not_lost():
    session = reload(delegate_sdk.lower(export(module(lambda m, x: x.add_(1) * 2), (randn(2),))))
    with pytest.raises(InputError, match="changes its input x"):
        session.run(torch.complex(randn(2), randn(2)).conj().imag)


@on_every_backend
def test_tied_weights_are_stored_once_and_unused_ones_never(backends, tmp_path):
    def forward(m, ids):
        m.unused(m.table(ids))
        return m.head(m.table(ids)) + m.table(ids) @ m.table.weight.T

    net = module(forward, table=nn.Embedding(500, 64), head=nn.Linear(64, 500), unused=nn.Linear(64, 900))
    net.head.weight = net.table.weight
    program = check(net, torch.arange(3), backends=backends, atol=1e-4)
    assert file_size(program, tmp_path) < 1.15 * net.table.weight.nbytes


@on_every_backend
def test_folding_does_not_grow_the_file(backends, tmp_path):
    def forward(m, x):
        return x + torch.ones(600, 600).tril() + m.row.expand(600, 600) * m.row[:, None] + m.row.repeat(600, 1)

    assert file_size(check(module(forward, row=randn(600)), randn(600), backends=backends), tmp_path) < 100_000
