"""Random graphs, with random subsets of their ops given to one or two backends, against PyTorch."""

import torch
import torch.nn.functional as F
from helpers import assert_close, dequantize, module, reload, rounded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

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


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(steps, min_size=3, max_size=10),
    st.lists(st.integers(0, 6), max_size=3),
    st.lists(st.tuples(st.randoms(use_true_random=True), qdq_answers), min_size=1, max_size=2),
)
def test_any_partition_gives_pytorchs_answer(recipe, also_returned, policies):
    def forward(m, x, y):
        values = [x, rounded(y, 0.125, 5)]
        for name, a, b, rounding in recipe:
            result = STEPS[name](m, values[~(a % len(values))], values[~(b % len(values))])
            values.append(rounded(result, *rounding) if rounding else result)
        return [values[~(pick % len(values))] for pick in (0, *also_returned)]

    torch.manual_seed(0)
    net = module(forward, w=torch.randint(-2, 3, (4, 4), dtype=torch.int8), b=torch.randint(-8, 8, (4,)) / 8)
    args = tuple(torch.randint(-48, 48, (2, 4, 4)) / 16)
    backends = [Fickle(f"fickle_{index}", *policy) for index, policy in enumerate(policies)]
    program = delegate_sdk.lower(torch.export.export(net, tuple(x.clone() for x in args)), backends)
    assert_close(reload(program, backends=backends).run(*args), net(*args), rtol=0, atol=0)
