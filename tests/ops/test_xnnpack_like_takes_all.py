"""xnnpack_like takes every op, by the core's own lists of cases and routines, so that any model can run from C."""

import itertools

import numpy as np
import pytest
from delegate_xnnpack_like import delegate_backend
from support import c_builds
from support.routine_samples import SAMPLED_DTYPES, calls, routine_graph
from support.small_graphs import F32, F64, lowered

from delegate_sdk import DelegateError, InputError, ops
from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import symbol
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.runtime.session import open_program
from delegate_sdk.testing import check
from delegate_sdk.testing.agreement import Expectation
from delegate_sdk.testing.cases import families
from delegate_sdk.testing.sketch import Scheme

# The plugin's test_special_layers.py has these.
SPECIAL = ("lstm", "gru", "rnn", "embedding_bag", "expert_linear", "segment_matmul")
FAMILIES = [family for family in families(finite=True, static=False) if family.name not in SPECIAL]
EXACT, CLOSE = Tolerance(rtol=0, atol=0, steps=0), Tolerance(rtol=1e-5, atol=1e-5, steps=0)


def run(graph, *inputs):
    with open_program(lowered(graph, ["xnnpack_like"], strict=True), 2) as session:
        return session.run(*inputs)


def assert_agrees(graph, *inputs, tolerance):
    with np.errstate(all="ignore"):
        assert Expectation(graph, inputs, tolerance).mismatch(run(graph, *inputs)) is None, str(graph)


def assert_taken(some):
    cases = [case for family in some for case in itertools.islice(family._replace(static=True).cases(1, 0), 1)]
    for case in cases:
        assert_agrees(case.graph, *case.calls[0], tolerance=delegate_backend().tolerance)
    assert cases


@pytest.mark.parametrize("scheme", dict.fromkeys(family.scheme.name for family in FAMILIES))
def test_every_core_op_is_taken(scheme):
    assert_taken(family for family in FAMILIES if family.scheme.name == scheme)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64"])
def test_every_op_on_int32_is_taken_on_the_rarer_integers(dtype):
    scheme = Scheme(dtype, DTYPES[dtype])
    assert_taken(family._replace(scheme=scheme) for family in FAMILIES if family.scheme.name == "int32")


def test_a_named_dimension_may_be_zero():
    ran = 0
    for family in FAMILIES:
        if family.scheme.name not in ("float32", "float64", "int64"):
            continue
        cases = filter(None, map(family.build, range(6)))
        case = next((case for case in cases if not all(x.type.is_static for x in case.graph.inputs)), None)
        named = {str(size) for x in case.graph.inputs for size in x.shape if not isinstance(size, int)} if case else ()
        for name in named:
            graph = case.graph.copy({name: symbol(name)})
            pairs = zip(graph.inputs, case.calls[0], strict=True)
            inputs = [np.array(x[(*(slice(0 if str(n) == name else None) for n in v.shape), ...)]) for v, x in pairs]
            shapes = (zip(v.shape, x.shape, strict=True) for v, x in zip(graph.inputs, inputs, strict=True))
            sizes = {str(size): n for pairs in shapes for size, n in pairs if str(size) in named}
            try:
                graph.copy(sizes).verify()
                with np.errstate(all="ignore"):
                    expected = Expectation(graph.copy(sizes), inputs, Tolerance(rtol=1e-4, atol=1e-4))
            except DelegateError:  # such as the maximum of nothing
                continue
            assert expected.mismatch(run(graph, *inputs)) is None, f"{name} = 0 in {graph}"
            ran += 1
    assert ran > 150


@pytest.mark.parametrize("dtype", SAMPLED_DTYPES, ids=str)
def test_routines(dtype):
    for call in (*calls(dtype), *calls(dtype, rows=0)):
        graph, inputs = routine_graph(*call)
        tolerance = (
            Tolerance(rtol=1e-11, atol=1e-12, steps=0) if dtype == F64 else EXACT if call[0] == "nextafter" else CLOSE
        )
        assert_agrees(graph, *inputs, tolerance=tolerance)


def test_routines_stay_within_their_buffers():
    with c_builds.target("sanitized") as target:
        for call in (*calls(F32), *calls(F32, rows=0)):
            check("xnnpack_like", *routine_graph(*call), tolerance=CLOSE, target=target)


ONES, YES, COUNTS = np.ones(3, F32), np.ones(3, bool), np.array([1, 2, 0])
# message: a graph, and inputs that it must refuse
REFUSALS = {
    "assertion fails: 100% of {} is %s": (routine_graph("check", ONES, YES, "100% of {} is %s")[0], ONES, ~YES),
    "assertion fails: of nothing": (routine_graph("check", ONES[:0], YES, "of nothing")[0], ONES[:0], ~YES),
    "a number of repeats is negative": (routine_graph("repeat_indices", 0 * COUNTS, 0)[0], COUNTS - 1),
    "the repeats add up to 6, and output_size is 3": (routine_graph("repeat_indices", COUNTS, 3)[0], 2 * COUNTS),
    "selects 3 elements, and the source has only 2": (
        routine_graph("masked_scatter", ONES, ~YES, ONES[:2])[0],
        *(ONES, YES, ONES[:2]),
    ),
    "histogram's range": (routine_graph("histc", ONES, 2, 0, 0)[0], ONES * np.inf),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_routine_refuses_bad_data_in_the_reference_s_words(message):
    graph, *inputs = REFUSALS[message]
    for call in (ops.interpreter(graph), lambda *inputs: run(graph, *inputs)):
        with pytest.raises(InputError) as caught:
            call(*inputs)
        assert message in str(caught.value)
