"""Options, backends, threads, and calls that overlap or fail."""

import os
from concurrent.futures import ThreadPoolExecutor

import delegate_onnxruntime
import numpy as np
import onnxruntime
import pytest

import delegate_sdk


def call(session, x=0):
    return session.run(None, {"x": np.full((1, 4), x, np.float32)})[0][0, 0]


def test_a_missing_backend(wrapped, relu, probe, open_session):
    with pytest.raises(Exception, match=r"needs the backend probe.*register\(\)"):
        open_session(wrapped(relu, probe("meet")))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backends": "/absent.so"}, "cannot load a backend"),
        ({"backends": delegate_onnxruntime.library_path()}, "is no backend"),
        ({"backends": ""}, "needs the backend xnnpack_like"),
        ({"thread": 1}, "has no option 'thread'"),
        ({"threads": -1}, "the option threads is '-1'"),
        ({"threads": 1025}, "from 0 to 1024"),
        ({"seed": 1 << 64}, "the option seed"),
        ({"max_arena_bytes": 1}, "max_arena_bytes"),
    ],
)
def test_a_wrong_option(embedded, open_session, options, cause):
    with pytest.raises(Exception, match=cause):
        call(open_session(embedded, **options))


@pytest.mark.parametrize(("backend", "cause"), [("absent", "absent"), ("./absent.so", "there is no library")])
def test_register_refuses_a_backend_that_it_cannot_find(backend, cause):
    with pytest.raises(delegate_sdk.PluginError, match=cause):
        delegate_onnxruntime.register([backend])


def test_register_refuses_an_older_host(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.9.0")
    with pytest.raises(delegate_sdk.DelegateError, match=r"needs ONNX Runtime 1\.25 or later, and this is 1\.9\.0"):
        delegate_onnxruntime.register()


@pytest.mark.parametrize(
    ("x", "cause"),
    [(np.ones((9, 4), np.float32), "rows"), (np.ones((1, 5), np.float32), "Got: 5"), (np.ones((1, 4)), "double")],
)
def test_a_wrong_input_leaves_the_session_usable(embedded, open_session, x, cause):
    session = open_session(embedded)
    with pytest.raises(Exception, match=f"(?s)INVALID_ARGUMENT.*{cause}"):
        session.run(None, {"x": x})
    assert call(session, 3) == 3


def test_calls_with_no_state_run_side_by_side(wrapped, relu, probe, open_session):
    session = open_session(wrapped(relu, probe("meet")), backends=probe.library)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, [session] * 2)) == [1, 1]


def test_overlapping_calls_keep_their_own_results(embedded, open_session):
    session = open_session(embedded)
    inputs = [np.full((1 + i % 8, 4), i, np.float32) for i in range(400)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            np.testing.assert_array_equal(x, y)


def test_a_backend_s_own_state_makes_calls_take_turns_and_can_be_reset(wrapped, relu, probe, open_session):
    session = open_session(wrapped(relu, probe("count", keep_graph=False)), backends=probe.library)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, [session] * 100)) == list(range(1, 101))
    for x, cause in ((-1, "the probe was told to fail"), (0, r"delegate\.reset")):
        with pytest.raises(Exception, match=cause):
            call(session, x)
    with pytest.raises(Exception, match="the one dynamic option is"):
        session.set_ep_dynamic_options({"delegate.rest": "1"})
    session.set_ep_dynamic_options({"delegate.reset": "1"})
    assert call(session) == 1


def test_threads_are_the_session_s_unless_the_option_says(wrapped, relu, probe, open_session):
    path = wrapped(relu, probe("threads"))
    cpus = min(2, len(os.sched_getaffinity(0)))
    for intra_op, own, wanted in ((1, 0, 1), (2, 0, cpus), (1, 2, 2), (2, 1, 1)):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = intra_op
        patience_ms = 20_000 if wanted > 1 else 100
        assert call(open_session(path, settings, backends=probe.library, threads=own), patience_ms) == wanted
