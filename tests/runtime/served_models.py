"""A small model for the host and for each backend, and ways to watch a session that serves it. No torch."""

import functools
import gc
import os
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from support.fake_backends import backend, load
from support.small_graphs import F32, floats, linear

from delegate_sdk import ops
from delegate_sdk.hooks import Executable
from delegate_sdk.ir import Graph, TensorType, symbol
from delegate_sdk.ir.signature import Tree
from delegate_sdk.lowering.pipeline import find_buckets, find_targets, lower_graphs, positional_signature
from delegate_sdk.ops.rowwise import DequantizeRowwise, QuantizeRowwise

RUNNERS = ("host", "xnnpack_like", "nnpi_like", "cuda_dq")
ROWS, WIDTH, SLOTS = 64, 128, 8
WAIT = 60  # seconds after which something has hung
each_runner = pytest.mark.parametrize("runner", RUNNERS)
on_linux = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads /proc: run it on Linux")


def body(runner, rows=ROWS, width=WIDTH):
    graph, rng = Graph(), np.random.default_rng(0)
    x = graph.input("x", floats(rows, width))
    if runner == "cuda_dq":
        graph.outputs = [graph.add(DequantizeRowwise(), graph.add(QuantizeRowwise(), x))]
    else:
        graph.outputs = [linear(graph, rng, graph.add(ops.OPS["relu"](), linear(graph, rng, x, width)), width)]
    return graph


def lower(graph, runner, signature=None, state=None, sizes=None):
    """`sizes` are the buckets of a backend that needs them."""
    targets = find_targets([] if runner == "host" else [runner], None)
    names = tuple(value.name for value in graph.inputs)
    plain = positional_signature(graph)
    methods = {"forward": (graph, signature or plain._replace(arguments=plain.arguments._replace(keys=names)))}
    buckets = find_buckets(sizes, None, targets) if runner == "nnpi_like" else None
    return lower_graphs(methods, state or {}, targets, False, buckets=buckets)


@functools.cache
def program(runner, dynamic=False, rows=ROWS, width=WIDTH):
    graph = body(runner, symbol("rows", 1) if dynamic else rows, width)
    lowered = lower(graph, runner, sizes=[{"rows": rows}] if dynamic else None)
    assert [step.backend or "host" for step in lowered.methods["forward"].variants[0].steps] == [runner]
    return lowered


@functools.cache
def stateful_program(runner):
    """(x, index) -> (model(x), calls so far, cache), having written the number of calls at cache[index] in place."""
    graph = body(runner)
    index = graph.input("index", TensorType(np.dtype("int64"), (1,)))
    signature = positional_signature(graph)
    count, cache = graph.input("count", floats(1)), graph.input("cache", floats(SLOTS))
    count = graph.add(ops.OPS["add"](), count, graph.constant(np.ones(1, F32)))
    cache = graph.add(ops.Put(), cache, index, count)
    graph.outputs = [*graph.outputs, count, cache, count, cache]
    names = ("count", "cache")
    signature = signature._replace(result=Tree("tuple", (Tree("tensor"),) * 3), reads=names, writes=names)
    return lower(graph, runner, signature, {"count": np.zeros(1, F32), "cache": np.zeros(SLOTS, F32)})


def serve(lowered, *backends, threads=2, **settings):
    used = {step.backend for method in lowered.methods.values() for v in method.variants for step in v.steps}
    options = {"cuda_dq": {"device": "cpu"}} if "cuda_dq" in used else None
    return load(lowered, *backends, threads=threads, options=options, **settings)


def noise(seed=0, rows=ROWS, width=WIDTH):
    return np.random.default_rng(seed).standard_normal((rows, width), F32)


@functools.cache
def expected(runner, seed, rows):
    return ops.interpreter(body(runner, rows))(noise(seed, rows))[0]


def assert_right(run, runner, seed=0, rows=ROWS):
    # Backends add up a row's products in another order.
    np.testing.assert_allclose(run(noise(seed, rows))[0], expected(runner, seed, rows), 1e-4, 1e-4)


class Scripted(Executable):
    """Runs `neg` and `put` in place as the reference does, and then calls `during`."""

    updates_in_place = True

    def __init__(self, thread_safe=True):
        self.thread_safe, self.closes = thread_safe, 0
        self.during = self.planning = lambda: None

    @property
    def plugin(self):
        return backend(("neg", "put"), "scripted", load=lambda: self)

    def plan(self, graph):
        self.planning()

        def run(inputs, outputs):
            for output, value in zip(outputs, ops.interpreter(graph)(*inputs), strict=True):
                output[...] = value
            self.during()

        return run

    def close(self):
        self.closes += 1


def scripted(stateful=False, thread_safe=True, kind=Scripted):
    """A session and its executable: `stateful_program`'s, or else the negation of a vector of any length."""
    executable, graph = kind(thread_safe), Graph()
    graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", floats(symbol("n"))))]
    plugin = executable.plugin
    return serve(stateful_program.__wrapped__(plugin) if stateful else lower(graph, plugin), plugin), executable


class Hold:
    """Stops the first thread that calls it, until released."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self):
        if not self.reached.is_set():
            self.reached.set()
            assert self.released.wait(WAIT)


def in_child(job):
    """Runs `job` in a forked child, and fails if it fails or hangs."""
    if (pid := os.fork()) == 0:
        try:
            job()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
    watchdog = threading.Timer(WAIT, os.kill, (pid, signal.SIGKILL))  # it may hang before fork returns
    watchdog.start()
    status = os.waitpid(pid, 0)[1]
    watchdog.cancel()
    assert (code := os.waitstatus_to_exitcode(status)) == 0, f"the child ended with {code}; -9 means that it hung"


def tasks():
    """This process's threads, whoever started them."""
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + WAIT / 3
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
