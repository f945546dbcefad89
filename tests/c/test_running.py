"""The C runtime gives Python's results, and refuses in words what Python refuses."""

import ctypes as c
import itertools
import warnings

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import format_samples
from support.small_graphs import F32, assert_same_bits, chain, floats, lowered

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.ir import Graph, dims, symbol
from delegate_sdk.ir.signature import Guard, Tree
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.testing.c_runtime import CError, CSession, Tensor, call, library, tensors

from . import c_samples

INPUT, FORMAT, USAGE = 1, 2, 5
NEG = ops.OPS["neg"]()


class Signature(c.Structure):
    _fields_ = (
        *(("size", c.c_size_t), ("name", c.c_char_p), ("input_count", c.c_size_t), ("output_count", c.c_size_t)),
        *((name, c.POINTER(Tensor)) for name in ("inputs", "outputs")),
        *((name, c.POINTER(c.c_char_p)) for name in ("input_names", "output_names")),
    )


@pytest.fixture(scope="module")
def program():
    return c_samples.program()


@pytest.fixture(scope="module")
def path(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("samples") / "model.dlg"
    program.save(path, attachments={"labels": b"cat\ndog", "empty": b""})
    return path


@pytest.fixture
def session(path):
    with CSession(path, [LIBRARY], threads=2) as opened:
        yield opened


@pytest.fixture
def opened(tmp_path):
    """Saves a program, and opens it from C."""
    sessions = []

    def open_program(program, **options):
        program.save(tmp_path / f"{len(sessions)}.dlg")
        sessions.append(CSession(tmp_path / f"{len(sessions)}.dlg", [LIBRARY], **options))
        return sessions[-1]

    yield open_program
    for each in sessions:
        each.__exit__()


def refused(status, message, function, *arguments, **keywords):
    with pytest.raises(CError, match=message) as caught:
        function(*arguments, **keywords)
    assert caught.value.status == status


def arguments(program, name, seed=0, n=3):
    inputs = format_samples.arguments(program.methods[name], np.random.default_rng(seed), n)
    return [array % 4 if array.dtype == np.int64 else array for array in inputs]


@pytest.mark.parametrize("name", c_samples.METHODS)
def test_results_state_and_changed_inputs_are_python_s_bit_for_bit(program, path, session, name):
    with delegate_sdk.load(path, threads=1) as python:
        for seed, n in enumerate((3, 12, 1, 3, 5)):
            if seed == 3:
                python.reset(), call("dlg_session_reset", session.session)
            ours, theirs = (arguments(program, name, seed, n) for _ in range(2))
            assert_same_bits([*session.run(*ours, method=name), *ours], [*python.methods[name](*theirs), *theirs])


def test_sessions_of_one_model_have_state_of_their_own(session):
    x, first = np.zeros(2, F32), session.session
    assert session.run(x, method="swapping")[1].tolist() == [3, 4]
    call("dlg_session_create", session.model, c.byref(second := c.c_void_p()))
    session.session = second
    assert [session.run(x, method="swapping")[1].tolist() for _ in range(2)] == [[3, 4], [1, 2]]
    session.session = first
    assert session.run(x, method="swapping")[1].tolist() == [1, 2]
    library().dlg_session_free(second)


def test_methods_names_types_and_attachments_are_listed(program, session):
    names = (library().dlg_model_method_name(session.model, c.c_size_t(i)) for i in itertools.count())
    assert [name.decode() for name in itertools.takewhile(bool, names)] == [*program.methods]
    call("dlg_model_signature", session.model, b"attention", c.byref(pointer := c.POINTER(Signature)()))
    found, described = pointer.contents, program.describe()["methods"]["attention"]
    assert [name.decode() for name in found.input_names[: found.input_count]] == ["x", "mask"]
    assert [name.decode() for name in found.output_names[: found.output_count]] == [
        v["name"] for v in described["outputs"]
    ]
    assert (found.inputs[1].type, found.outputs[0].type) == ((F32, (1, 1, -1, -1)), (F32, (1, 2, -1, 4)))
    data, size = c.c_void_p(), c.c_size_t()
    for name, contents in ((b"labels", b"cat\ndog"), (b"empty", b"")):
        call("dlg_model_attachment", session.model, name, c.byref(data), c.byref(size))
        assert c.string_at(data, size.value) == contents
    refused(
        INPUT,
        "no attachment other",
        call,
        "dlg_model_attachment",
        session.model,
        b"other",
        c.byref(data),
        c.byref(size),
    )


WRONG_CALLS = {
    "no method forward; it has float_layers, int8": (None, [np.ones((3, 4), F32)]),
    "takes 1 inputs, and got 0": ("dynamic", []),
    r"x must be float32\[\?, 4\], and got float64\[3, 4\]": ("dynamic", [np.ones((3, 4))]),
    r"and got float32\[4\]": ("dynamic", [np.ones(4, F32)]),
    "size 5 on axis 1, which must be 4; export with dynamic_shapes": ("dynamic", [np.ones((3, 5), F32)]),
    "size 17 on axis 0.*n from 1 to 16": ("dynamic", [np.ones((17, 4), F32)]),
    "exported for sizes where n <= 12": ("dynamic", [np.ones((13, 4), F32)]),
    "mask has size 2 on axis 2, which must be 3": (
        "attention",
        [np.ones((1, 2, 3, 4), F32), np.ones((1, 1, 2, 3), F32)],
    ),
    "make it contiguous": ("dynamic", [np.ones((4, 3), F32).T]),
    "not aligned": ("dynamic", [np.ones(49, np.uint8)[1:].view(F32).reshape(3, 4)]),
    "index 9 is out of range for an axis of size 5": ("indexed", [np.array([0, 9, 0])]),
    "changes its input rows, which shares memory with x": (
        "mutating",
        [rows := np.ones((5, 4), F32), np.zeros(1, int), rows[:1]],
    ),
}


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_call_is_refused_and_harms_nothing(program, session, message):
    method, inputs = WRONG_CALLS[message]
    before = session.run(*arguments(program, "dynamic"), method="dynamic")
    refused(INPUT, message, session.run, *inputs, method=method)
    assert_same_bits(session.run(*arguments(program, "dynamic"), method="dynamic"), before)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("data", None, "no data"), ("shape", None, "no shape"), ("device", (2, 0), "on the CPU")],
)
def test_a_tensor_that_is_not_filled_in_is_refused(session, field, value, message):
    setattr(tensor := Tensor.of(x := np.ones((3, 4), F32)), field, value)
    results = c.byref(c.c_void_p()), c.byref(c.c_size_t())
    refused(INPUT, message, call, "dlg_run", session.session, b"dynamic", c.byref(tensor), c.c_size_t(1), *results)
    assert x.all()


def test_null_handles_are_errors():
    for name in [
        "runtime_load_backend",
        "runtime_add_backend",
        "model_open",
        "model_open_memory",
        "model_signature",
        "model_attachment",
        "session_create",
        "session_reset",
        "run",
        "run_into",
        "prepare",
        "runtime_create",
    ]:
        refused(USAGE, "needs", call, f"dlg_{name}", *[None] * 6)


def test_a_failure_asks_for_a_reset_only_once_state_has_changed_in_place(program, session):
    row = np.ones((1, 4), F32)
    refused(INPUT, "index 4 is out of range", session.run, row, np.array([4]), method="cached")
    assert session.run(row, np.array([1]), method="cached")[0].tolist() == [[1] * 4]
    refused(INPUT, "index 3 is out of range", session.run, row, np.array([3]), method="cached")
    session.run(*arguments(program, "dynamic"), method="dynamic")  # it has no state
    refused(USAGE, "call dlg_session_reset", session.run, row, np.array([1]), method="cached")
    call("dlg_session_reset", session.session)
    assert session.run(2 * row, np.array([2]), method="cached")[0].tolist() == [[2] * 4]


def test_results_go_into_the_caller_s_own_tensors(program, session):
    (x,), outputs, count = arguments(program, "dynamic", n=5), c.POINTER(Tensor)(), c.c_size_t()
    (shape_only := Tensor.of(x)).data = None
    call(
        "dlg_prepare", session.session, b"dynamic", c.byref(shape_only), c.c_size_t(1), c.byref(outputs), c.byref(count)
    )
    assert (count.value, outputs[0].type, outputs[0].data) == (1, (F32, (10, 3)), None)

    def run_into(*results):
        call("dlg_run_into", session.session, b"dynamic", *tensors([x]), *tensors(results))

    room = np.full(64, 7, F32)
    run_into(room[1:31].reshape(10, 3))
    assert_same_bits([room[1:31].reshape(10, 3)], session.run(x, method="dynamic"))
    assert room[0] == room[31] == 7
    refused(INPUT, r"must be float32\[10, 3\], and got float32\[9, 3\]", run_into, np.empty((9, 3), F32))
    refused(INPUT, "gives 1 outputs, and got room for 0", run_into)
    x = room[20:40].reshape(5, 4)
    refused(INPUT, "shares memory", run_into, room[:30].reshape(10, 3))


def test_a_call_may_take_the_results_of_the_one_before(opened):
    graph = Graph()
    x = graph.input("x", floats(symbol("n"), 2))
    graph.outputs = [graph.add(ops.Concat(0), graph.add(NEG, x), x)]
    session, want = opened(lowered(graph, ["xnnpack_like"])), np.array([[1, 2]], F32)
    outputs, count = c.pointer(Tensor.of(first := want.copy())), c.c_size_t()
    for _ in range(12):
        call("dlg_run", session.session, None, outputs, c.c_size_t(1), c.byref(outputs), c.byref(count))
        want = np.concatenate([-want, want])
        assert_same_bits([outputs[0].copy()], [want])
    assert first.tolist() == [[1, 2]]


def test_an_integer_argument_is_a_scalar_tensor(opened):
    graph, n = Graph(), symbol("n", 0, 50)
    graph.input("n", floats(n, 0, dtype=np.dtype(bool)))
    graph.outputs = [graph.add(ops.Arange(2 * n + 1))]
    signature = positional_signature(graph)._replace(arguments=Tree("dict", (Tree("number"),), ("n",)))
    session = opened(lower_graphs({"forward": (graph, signature)}, {}, find_targets(["xnnpack_like"], None), True))
    assert session.run(np.array(2))[0].tolist() == [0, 1, 2, 3, 4]
    refused(INPUT, "an integer from 0 up", session.run, np.array(-1))
    refused(INPUT, "n from 0 to 50", session.run, np.array(51))


def test_size_expressions_have_python_s_values(opened):
    graph, n, m = Graph(), symbol("n"), symbol("m", 1)
    graph.input("x", floats(3 * n + 2, m))
    sizes = [dims.apply(f, a, b) for f in dims.FUNCTIONS for a, b in ((n - 7, m), (n * n * m, 3 - 2 * m), (5, m + n))]
    graph.outputs = [graph.add(ops.Size(size)) for size in sizes]
    graph.outputs = [*graph.outputs, *(graph.add(ops.Arange(dims.apply("mod", size, 11))) for size in sizes)]
    session = opened(lowered(graph, ["xnnpack_like"], strict=True))
    for values in itertools.product(range(0, 12, 2), range(1, 8)):  # more shapes than a session keeps plans for
        results = session.run(np.empty((3 * values[0] + 2, values[1]), F32))
        want = [dims.substitute(size, dict(zip("nm", values, strict=True))) for size in sizes]
        assert [r.size if r.ndim else r.item() for r in results] == [*want, *(size % 11 for size in want)]
    refused(INPUT, r"size 4 on axis 0, which must be 2 \+ 3 \* n", session.run, np.empty((4, 1), F32))


def test_sizes_that_an_op_cannot_take_are_refused(opened):
    session = opened(lowered(chain(floats(symbol("n")), ops.Slice(0, 2, 3)), ["xnnpack_like"]))
    assert session.run(np.arange(5, dtype=F32))[0].tolist() == [2, 3, 4]
    refused(INPUT, "cannot run with these sizes: slice: the slice lies outside", session.run, np.ones(4, F32))


def test_buckets_are_chosen_by_size(opened):
    program = c_samples.program(["dynamic"], buckets={"n": [2, 5]})
    session, plain = opened(program), opened(c_samples.program(["dynamic"]))
    for n in (5, 2):
        assert_same_bits(
            session.run(*arguments(program, "dynamic", n=n)), plain.run(*arguments(program, "dynamic", n=n))
        )
    refused(INPUT, "none of the file's buckets", session.run, *arguments(program, "dynamic", n=3))


def test_a_call_past_the_memory_limit_is_refused(opened):
    n = symbol("n")
    inner = lowered(chain(floats(n), ops.Expand((n, n)), NEG, ops.OPS["sum"]((0,))), ["xnnpack_like"], strict=True)
    session = opened(inner, max_arena_bytes=1 << 20)
    with warnings.catch_warnings(action="error"):
        assert session.run(np.ones(100, F32))[0].tolist() == [[-100] * 100]
    refused(FORMAT, "over the limit of 1048576.*max_arena_bytes", session.run, np.ones(1000, F32))


@pytest.mark.parametrize("size", [16, 1_000_000])
def test_preparing_leaves_the_last_results_for_the_next_call(opened, size):
    graph = Graph()
    x = graph.input("x", floats(symbol("n")))
    graph.outputs = [graph.add(ops.Concat(0), x, x)]
    session, given, one = (
        opened(lowered(graph, ["xnnpack_like"], strict=True)).session,
        np.ones(size, F32),
        c.c_size_t(1),
    )
    first, types, second = (c.POINTER(Tensor)() for _ in range(3))
    count = c.byref(c.c_size_t())
    call("dlg_run", session, None, *tensors([given]), c.byref(first), count)
    call("dlg_prepare", session, None, *tensors([given]), c.byref(types), count)
    call("dlg_prepare", session, None, first, one, c.byref(types), count)
    assert (types[0].type, types[0].data) == ((F32, (4 * size,)), None)
    call("dlg_run", session, None, first, one, c.byref(second), count)
    np.testing.assert_array_equal(second[0].copy(), np.ones(4 * size, F32))


def test_a_size_that_export_did_not_trace_gives_a_warning(opened):
    graph = chain(floats(n := symbol("n", 1)), NEG)
    signature = positional_signature(graph)._replace(cautions=(Guard(dims.apply("le", 2, n), "n >= 2"),))
    session = opened(lower_graphs({"forward": (graph, signature)}, {}, find_targets(["xnnpack_like"], None), True))
    (ask := library().dlg_session_warning).restype = c.c_char_p
    for size in (1, 2, 1):
        assert session.run(np.ones(size, F32))[0].tolist() == [-1] * size
        assert (b"export traced only" in (ask(session.session) or b"")) == (size == 1)
