"""Branches and loops, against eager PyTorch."""

import threading

import numpy as np
import pytest
import torch
from support.ctrl_c import ctrl_c_after
from support.helpers import module, reload
from support.runners import agrees, c_session, exported_from, in_both_runtimes, lowered_for, on_every_runner, opened
from torch import nn, randn, tensor
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import delegate_sdk
from delegate_sdk.hooks import Backend, Executable, hookimpl
from delegate_sdk.testing import c_runtime

AUTO = Dim.AUTO


def zero():
    return torch.zeros((), dtype=torch.int64)


def two_heads():
    def forward(m, x):
        return torch.cond(x.mean() > 0, lambda y: m.light(y), lambda y: m.heavy(y).relu(), (m.stem(x),)) + 1

    net = module(forward, stem=nn.Linear(6, 8), light=nn.Linear(8, 3), heavy=nn.Linear(8, 3))
    return net, [(randn(2, 6) + 2,), (randn(5, 6) - 2,), (randn(3, 6) + 2,)], ({0: AUTO},)


def branch_on_a_size():
    def forward(m, x):
        return torch.cond(x.shape[2] > 6, lambda x: m.conv(x).amax(2), lambda x: x.sum(2), (x,))

    net = module(forward, conv=nn.Conv1d(2, 2, 1))
    return net, [(randn(1, 2, n),) for n in (9, 2, 7, 6)], ({2: AUTO},)


def branches_of_different_sizes():
    def forward(m, x):
        picked = torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x[x[:, 0] > -1] + 1, (x,))
        return m.fc(picked)

    return module(forward, fc=nn.Linear(3, 2)), [(randn(6, 3) + shift,) for shift in (3, -1, -9)]


def branch_that_counts():
    def forward(m, x):
        def counted(x):
            m.total[1:].add_(x[1:])
            return x + m.total

        return torch.cond(x.sum() > 0, counted, lambda x: x * 2, (x,)), m.total * 1

    return module(forward, total=torch.ones(3)), [(randn(3) + shift,) for shift in (3, -3, 3)]


def refinement():
    def forward(m, x, count):
        return torch.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, (m.cell(h) + x).tanh()), (zero(), x * 1))

    calls = [(randn(rows, 5), tensor(count)) for rows, count in ((2, 3), (4, 0), (3, 7))]
    return module(forward, cell=nn.Linear(5, 5)), calls, ({0: AUTO}, None)


def loop_with_a_python_counter():
    def forward(m, x):
        def step(i, y):
            y = y.clone()
            y[i] = m.fc(x[i]) + i
            return i + 1, y

        count, y = torch.while_loop(lambda i, y: i < x.shape[0], step, (0, torch.zeros_like(x)))
        return y * count

    return module(forward, fc=nn.Linear(2, 2)), [(randn(n, 2),) for n in (3, 5)], ({0: AUTO},)


def loop_that_fills_a_cache():
    def forward(m, x, count):
        def step(i, h):
            m.cache.index_copy_(0, i[None], h[None])
            return i + 1, (h + m.cache.sum(0)).tanh()

        return torch.while_loop(lambda i, h: i < count, step, (zero(), x * 1))[1], m.cache * 1

    return module(forward, cache=torch.zeros(4, 3)), [(randn(3), tensor(count)) for count in (2, 0, 4, 1)]


def loop_that_swaps():
    def forward(m, a, b, count):
        return torch.while_loop(lambda i, a, b: i < count, lambda i, a, b: (i + 1, b * 1, a * 1), (zero(), a, b))

    return module(forward), [(randn(3), randn(3), tensor(count)) for count in (3, 0, 2)]


def growing_prefix():
    def forward(m, x):
        def step(i, total):
            return i + 1, total + m.fc(x[: i.item()]).sum(0)

        return torch.while_loop(lambda i, _: i < 40, step, (zero(), torch.zeros(2)))[1]

    return module(forward, fc=nn.Linear(3, 2)), [(randn(40, 3) / 8,), (randn(40, 3) / 8,)]


def recurrence():
    def forward(m, x):
        def step(h, u):
            h = h * m.decay + m.fc(u)
            return h, h.tanh() * u.sum()

        return scan(step, torch.zeros(2, 4), x, reverse=True)

    net = module(forward, fc=nn.Linear(3, 4), decay=torch.rand(4))
    return net, [(randn(n, 2, 3),) for n in (6, 2, 1)], ({0: AUTO},)


def mapped_branches():
    def forward(m, x, y):
        return map_rows(lambda row, y: torch.cond(row.sum() > 0, lambda: m.fc(row), lambda: row * y), x, y)

    return module(forward, fc=nn.Linear(4, 4)), [(randn(n, 4), randn(4)) for n in (5, 9)], ({0: AUTO}, None)


def loops_in_a_branch_in_a_loop():
    def forward(m, x):
        def halved(x):
            return torch.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x * 1,))[0]

        def step(total, row):
            return total + torch.cond(row[0] > 0, halved, lambda x: x.neg(), (row,)), total * 1

        return scan(step, torch.zeros(3), x)

    return module(forward), [(20 * randn(5, 3),), (20 * randn(5, 3),)]


MODELS = [
    *(two_heads, branch_on_a_size, branches_of_different_sizes, branch_that_counts, refinement),
    *(loop_with_a_python_counter, loop_that_fills_a_cache, loop_that_swaps, growing_prefix, recurrence),
    *(mapped_branches, loops_in_a_branch_in_a_loop),
]


@on_every_runner
@pytest.mark.parametrize("build", MODELS)
def test_it_equals_eager_pytorch(build, runner):
    assert agrees(build, runner).describe()["control"]


def test_bodies_are_delegated_with_their_weights_as_constants():
    described = agrees(two_heads, "xnnpack_like").describe()
    assert {step["backend"] for step in described["steps"]} == {"xnnpack_like"}
    inside = [(step["within"], step["ops"], len(step["inputs"])) for step in described["steps"] if step["within"]]
    assert inside == [(["cond: true"], ["linear"], 1), (["cond: false"], ["linear", "relu"], 1)]


class Counting(Executable):
    """A backend that takes linear layers, and notes which of them run."""

    def __init__(self):
        self.ran, self.offered = [], set()

    @hookimpl
    def delegate_backend(self):
        return Backend("counting")

    @hookimpl
    def delegate_partition(self, node):
        self.offered.add(node.op.name)
        return node.op.name == "linear"

    @hookimpl
    def delegate_load(self):
        return self

    def plan(self, graph):
        def run(inputs, outputs):
            self.ran.append(graph.nodes[0].name)
            outputs[0][...] = delegate_sdk.ops.interpreter(graph)(*inputs)[0]

        return run


def test_a_branch_that_is_not_taken_does_no_work_and_no_backend_is_offered_control():
    (net, calls, _), backend = two_heads(), Counting()
    reload(delegate_sdk.lower(exported_from(net, calls[0]), [backend]), backends=[backend]).run(*calls[0])
    assert backend.ran == ["linear", "cond.true.linear_1"]
    assert "control" not in backend.offered


def test_a_bucket_settles_a_branch_on_a_size():
    net, calls, dynamic = branch_on_a_size()
    exported = exported_from(net, calls[0], dynamic)
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=True, buckets=[{"x": (1, 2, n)} for n in (2, 9)])
    assert not program.describe()["control"]
    for (x,) in calls[:2]:
        np.testing.assert_allclose(reload(program).run(x), net(x).detach(), atol=1e-5)


def test_strict_lowering_names_the_host_work_in_a_body():
    net, calls, _ = two_heads()
    with pytest.raises(delegate_sdk.UnsupportedError, match=r"cond\.false\.relu \(relu\): counting"):
        delegate_sdk.lower(exported_from(net, calls[0]), [Counting()], strict=True)


@pytest.fixture(scope="module")
def counter():
    net = module(lambda m, count: torch.while_loop(lambda i: i != count, lambda i: (i + 1,), (zero(),))[0])
    return exported_from(net, (tensor(3),))


@in_both_runtimes
def test_a_limit_stops_a_runaway_loop(counter, runner):
    with opened(runner, lowered_for(runner, counter), iterations=50) as run:
        with pytest.raises(delegate_sdk.DelegateError, match=r"passes the limit of 50 iterations.*iterations"):
            run(tensor(-1))
        assert [run(tensor(50)), run(tensor(50))] == [[50], [50]]


@in_both_runtimes
def test_a_scan_past_the_limit_is_refused(runner):
    with opened(runner, agrees(recurrence, runner), iterations=5) as run:
        with pytest.raises(delegate_sdk.DelegateError, match="limit of 5 iterations"):
            run(randn(6, 2, 3))
        assert run(randn(5, 2, 3))[0].shape == (2, 4)


def test_ctrl_c_interrupts_a_loop(counter):
    session = reload(lowered_for("xnnpack_like", counter))
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.05):
        session.run(-1)
    assert session.run(4) == 4


def test_another_thread_interrupts_a_loop_in_c(counter):
    with c_session(lowered_for("c", counter), max_iterations=2**62) as session:
        stopped = threading.Event()

        def interrupt():
            while not stopped.wait(0.01):
                c_runtime.library().dlg_session_interrupt(session.session)

        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(c_runtime.CError, match="was interrupted"):
            session.run(np.array(-1))
        stopped.set()
        thread.join()
        assert session.run(np.array(4)) == [4]


def test_a_refused_op_in_a_body_is_listed_with_the_others():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: x.hash_tensor().float(), lambda x: x.sum(), (x,)), x.hash_tensor()

    with pytest.raises(delegate_sdk.UnsupportedError, match=r"(?s)cond\.true\.hash_tensor.*\n  hash_tensor"):
        delegate_sdk.lower(exported_from(module(forward), (randn(3),)))
