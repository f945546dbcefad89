"""Random numbers: their distributions against PyTorch's, and what seeds promise."""

import ctypes
import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import module, reload, to_numpy
from support.runners import c_session, in_both_runtimes, lowered_for, opened
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk.testing.c_runtime import call

from .distributions import assert_same_distribution

pytestmark = pytest.mark.filterwarnings("ignore:the model was exported in training mode")

ROWS = 4000  # each is one draw
WEIGHTS = torch.tensor([0.1, 0, 0.6, 0.3])
SPREAD = torch.tensor([0.2, 4, 10, 3000])
DRAWS = {
    "rand": torch.rand_like,
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "complex": lambda x: torch.randn_like(x, dtype=torch.complex64),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal_": lambda x: x.clone().normal_(1, 3),
    "normal": lambda x: torch.normal(x, x + 1) + torch.normal(2.0, x) + torch.normal(1.0, 0.5, x.shape),
    "randint": lambda x: torch.randint(-3, 4, x.shape) + torch.randint_like(x, 3),
    "random_": lambda x: torch.cat(
        [x.byte().random_(), x.long().random_(5), x.bool().random_(), x.long().random_()], 1
    ),
    "bernoulli": lambda x: torch.bernoulli(x) + 2 * x.clone().bernoulli_(0.2),
    "one of many": lambda x: torch.multinomial(x, 1),
    "with replacement": lambda x: torch.multinomial(x * 7, 5, True),
    "without replacement": lambda x: torch.multinomial(x, 3),
    "exponential": lambda x: x.clone().exponential_(3),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "gumbel": lambda x: F.gumbel_softmax(x, 0.7),
    "poisson": lambda x: torch.poisson(torch.cat([x, x * 0 + SPREAD], 1)),
    "gamma": lambda x: torch._standard_gamma(x * 0 + SPREAD),
    "dirichlet": lambda x: torch._sample_dirichlet(x * 3 + 0.2),
    "binomial": lambda x: torch.binomial(x * 0 + torch.tensor([7.0, 5, 40, 9000]), x),
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout(x + 1, 0.6, inplace=True),
    "channel dropout": lambda x: F.dropout1d(x.view(-1, 2, 2), 0.4),
    "alpha dropout": lambda x: (
        F.alpha_dropout(x, 0.3, True) + F.feature_alpha_dropout(x.view(-1, 1, 4), 0.2, True)[:, 0]
    ),
    "rrelu": lambda x: F.rrelu(x - 0.2, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 2)] * 3, dropout_p=0.4),
    "vmap": torch.vmap(lambda row: row + torch.rand(4), randomness="different"),
}


@functools.cache
def all_draws():
    net, x = module(lambda m, x: [draw(x) for draw in DRAWS.values()]), WEIGHTS.repeat(ROWS, 1)
    torch.manual_seed(0)
    return export(net, (x,)), x, net(x)


@in_both_runtimes
def test_distributions_are_pytorchs(runner):
    exported, x, expected = all_draws()
    with opened(runner, lowered_for(runner, exported)) as run:
        results = run(x)
    for name, ours, theirs in zip(DRAWS, results, map(to_numpy, expected), strict=True):
        assert (name, ours.dtype, ours.shape) == (name, theirs.dtype, theirs.shape)
        try:
            assert_same_distribution(ours, theirs, 1e-5)
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")
    chosen = dict(zip(DRAWS, results, strict=True))
    assert 1 not in chosen["one of many"] and 1 not in chosen["with replacement"]
    assert (np.sort(chosen["without replacement"]) == [0, 2, 3]).all()


@pytest.mark.parametrize("spoil", [lambda x: x + 0.1, lambda x: x * 1.1, lambda x: x[:, :1].repeat(40, 1), np.round])
def test_the_statistic_tells_distributions_apart(spoil):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 256, 40))
    assert_same_distribution(ours, theirs)
    with pytest.raises(AssertionError):
        assert_same_distribution(spoil(ours), theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_uniform_never_reaches_its_end(dtype):
    net = module(lambda m, x: (torch.rand_like(x), x.clone().uniform_(2, 3) - 2, x.clone().exponential_()))
    *uniforms, waits = reload(delegate_sdk.lower(export(net, (x := torch.zeros(50_000, dtype=dtype),)))).run(x)
    for numbers in (x.astype(np.float32) for x in uniforms):
        assert numbers.min() >= 0 and numbers.max() < 1 and abs(numbers.mean() - 0.5) < 0.015
    assert waits.astype(np.float32).min() > 0


def test_permutations_of_a_dynamic_length():
    net = module(lambda m, x: torch.randperm(x.shape[0]))
    session = reload(delegate_sdk.lower(export(net, (torch.zeros(5),), dynamic_shapes=({0: Dim("n")},))))
    assert sorted(session.run(torch.zeros(70))) == list(range(70))
    assert len({tuple(session.run(torch.zeros(3))) for _ in range(100)}) == 6


@in_both_runtimes
def test_invalid_probabilities_raise(runner):
    net = module(lambda m, p, q: (torch.multinomial(p, 2, True), torch.bernoulli(q)))
    with opened(runner, lowered_for(runner, export(net, (WEIGHTS, WEIGHTS.clone())))) as run:
        for bad in (-WEIGHTS, WEIGHTS * 0, WEIGHTS / 0, WEIGHTS + torch.inf, WEIGHTS - 0.01):
            with pytest.raises(delegate_sdk.DelegateError, match="multinomial's probabilities"):
                run(bad, WEIGHTS)
        with pytest.raises(delegate_sdk.DelegateError, match="bernoulli's probabilities"):
            run(WEIGHTS, WEIGHTS + 1)


@functools.cache
def drawing_methods():
    def looped(m, x):
        def step(i, rows):
            return i + 1, torch.cat([rows[1:], torch.rand(1, 4, dtype=x.dtype)])

        chosen = torch.cond(x.sum() < 1, torch.rand_like, lambda x: x + 1, (x,))
        rows = while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]
        return chosen, rows, scan(lambda h, row: (h + 1, torch.rand_like(row)), x[0].clone(), x)[1]

    x = torch.zeros(3, 4, dtype=torch.float64)
    plain = module(lambda m, x: (torch.rand_like(x), torch.rand_like(x), torch.rand(50_000, dtype=x.dtype)))
    return {"forward": export(plain, (x,)), "looped": export(module(looped), (x,))}, x.numpy()


def numbers_of(run):
    return np.concatenate([y.ravel() for method in ("forward", "looped") * 2 for y in run(method)])


def test_no_draw_repeats_and_a_seed_decides_them_all():
    methods, x = drawing_methods()
    session = reload(delegate_sdk.lower(methods), seed=7)

    def numbers(session):
        return numbers_of(lambda method: session.methods[method](x))

    first = numbers(session)
    assert len(np.unique(first)) == len(first)
    assert np.array_equal(numbers(session.clone()), first)
    assert not np.isin(numbers(session.clone(seed=2**64 - 1)), first).any()
    assert not np.isin(numbers(session), first).any()
    session.reset()
    assert np.array_equal(numbers(session), first)


@pytest.mark.parametrize("threads", [1, 3])
def test_python_and_c_draw_the_same_numbers(threads):
    (methods, x), seed = drawing_methods(), 2**63 + 5
    host, program = reload(delegate_sdk.lower(methods), seed=seed), lowered_for("c", methods)
    expected, delegated = numbers_of(lambda name: host.methods[name](x)), reload(program, seed=seed, threads=threads)
    assert np.array_equal(numbers_of(lambda name: delegated.methods[name](x)), expected)
    with c_session(program, threads=threads) as session:
        call("dlg_session_seed", session.session, ctypes.c_uint64(seed))
        for _ in range(2):
            assert np.array_equal(numbers_of(lambda name: session.run(x, method=name)), expected)
            call("dlg_session_reset", session.session)


def test_training_mode_is_warned_of_once():
    def forward(m, x):
        return m.drop(m.drop(x)) + torch.randn(3)

    net, x = module(forward, drop=nn.Dropout()), torch.ones(3)
    training, evaluating = export(net.train(), (x,)), export(net.eval(), (x,))
    with warnings.catch_warnings(record=True, action="always") as caught:
        delegate_sdk.lower(evaluating)
        assert not caught
        delegate_sdk.lower({"first": training, "second": training})
    (warning,) = caught
    assert "test_random.py" in str(warning.message) and "model.eval()" in str(warning.message)
    assert warning.filename == __file__


def test_torch_compile_honours_manual_seed():
    from delegate_sdk.tools.torch_compile import backend

    compiled = torch.compile(lambda x: x + torch.randn_like(x), backend=backend, options={"backends": []})
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([compiled(torch.zeros(5)).tolist() for _ in range(2)])
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]
