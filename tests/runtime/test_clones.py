"""`session.clone()`: state of its own, and everything else shared."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.fake_backends import backend
from support.small_graphs import chain, floats

from delegate_sdk import DelegateError, ops
from delegate_sdk.hooks import Executable

from .served_models import (
    assert_right,
    each_runner,
    eventually,
    lower,
    noise,
    on_linux,
    program,
    resident_bytes,
    scripted,
    serve,
    stateful_program,
    tasks,
)

FIRST, ONES = np.array([0]), np.ones(3, np.float32)


@each_runner
def test_a_clone_starts_from_the_exported_state_and_goes_its_own_way(runner):
    def count(session):
        return [session.run(noise(), FIRST)[1].item() for _ in range(5)]

    parent = serve(stateful_program(runner))
    count(parent)
    clones = [parent.clone(), parent.clone().clone()]
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count, [parent, *clones])) == [[6, 7, 8, 9, 10], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]
    clones[0].reset()
    assert [count(session)[0] for session in (parent, *clones)] == [11, 1, 6]


@each_runner
def test_a_clone_outlives_its_parent(runner):
    parent = serve(program(runner))
    clone = parent.clone()
    parent.close()
    assert_right(clone.run, runner)
    for closed in (lambda: parent.run(noise()), parent.clone):
        with pytest.raises(DelegateError, match="closed"):
            closed()


def test_executables_and_plans_are_shared_and_are_closed_with_the_last_session():
    (parent, executable), planned = scripted(), []
    executable.planning = lambda: planned.append(1)
    clone = parent.clone()
    assert parent.run(ONES)[0].tolist() == clone.run(ONES)[0].tolist() == [-1] * 3 and len(planned) == 1
    parent.close(), parent.close()
    assert executable.closes == 0
    del clone
    assert executable.closes == 1


@on_linux
def test_clones_share_weights_and_threads():
    lowered, x = program("xnnpack_like", rows=64, width=1024), noise(0, 64, 1024)
    before, parent = tasks(), serve(lowered, threads=3)
    parent.run(x)
    workers, resident = tasks() - before, resident_bytes()
    clones = [parent.clone() for _ in range(20)]
    assert all(np.array_equal(clone.run(x)[0], parent.run(x)[0]) for clone in clones)
    assert tasks() - before == workers and resident_bytes() - resident < 4 << 20  # one layer's weights
    for session in (parent, *clones):
        session.close()
    eventually(lambda: workers.isdisjoint(tasks()))


def test_a_backend_that_holds_state_in_python_is_loaded_for_each_clone():
    class Counting(Executable):
        def __init__(self, shared):
            self.shared, self.closed = shared, False
            made.append(self)
            self.reset()

        def plan(self, graph):
            def run(inputs, outputs):
                outputs[0][...] = self.shared["calls"] = self.shared["calls"] + 1

            return run

        def reset(self):
            self.shared["calls"] = 0

        def close(self):
            self.closed = True

    made, plugin = [], backend(["neg"], load=lambda shared: Counting(shared))
    parent = serve(lower(chain(floats(1), ops.OPS["neg"]()), plugin), plugin)
    clone = parent.clone()
    assert [session.run(ONES[:1])[0].item() for session in (parent, parent, clone, parent)] == [1, 2, 1, 3]
    parent.close()
    assert [executable.closed for executable in made] == [True, False] and clone.run(ONES[:1])[0].item() == 2
