"""Threads, the payload, and the simulated timeline."""

import contextlib
import gc
import itertools
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from delegate_nnpi_like import _native, blas, perfetto_trace, pool, simulated_timeline
from delegate_nnpi_like.executable import Chip
from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.payload import SCHEMA, read_schedule

from delegate_sdk import DelegateError, FormatError, ops
from delegate_sdk.ir import Graph

from .samples import assert_same_bits, coded, evaluate, linear, on_chip, opened, samples


@pytest.fixture(scope="module")
def graph():
    graph, rng = Graph(), np.random.default_rng(0)
    y = graph.input("x", coded(0.1, 0, 64, 256))
    for _ in range(2):
        y = graph.add(ops.OPS["relu"](), linear(graph, rng, y, 256, coded(0.1)), like=coded(0.1))
    graph.outputs = [y]
    return graph


@pytest.fixture(scope="module")
def program(graph):
    return on_chip(graph, cores=3, chunks=3)


@pytest.fixture(scope="module")
def compiled(program):
    """The layout of the payload's graph, and the payload's bytes."""
    ((graph, payload),) = program.payloads("nnpi_like")
    return Layout(graph), payload.data


def assert_right(session, graph, seed=0):
    inputs = samples(graph, np.random.default_rng(seed))
    assert_same_bits(session.run(*inputs), evaluate(graph, *inputs))


@pytest.mark.parametrize("how", ["closed", "collected"])
def test_threads_end_with_the_session(how, graph, program):
    before, session = set(threading.enumerate()), opened(program, threads=8)
    assert_right(session, graph)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2  # the caller is the third core
    if how == "closed":
        session.close()
    else:
        del session
    for worker in workers:
        for _ in range(100):  # a worker may still be dropping its last job
            gc.collect()
            worker.join(0.1)
            if not worker.is_alive():
                break
        assert not worker.is_alive()


def test_a_forked_child_makes_its_own_threads(graph, program):
    with opened(program, threads=2) as session:
        assert_right(session, graph)
        child = multiprocessing.get_context("fork").Process(target=assert_right, args=(session, graph, 1), daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
        assert_right(session, graph, 2)


def test_callers_on_several_threads_get_their_own_results(graph, program):
    with opened(program, threads=2) as session, ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda seed: assert_right(session, graph, seed), range(9)))


@pytest.fixture
def blas_threads():
    blas._libraries.cache_clear()  # another test may have loaded scipy's BLAS since the search
    return lambda: {entry["num_threads"] for entry in threadpoolctl.threadpool_info() if entry["user_api"] == "blas"}


@pytest.mark.parametrize("failing", ["MainThread", "nnpi_like core"])
def test_blas_is_held_in_a_call_and_a_failure_reaches_the_caller(failing, graph, program, blas_threads, monkeypatch):
    real, broken, seen = _native.finish, [True], set()

    def finish(*arguments):
        if broken and threading.current_thread().name == failing:
            seen.update(blas_threads())
            raise RuntimeError("a core failed")
        real(*arguments)

    monkeypatch.setattr(_native, "finish", finish)
    with threadpoolctl.threadpool_limits(2, "blas"), opened(program, threads=2) as session:
        before = blas_threads()
        with pytest.raises(DelegateError, match="a core failed"):
            assert_right(session, graph)
        assert seen == {1} and blas_threads() == before
        broken.clear()
        assert_right(session, graph)


def test_blas_is_held_whichever_thread_calls_and_others_may_still_limit_it(graph, program, blas_threads, monkeypatch):
    real, seen = _native.finish, set()
    monkeypatch.setattr(_native, "finish", lambda *arguments: seen.update(blas_threads()) or real(*arguments))

    def limited():
        with threadpoolctl.threadpool_limits(3, "blas"):
            return blas_threads()

    with opened(program, threads=2) as session, ThreadPoolExecutor(1) as other:
        with threadpoolctl.threadpool_limits(2, "blas"):
            other.submit(assert_right, session, graph).result()
            assert blas_threads() == {2}
        assert_right(session, graph)
        assert (seen, other.submit(limited).result()) == ({1}, {3})


def test_a_blas_with_a_limit_for_each_thread_is_held_on_every_core(graph, program, monkeypatch):
    class Mkl(threading.local):
        internal_api, count = "mkl", 4

        def get_num_threads(self):
            return self.count

        def set_num_threads(self, count):
            self.count = count

    real, seen, mkl = _native.finish, set(), Mkl()
    monkeypatch.setattr(blas, "_libraries", lambda: [mkl])
    monkeypatch.setattr(_native, "finish", lambda *arguments: seen.add(mkl.count) or real(*arguments))
    with opened(program, threads=2) as session, ThreadPoolExecutor(1) as other:
        with blas.single_threaded:  # as if another session's call were in flight
            assert other.submit(lambda: assert_right(session, graph) or mkl.count).result() == 4
        assert (seen, mkl.count) == ({1}, 4)


def test_the_collector_may_close_a_session_while_its_thread_starts_another(graph, program, monkeypatch):
    monkeypatch.setattr(pool, "_CLOSE_WAIT_SECONDS", 0.01)
    before, sessions = set(threading.enumerate()), [opened(program, threads=2)]
    assert_right(sessions[0], graph)
    (core,) = set(threading.enumerate()) - before
    with threading._active_limbo_lock:  # which Thread.start holds, and an ending thread needs
        sessions.clear()
        gc.collect()
    core.join(10)
    assert not core.is_alive()


def test_each_chunk_s_chain_runs_on_the_core_that_the_payload_names(graph, compiled):
    layout, data = compiled
    tasks = read_schedule(layout, data)
    assert [task.ops for task in tasks] == ["linear+relu"] * 6 and {task.core for task in tasks} == {0, 1, 2}
    chip = Chip(layout, tasks, 3, {})
    spans = chip.profile(
        chip.plan(layout.graph), samples(graph, np.random.default_rng(0)), [np.empty((64, 256), np.int8)]
    )
    chip.close()
    assert sorted((span.node, span.thread) for span in spans) == sorted((task.name, task.core) for task in tasks)


def swap_last_nodes(schedule):
    first, second = (tasks_of(schedule, core)[0]["nodes"] for core in (0, 1))
    first[-1], second[-1] = second[-1], first[-1]


def tasks_of(schedule, core):
    return schedule["cores"][core]["tasks"]


DAMAGE = {
    "an index past the end": (lambda s: tasks_of(s, 0)[0]["nodes"].append(1000), "working nodes once"),
    "a missing task": (lambda s: tasks_of(s, 1).pop(), "working nodes once"),
    "a repeated task": (lambda s: tasks_of(s, 1).insert(0, tasks_of(s, 0)[0]), "working nodes once"),
    "an empty task": (lambda s: tasks_of(s, 0).append({}), "a task is empty"),
    "a deadlock": (lambda s: tasks_of(s, 0).reverse(), "out of order"),
    "a broken chain": (swap_last_nodes, "not a chain"),
    "time running backwards": (lambda s: tasks_of(s, 0)[0].update(start_ns=2, end_ns=1), "ends before it starts"),
    "no cores": (lambda s: s["cores"].clear(), "0 cores"),
    "another graph": (lambda s: s.update(node_count=3), "for 3 nodes"),
    "a later version": (lambda s: s.update(version=2), "upgrade delegate-nnpi-like"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_schedule_that_does_not_fit_its_graph_is_refused(damage, message, compiled):
    layout, data = compiled
    damage(schedule := json.loads(json.dumps(SCHEMA.read(data), default=vars)))
    with pytest.raises(FormatError, match=f"nnpi_like schedule .*{message}"):
        read_schedule(layout, SCHEMA.write(schedule))


def test_a_changed_byte_is_refused_or_harmless(compiled):
    layout, data = compiled
    intact = [task.nodes for task in read_schedule(layout, data)]
    for index in range(len(data)):
        for broken in (data[:index], data[:index] + bytes([data[index] ^ 0x84]) + data[index + 1 :]):
            with contextlib.suppress(FormatError):
                assert [task.nodes for task in read_schedule(layout, broken)] == intact


def test_the_timeline_shortens_with_cores_and_is_labelled_as_simulated(graph):
    timelines = {f"{n} cores": simulated_timeline(on_chip(graph, cores=n)) for n in (1, 2, 4)}
    one, two, four = (max(span.end_ns for span in spans) for spans in timelines.values())
    assert one / 4 < four < two < one < 2 * two
    for spans in timelines.values():
        ordered = sorted(spans, key=lambda span: (span.thread, span.start_ns))
        assert all(a.thread != b.thread or a.end_ns <= b.start_ns for a, b in itertools.pairwise(ordered))
    events = json.loads(json.dumps(perfetto_trace(timelines)))["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == [f"{n} (simulated)" for n in timelines]
    assert sum(event["ph"] == "X" for event in events) == sum(map(len, timelines.values()))
