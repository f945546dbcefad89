"""A call that fails leaves the state as it was, or asks for a reset; never a wrong answer."""

import copy
import pickle

import numpy as np
import pytest
from support.fake_backends import load
from support.small_graphs import floats

from delegate_sdk import DelegateError, InputError, PluginError, ops
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.ir import Graph, symbol

from .served_models import (
    SLOTS,
    WIDTH,
    Scripted,
    assert_right,
    each_runner,
    lower,
    noise,
    program,
    scripted,
    serve,
    stateful_program,
)

ONES, FIRST = np.ones(3, np.float32), np.array([0])
ASKS = r"call session\.reset\(\)"


def raising(error):
    def fail():
        raise error

    return fail


@each_runner
def test_wrong_inputs_leave_the_state_alone(runner):
    x = noise()
    with serve(stateful_program(runner)) as session:
        session.run(x, FIRST)
        for wrong in ((x,), (x[1:], FIRST), (x, FIRST.astype("int32")), (x, [0]), (x[0], FIRST), (x, FIRST, x)):
            with pytest.raises(InputError):
                session.run(*wrong)
        assert session.run(x, FIRST + 1)[2][:3].tolist() == [1, 2, 0]


@each_runner
def test_an_index_out_of_range_in_the_state_asks_for_a_reset(runner):
    with serve(stateful_program(runner)) as session:
        with pytest.raises(InputError, match=f"index {SLOTS} is out of range"):
            session.run(noise(), FIRST + SLOTS)
        if runner != "xnnpack_like":  # which knows that it had written nothing
            with pytest.raises(DelegateError, match=ASKS):
                session.run(noise(), FIRST)
            session.reset()
        assert session.run(noise(), FIRST + 1)[2][:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, PluginError), (MemoryError, DelegateError)]
)
def test_a_call_that_dies_while_changing_state_asks_for_a_reset(error, kind):
    session, executable = scripted(stateful=True)
    executable.during = raising(error)
    with pytest.raises(kind):
        session.run(noise(), FIRST)
    executable.during = lambda: None
    for _ in range(2):
        with pytest.raises(DelegateError, match=ASKS):
            session.run(noise(), FIRST)
    session.reset()
    assert session.run(noise(), FIRST + 1)[2][:2].tolist() == [0, 1]


def test_state_that_a_payload_owns_is_guarded_too_and_so_is_a_reset():
    class Owner(Scripted):
        def reset(self):
            self.during()

    session, executable = scripted(kind=Owner)
    for dying in (lambda: session.run(ONES), session.reset):
        executable.during = raising(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            dying()
        executable.during = lambda: None
        with pytest.raises(DelegateError, match=ASKS):
            session.run(ONES)
        session.reset()
        assert session.run(ONES)[0].tolist() == [-1] * 3


@pytest.mark.parametrize("method", ["plan", "shortcut", "allocate", "reset", "close"])
def test_a_foreign_exception_from_any_method_of_an_executable_names_the_plugin(method):
    executable = type("Faulty", (Scripted,), {method: lambda *_: 1 / 0})()
    graph = Graph()
    graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", floats(3)))]
    with (
        pytest.raises(PluginError, match="the plugin scripted failed while") as caught,
        serve(lower(graph, executable.plugin), executable.plugin) as session,
    ):
        session.run(ONES)
        session.reset()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def outer_sum(runner):
    graph, n = Graph(), symbol("n")
    column, row = graph.input("column", floats(n, 1)), graph.input("row", floats(1, n))
    graph.outputs = [graph.add(ops.OPS["add"](), column, row)]
    return lower(graph, runner)


@pytest.mark.parametrize("runner", ["host", "xnnpack_like"])
def test_running_out_of_memory_is_a_clear_error(runner):
    session = serve(outer_sum(runner), limits=LoadLimits(arena_bytes=1 << 62))
    huge = np.broadcast_to(np.float32(1), (1 << 24, 1))  # the sum would fill more than the address space
    with pytest.raises(DelegateError, match=r"out of memory.*\[16777216, 1\].*smaller inputs") as caught:
        session.run(huge, huge.T)
    assert isinstance(caught.value, MemoryError)
    assert session.run(huge[:2], huge[:2].T)[0].tolist() == [[2, 2], [2, 2]]


def test_running_out_of_memory_while_loading_is_a_clear_error_and_closes_what_was_loaded():
    executable, graph = Scripted(), Graph()
    executable.planning = raising(MemoryError)
    graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", floats(3)))]
    with pytest.raises(DelegateError, match="out of memory while loading"):
        serve(lower(graph, executable.plugin), executable.plugin)
    assert executable.closes == 1


@each_runner
@pytest.mark.filterwarnings("ignore:the sizes")
def test_sizes_past_the_limit_are_refused_before_anything_is_copied(runner):
    session = serve(program(runner, True), limits=LoadLimits(arena_bytes=1 << 20))
    with pytest.raises(DelegateError, match="arena_bytes"):
        session.run(np.broadcast_to(np.float32(0), (1 << 40, WIDTH)))
    assert_right(session.run, runner)


def test_an_unknown_method_is_named_and_is_still_a_missing_key():
    methods = serve(program("host")).methods
    with pytest.raises(DelegateError, match=r"^the program has no method 'decode'; it has forward$") as caught:
        methods["decode"]
    assert isinstance(caught.value, KeyError) and "decode" not in methods and methods.get("decode") is None


@each_runner
@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_session_is_not_sent_to_another_process(runner, duplicate):
    with serve(program(runner)) as session, pytest.raises(DelegateError, match="pass the file's path"):
        duplicate(session)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("options", [{"cuda_dq": {"devise": "cpu"}}, {"cuda_qd": {"device": "cpu"}}], ids=str)
def test_an_unknown_load_option_is_refused_on_the_reference_runtime_too(options, reference):
    with pytest.raises(DelegateError, match=r"devise|cuda_qd"):
        load(program("cuda_dq"), options=options, reference=reference)
