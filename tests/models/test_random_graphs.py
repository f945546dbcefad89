"""Random graphs, some with branches, loops and sizes from data, against PyTorch.

Random subsets of their ops are given to one or two backends.
"""

import functools

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.helpers import assert_close, dequantize, module, reload, rounded
from support.runners import exported_from, lowered_for, opened
from torch._higher_order_ops.scan import scan

import delegate_sdk
from delegate_sdk.hooks import Backend, Qdq, hookimpl

# Every value is [4, 4]. Inputs, weights and scales are small multiples of powers of two, so that sums are
# exact in float32, no rounding depends on their order, and ties are frequent.
STEPS = {
    "add": lambda m, a, b: a + b,
    "sub": lambda m, a, b: torch.sub(a, b, alpha=0.5),
    "maximum": lambda m, a, b: torch.maximum(a, b),
    "relu": lambda m, a, b: a.relu(),
    "clamp": lambda m, a, b: a.clamp(-0.6875, 1.3125),
    "transpose": lambda m, a, b: a.t(),
    "splice": lambda m, a, b: torch.cat([a[:1], b[1:]]),
    "sort": lambda m, a, b: a.sort(1).values,
    "pool": lambda m, a, b: F.max_pool2d(a[None, None], 3, 1, 1)[0, 0],
    "linear": lambda m, a, b: F.linear(a, m.w.float() / 2, m.b),
    "quantized_linear": lambda m, a, b: F.linear(rounded(a, 0.125, 5), dequantize(m.w, 0.5), m.b),
    "quantized_conv": lambda m, a, b: F.conv1d(rounded(a, 0.25)[None], dequantize(m.w[..., None], 0.5))[0],
}


def loop(inner, m, a, b):
    """Runs from zero to three times."""
    count = (a[0] > 0).sum().clamp(max=3)
    step = lambda i, y: (i + 1, fresh(inner(m, y, b).clamp(-4, 4).mul(16).round() / 16))  # noqa: E731
    return torch.while_loop(lambda i, y: i < count, step, (torch.zeros_like(count), fresh(a)))[1]


def chosen_rows(inner, m, a, b):
    rows = (a[:, 0] > 0).nonzero()[:, 0]
    return inner(m, a, b).index_add(0, rows, F.linear(a[rows].relu(), m.w.float() / 2, m.b))


def fresh(x):
    """A body may neither return its operand nor change a tensor's strides."""
    return x.clone(memory_format=torch.contiguous_format)


# Each is built around another step.
CONTROLS = {
    "cond": lambda inner, m, a, b: torch.cond(a[0, 0] > 0, lambda: fresh(inner(m, a, b)), lambda: fresh(b - a)),
    "while": loop,
    "scan": lambda inner, m, a, b: scan(lambda y, row: (fresh(inner(m, b, b) + row), y.amax(0)), fresh(b), fresh(a))[1],
    "rows": chosen_rows,
    "prefix": lambda inner, m, a, b: inner(m, a, b) + b[: (a[1] > 0).sum().item()].sum(0),
}
ROUNDINGS = [None, None, (0.125, 5), (0.25, 0), (0.0625, -100), (0.5, 3)]
picks = st.integers(0, 3)  # counted back from the newest value, so that graphs are deep and share values
steps = st.tuples(st.sampled_from(list(STEPS)), picks, picks, st.sampled_from(ROUNDINGS))
qdq_answers = st.builds(Qdq, folded=st.booleans(), explicit=st.booleans(), edge=st.sampled_from(["inside", "outside"]))


class Fickle:
    """Claims the nodes that a seeded coin picks, and runs them on the reference runtime."""

    def __init__(self, name, coin, qdq):
        self.name, self.coin, self.qdq = name, coin, qdq

    @hookimpl
    def delegate_backend(self):
        return Backend(self.name)

    @hookimpl
    def delegate_qdq(self):
        return self.qdq

    @hookimpl
    def delegate_partition(self):
        return self.coin.random() < 0.6


seeded = functools.partial(
    settings, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
returned = st.lists(st.integers(0, 6), max_size=3)
policies = st.lists(st.tuples(st.randoms(use_true_random=True), qdq_answers), min_size=1, max_size=2)


def model(recipe, also_returned):
    def forward(m, x, y):
        values = [x, rounded(y, 0.125, 5)]
        for (name, a, b, rounding), controls in recipe:
            step = functools.reduce(lambda inner, kind: functools.partial(CONTROLS[kind], inner), controls, STEPS[name])
            operands = [values[~(pick % len(values))] for pick in (a, b)]
            result = step(m, *(map(fresh, operands) if controls else operands))
            values.append(rounded(result, *rounding) if rounding else result)
        return [values[~(pick % len(values))] for pick in (0, *also_returned)]

    torch.manual_seed(0)
    return module(forward, w=torch.randint(-2, 3, (4, 4), dtype=torch.int8), b=torch.randint(-8, 8, (4,)) / 8)


def check(net, policies, count):
    """Returns the exported program, and each call with PyTorch's answer."""
    calls = [tuple(torch.randint(-48, 48, (2, 4, 4)) / 16) for _ in range(count)]
    exported = exported_from(net, tuple(x.clone() for x in calls[0]))
    with torch.compiler.set_stance("force_eager"):
        answers = [(args, net(*args)) for args in calls]
    backends = [Fickle(f"fickle_{index}", *policy) for index, policy in enumerate(policies)]
    session = reload(delegate_sdk.lower(exported, backends), backends=backends)
    for args, want in answers:
        assert_close(session.run(*args), want, rtol=0, atol=0)
    return exported, answers


@seeded(max_examples=25)
@given(st.lists(steps, min_size=3, max_size=10), returned, policies)
def test_any_partition_gives_pytorchs_answer(recipe, also_returned, policies):
    check(model([(step, []) for step in recipe], also_returned), policies, 1)


@seeded(max_examples=12)
@given(
    st.lists(st.tuples(steps, st.lists(st.sampled_from(list(CONTROLS)), max_size=2)), min_size=2, max_size=4),
    returned,
    policies,
)
def test_so_does_one_with_branches_loops_and_sizes_from_data(recipe, also_returned, policies):
    exported, answers = check(model(recipe, also_returned), policies, 4)
    with opened("c", lowered_for("c", exported)) as run:
        for args, want in answers:
            assert_close(run(*args), want, rtol=0, atol=0)
