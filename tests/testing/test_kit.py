"""The conformance kit passes a sound backend, and catches and shrinks planted faults."""

import runpy
import types
from pathlib import Path

import numpy as np
import pytest
from support.fake_backends import F32, backend, graph_of

from delegate_sdk import DelegateError, ops
from delegate_sdk.hooks import Decline, Executable, Limits, Tolerance
from delegate_sdk.ir import Graph, Quantization
from delegate_sdk.testing import assert_conforms, check, verify
from delegate_sdk.testing.cases import families
from delegate_sdk.testing.script import script


class Faulty(Executable):
    """The reference's kernels, with `tamper(graph)` applied first and `deliver(results, outputs)` last."""

    def __init__(self, tamper=None, deliver=None):
        self.tamper, self.deliver = tamper or (lambda graph: None), deliver or copy_out

    def plan(self, graph):
        self.tamper(graph := graph.copy())
        compute, self.outputs = ops.interpreter(graph), graph.outputs
        return lambda inputs, outputs: self.deliver(compute(*inputs), outputs, inputs)


def copy_out(results, outputs, inputs):
    for output, result in zip(outputs, results, strict=True):
        output[...] = result


class ReusesItsBuffers(Faulty):
    def shortcut(self, run, fallback, single):
        buffers = tuple(np.empty(value.shape, value.dtype) for value in self.outputs)
        return lambda *inputs: run(inputs, buffers) or buffers


def ignore_attribute(graph):
    for node in graph.nodes:
        if node.op.name == "avg_pool":
            node.op = node.op.replace(count_padding=True)


def drop_zero_point(graph):
    for value in graph.inputs:
        if quant := value.quant:
            value.type = value.type.with_dtype(value.dtype, Quantization(quant.scale, 0, quant.qmin, quant.qmax))


def use_first_groups_scale(graph):
    for value in graph.constants:
        if (quant := value.quant) and not quant.per_tensor:
            value.type = value.type.with_dtype(value.dtype, quant.with_parameters(quant.scale[:, :1], quant.zero_point))


def swap_inputs(graph):
    if len({value.type for value in graph.inputs}) == 1:
        graph.inputs.reverse()


def swap_outputs(graph):
    if len({value.type for value in graph.outputs}) == 1:
        graph.outputs = graph.outputs[::-1]


def skip_tail(results, outputs, inputs):
    for output, result in zip(outputs, results, strict=True):
        whole = output.size if output.size < 16 else output.size // 16 * 16
        output.reshape(-1)[:whole] = result.reshape(-1)[:whole]


def overrun(results, outputs, inputs):
    copy_out(results, outputs, inputs)
    if outputs[0].base is not None:  # only where the kit's guard bytes make it harmless
        np.lib.stride_tricks.as_strided(outputs[0].reshape(-1), (outputs[0].size + 1,))[-1] = 0


def lose_nan(results, outputs, inputs):
    copy_out([np.where(result != result, 0, result) for result in results], outputs, inputs)


def clobber_input(results, outputs, inputs):
    copy_out([result.copy() for result in results], outputs, inputs)
    inputs[0][...] = 0


def faulty(takes, make=Faulty, tolerance=None, **faults):
    return backend(takes, load=lambda: make(**faults), tolerance=tolerance or Tolerance())


def narrowed(monkeypatch, scheme):
    def chosen(*settings):
        return [family for family in families(*settings) if family.scheme.name == scheme]

    monkeypatch.setattr("delegate_sdk.testing.conformance.families", chosen)


POINTWISE = ("sub", "add", "mul", "relu", "clamp", "tanh", "sigmoid", "silu", "gelu")
PLANTED = {
    "ignored attribute": ("avg_pool", "float32", faulty(["avg_pool"], tamper=ignore_attribute), "is wrong in"),
    "dropped zero point": ("linear", "static int8", faulty(["linear"], tamper=drop_zero_point), "is wrong in"),
    "one scale for all groups": (
        "dynamic_linear",
        "dynamic with 4-bit weights",
        faulty(["dynamic_linear"], tamper=use_first_groups_scale),
        "is wrong in",
    ),
    "swapped input ids": ("sub", "float32", faulty(["sub"], tamper=swap_inputs), "is wrong in"),
    "swapped output ids": ("sub+pointwise", "float32", faulty(POINTWISE, tamper=swap_outputs), "is wrong in"),
    "overwritten output": ("tanh", "float32", faulty(["tanh"], ReusesItsBuffers), "call 2 overwrote"),
    "skipped tail": ("tanh", "float32", faulty(["tanh"], deliver=skip_tail), "is wrong in"),
    "overrun": ("tanh", "float32", faulty(["tanh"], deliver=overrun), "wrote outside output 0"),
    "lost NaN": ("relu", "float32", faulty(["relu"], deliver=lose_nan), "the reference gives nan"),
    "changed input": ("tanh", "float32", faulty(["tanh"], deliver=clobber_input), "changed its inputs"),
    "wrong rewrite": ("avg_pool", "float32", backend(["avg_pool"], optimize=ignore_attribute), "is wrong in"),
    "crash": ("tanh", "float32", backend(["tanh"], serialize=lambda: 1 / 0), "ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_and_its_script_shows_it(fault, monkeypatch):
    op, scheme, broken, message = PLANTED[fault]
    narrowed(monkeypatch, scheme)
    monkeypatch.setattr("delegate_sdk.testing.conformance._FAILURES_TO_SHRINK", 1)
    verdict = verify(broken, [op])
    failure = verdict.failures[0]
    assert not verdict.passed and failure.op == op and message in failure.problem
    assert len(failure.script) < 4000 and "**fails**" in verdict.table()
    with pytest.raises((AssertionError, DelegateError), match=message):
        exec(failure.script, {"backend": broken})
    exec(failure.script, {"backend": faulty(ops.OPS)})


def test_a_failure_shrinks_to_one_element_and_one_call(monkeypatch):
    narrowed(monkeypatch, "float32")
    off = faulty(["tanh"], deliver=lambda results, outputs, inputs: copy_out([results[0] + 2e-4], outputs, inputs))
    (failure,) = verify(off, ["tanh"]).failures
    assert "1 of 1 elements" in failure.problem and failure.script.count("np.array(") == 1
    assert verify(off, ["tanh"], tolerance=Tolerance(atol=3e-4)).passed


def test_a_backend_may_promise_finite_values_only():
    assert_conforms(faulty(["relu"], deliver=lose_nan, tolerance=Tolerance(finite_only=True)), ["relu"], cases=4)


def test_every_op_has_cases_and_each_prints_as_a_script_that_rebuilds_it():
    covered = set()
    for family in families(finite=False, static=False):
        if family.name in covered or not (case := next(family.cases(1, 0), None)):
            continue
        covered.add(family.name)
        names = {}
        exec(script("fake", case.graph, case.calls, {}).rpartition("check(")[0], names)
        assert [(n.op, [v.type for v in n.outputs]) for n in names["graph"].nodes] == [
            (n.op, [v.type for v in n.outputs]) for n in case.graph.nodes
        ]
        for ours, theirs in zip(names["calls"][0], case.calls[0], strict=True):
            np.testing.assert_array_equal(ours.astype(float), theirs.astype(float))
    assert set(ops.OPS) - covered == {"fused", "routine"}


def test_the_table_says_what_is_taken_and_why_not():
    def partition(node):
        return (node.op.name == "tanh" and node.output.dtype == F32) or Decline("float32 tanh | nothing else")

    table = assert_conforms(backend(partition=partition), ["tanh", "exp"], cases=2).table()
    assert "| `tanh` | float32, static int8" in table and "in float" in table
    assert "float32 tanh \\| nothing else |" in table and "Not taken: `exp`." in table


def test_the_example_backend_conforms(monkeypatch):
    narrowed(monkeypatch, "float32")
    example = types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/tiny_backend.py"))
    assert assert_conforms(example, ["linear", "relu"], cases=2).ran >= 10


def test_named_dimensions_are_tried_unless_the_backend_takes_static_shapes_only(monkeypatch):
    narrowed(monkeypatch, "float32")

    def partition(graph):
        return graph.is_static or Decline("named")

    (row,) = verify(backend(partition=partition), ["tanh"], cases=20).support
    assert 0 < row.taken < row.offered and row.reason == "named"
    (row,) = verify(backend(["tanh"], limits=Limits(static_shapes=True)), ["tanh"], cases=20).support
    assert row.taken == row.offered


def test_taking_nothing_is_not_a_pass():
    with pytest.raises(AssertionError, match=r"nothing was checked.*no kernel for tanh"):
        assert_conforms(backend(), ["tanh"], cases=1)
    with pytest.raises(AssertionError, match=r"takes none of the graph \(a: no kernel for relu\)"):
        check(backend(), graph_of("a = relu x"), [np.ones((2, 4), F32)])


def test_bad_arguments_are_refused():
    with pytest.raises(DelegateError, match="did you mean linear"):
        verify(backend(), ["linaer"])
    with pytest.raises(DelegateError, match="positive integer"):
        verify(backend(), cases=0)
    with pytest.raises(DelegateError, match="one or more calls"):
        check(backend(), Graph())
