"""The kit on an integer chip: the faults that such chips have, whom it blames, crashes, models and targets."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from delegate_xnnpack_like import LIBRARY
from support import c_builds
from support.fake_backends import backend
from support.small_graphs import F32, chain, coded, floats

import delegate_sdk
from delegate_sdk import DelegateError, ops, toolkit
from delegate_sdk.cli import main
from delegate_sdk.hooks import Decline, Executable, Limits, Qdq, QuantizationNeeds
from delegate_sdk.ir.op import to_real
from delegate_sdk.testing import check, verify, workers
from delegate_sdk.testing.cases import families

OPS = ("conv", "linear", "add", "mul", "relu", "clamp", "mean", "rescale", "reshape")
NEEDS = QuantizationNeeds(activation_dtypes=("int8", "int16"), ops=frozenset(OPS))


def chip(fault=lambda node, kernel: kernel, partition=None, rounding=None):
    """`fault(node, kernel)` gives the kernel that it really runs for a node."""

    def usual(node):
        if node.op.name not in OPS or (node.op.name == "mean" and node.op.axes != (2, 3)):
            return Decline("no kernel")
        return toolkit.check_integer(node) is None or Decline("not integer")

    def kernel_for(node):
        if isinstance(node.op, ops.Fused):
            return ops.interpreter(node.op.body, kernel_for)
        return fault(node, toolkit.exact_kernel(node, "tosa"))

    class Chip(Executable):
        def plan(self, graph):
            compute = ops.interpreter(graph, kernel_for)
            return lambda inputs, outputs: list(map(np.copyto, outputs, compute(*inputs)))

    hooks = {"partition": partition or usual, "load": lambda: Chip(), "qdq": lambda: Qdq(explicit=False)}
    tolerance = delegate_sdk.hooks.Tolerance(wide_steps=2)
    return backend(
        **hooks, quantization=NEEDS, limits=Limits(static_shapes=True), tolerance=tolerance, rounding=rounding
    )


def wide_loads_give_zero(node, kernel):
    return lambda *operands: kernel(*(np.zeros_like(x) if x.dtype == np.int16 else x for x in operands))


def truncating(cut):
    def fault(node, kernel):
        def run(*operands):
            quant, reals = node.output.quant, map(to_real, operands, (x.type for x in node.inputs))
            codes = cut(node.op.evaluate(*reals) / quant.scale, quant.zero_point)
            return [np.clip(codes, quant.qmin, quant.qmax).astype(node.output.dtype)]

        return run if node.op.name == "conv" else kernel

    return fault


def first_batch_gates_all(node, kernel):
    def run(*operands):
        small = [
            x[:1] if x.ndim == 4 and x.shape != node.output.shape and x.shape[2:] == (1, 1) else x for x in operands
        ]
        return [np.broadcast_to(kernel(*small)[0], node.output.shape)]

    return run if node.op.name == "mul" else kernel


def second_operand_read_as_channels_last(node, kernel):
    def run(a, b):
        return kernel(a, b.reshape(np.moveaxis(b, 1, -1).shape).transpose(0, 3, 1, 2))

    first, second = (*node.inputs, None)[:2]
    return (
        run
        if node.op.name == "add" and first.made_by("conv") and not second.producer and second.type.rank == 4
        else kernel
    )


def relu6_as_relu_after_conv(node, kernel):
    is_fused = node.op == ops.Clamp(0.0, 6.0) and node.inputs[0].made_by("conv")
    return (
        ops.OPS["relu"]().kernel(type(node)(ops.OPS["relu"](), node.inputs, node.outputs, (), 0))
        if is_fused
        else kernel
    )


PLANTED = {
    "16-bit loads": (wide_loads_give_zero, "add", ("add", "static int16"), "is wrong in"),
    "floor": (truncating(lambda x, zero: np.floor(x) + zero), "conv", ("conv", "static int8"), "truncate"),
    "cast": (truncating(lambda x, zero: np.trunc(x) + zero), "conv", ("conv", "static int8"), "truncate"),
    "late cast": (truncating(lambda x, zero: np.trunc(x + zero)), "conv", ("conv", "static int8"), "truncate"),
    "broadcast": (first_batch_gates_all, "mul", ("mul", "static int8"), "is wrong in"),
    "layout": (second_operand_read_as_channels_last, "conv+operand", ("conv+add", "static int8"), "is wrong in"),
    "relu6": (relu6_as_relu_after_conv, "conv+clamp", ("conv+clamp", "static int8"), "is wrong in"),
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("delegate_sdk.testing.conformance._FAILURES_TO_SHRINK", 0)


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught_and_blamed_on_its_node(name, monkeypatch):
    def chosen(*settings):
        return [f for f in families(*settings) if f.name in (op, "mul+broadcast") and f.scheme.name == blamed[1]]

    fault, op, blamed, message = PLANTED[name]
    monkeypatch.setattr("delegate_sdk.testing.conformance.families", chosen)
    failures = {(failure.op, failure.scheme): failure for failure in verify(chip(fault), [op]).failures}
    assert message in failures[blamed].problem
    with pytest.raises(AssertionError, match=message):
        exec(failures[blamed].script, {"backend": chip(fault)})
    exec(failures[blamed].script, {"backend": chip()})


def test_most_cases_of_its_ops_reach_a_sound_chip():
    verdict = verify(chip(), ["conv", "add", "mean"], cases=3)
    assert verdict.passed, str(verdict)
    rows = {(row.op, row.scheme): row for row in verdict.support}
    for scheme in ("static int8", "static int16"):
        assert all(rows[op, scheme].taken > 0.6 * rows[op, scheme].offered for op in ("conv", "add"))
        assert rows["mean", scheme].taken


@pytest.mark.parametrize("rounding", ["tosa", "tflite"])
@pytest.mark.parametrize(("scale", "codes"), [(2, range(-127, 128, 4)), (2.5, range(1, 127, 5))])
def test_another_way_to_round_is_not_taken_for_truncation(scale, codes, rounding):
    """Each code is a tie, or so near one that rounding twice crosses it."""
    graph = chain(coded(1, 0, len(codes)), (ops.Rescale(), coded(scale)))
    program = check(chip(lambda node, _: toolkit.exact_kernel(node, rounding)), graph, [np.array(codes, np.int8)])
    assert program.payloads("fake")


def test_a_named_rounding_is_held_to_the_last_bit():
    graph, x = chain(coded(1, 0, 3), (ops.Rescale(), coded(4))), np.array([-2, 0, 1], np.int8)
    check(chip(rounding="tosa"), graph, [x])
    with pytest.raises(AssertionError, match="it is 0, and the backend's named rounding gives -1"):
        check(chip(rounding="tflite"), graph, [x])


def test_a_wrong_rule_for_ties_is_caught_if_a_rounding_is_named():
    def to_even(node, kernel):
        return node.op.kernel(node) if node.op.name == "mul" and node.output.dtype == np.int8 else kernel

    (failure, *_) = verify(chip(to_even, rounding="tosa"), ["mul"]).failures
    assert "named rounding" in failure.problem


def test_a_neighbour_that_was_declined_is_not_blamed():
    def off(node, kernel):
        return lambda *operands: [kernel(*operands)[0] // 2]

    verdict = verify(chip(off, partition=lambda node: node.op.name == "rescale"), ["tanh", "cumsum"], cases=24)
    assert {failure.op for failure in verdict.failures} == {"rescale"}
    assert {row.op for row in verdict.support if row.failed} == {"rescale"}


ENDS = {
    r"it crashed \(Segmentation fault\)": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "it exited with status 3": lambda: os._exit(3),
    r"it gave no result in 1.5 seconds": lambda: time.sleep(60),
}


@pytest.mark.parametrize("message", ENDS)
def test_a_kernel_that_crashes_or_hangs_is_one_failure(message, monkeypatch):
    def fault(node, kernel):
        if node.op.name == "relu" and node.output.dtype == np.int16 and not node.inputs[0].producer:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # pytest's handler would print
            ENDS[message]()
        return kernel

    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 3 if "seconds" in message else 120)
    found = []
    verdict = verify(chip(fault), ["relu", "add"], cases=2, jobs=2, _on_failure=found.append)
    assert found == verdict.failures
    assert [(failure.op, failure.scheme) for failure in found] == [("relu", "static int16")]
    assert found[0].problem == message.replace("\\", "") and "check(backend" in found[0].script
    assert all(row.ran for row in verdict.support if row.op == "add" and row.taken)


def test_the_command_can_do_without_workers(monkeypatch, capsys):
    monkeypatch.delattr(os, "fork")
    assert main(["verify", "xnnpack_like", "--op=erf", "--cases=1", "--jobs=0"]) == 0
    assert main(["verify", "xnnpack_like", "--jobs=-1"]) == 1
    assert "jobs must be a positive integer, or 0" in capsys.readouterr().err


def test_failures_are_reported_before_the_run_ends():
    def stop(failure):
        raise KeyboardInterrupt(failure.scheme)

    with pytest.raises(KeyboardInterrupt, match="static int16"):
        verify(chip(wide_loads_give_zero), jobs=1, _on_failure=stop)


def test_cases_are_cut_from_a_model():
    def only_at_this_width(node, kernel):
        return lambda *operands: [kernel(*operands)[0] // (2 if node.output.shape[-1:] == (1234,) else 1)]

    steps = [(op, coded(0.1, -3)) for op in (ops.Reshape((1234,)), ops.OPS["tanh"](), ops.OPS["relu"]())]
    model = chain(coded(0.1, 0, 2, 617), *steps), [np.arange(1234).astype(np.int8).reshape(2, 617)]
    assert verify(chip(only_at_this_width), ["relu"], cases=2).passed
    (failure,) = verify(chip(only_at_this_width), ["relu"], cases=2, models=[model]).failures
    assert (failure.op, failure.scheme) == ("relu", "from the model")


def test_the_command_cuts_cases_from_a_file(tmp_path, capsys):
    graph = chain(floats(delegate_sdk.ir.symbol("n", 2, 9), 4), ops.OPS["tanh"](), ops.OPS["exp"]())
    delegate_sdk.lower(graph, ["xnnpack_like"]).save(tmp_path / "model.dlg")
    words = ["verify", "xnnpack_like", "--op=tanh", "--cases=1", f"--table={tmp_path}/table.md", "--model"]
    assert main([*words, str(tmp_path / "model.dlg")]) == 0
    assert "| `tanh+exp` | from the model |" in (tmp_path / "table.md").read_text()
    assert main([*words, str(tmp_path / "table.md")]) == 1
    assert "table.md" in capsys.readouterr().err


DELEGATE_RUN = Path(sys.executable).with_name("delegate-run")


def test_cases_run_on_another_cpu(capsys):
    command = c_builds.program("qemu", c_builds.RUNTIME / "tools" / "run.c", flags=("-DDLG_LINKED_BACKEND",))
    target = " ".join(map(str, command))
    assert main(["verify", "xnnpack_like", "--op=conv", "--op=take", "--cases=1", "--target", target]) == 0
    assert "All agree" in capsys.readouterr().out


def test_a_target_may_print_first_and_may_die(tmp_path):
    graph, x = chain(floats(4), ops.OPS["tanh"]()), [np.ones(4, F32)]
    check(
        "xnnpack_like",
        graph,
        x,
        target=["sh", "-c", 'echo Welcome; exec "$@"', "-", DELEGATE_RUN, "--backend", LIBRARY],
    )
    with pytest.raises(AssertionError, match=r"on the target, .*xnnpack_like"):
        check("xnnpack_like", graph, x, target=[DELEGATE_RUN])
    dying = ["sh", "-c", "printf DLGPIPE1; head -c 8 >/dev/null; echo overheated >&2; exit 7"]
    failures = verify("xnnpack_like", ["erf"], cases=1, target=dying).failures
    assert {f.problem for f in failures} == {"on the target, delegate-run stopped: its status was 7; overheated"}


def test_a_target_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 2)
    monkeypatch.setattr("delegate_sdk.testing.remote._START_SECONDS", 1)
    monkeypatch.setattr("delegate_sdk.testing.conformance.families", lambda *_: [])
    note, model = f"echo $$ >> {tmp_path}/ids", (chain(floats(4), ops.OPS["tanh"]()), [np.ones(4, F32)])
    with pytest.raises(DelegateError, match="did not start delegate-run: it gave no answer in 1 seconds"):
        verify("xnnpack_like", target=["sh", "-c", f"{note}; exec sleep 60"])
    stuck = ["sh", "-c", f"{note}; printf DLGPIPE1; [ $(head -c 8 | wc -c) = 0 ] || exec sleep 60"]
    (failure,) = verify("xnnpack_like", models=[model], target=stuck, jobs=1).failures
    assert "it gave no result" in failure.problem
    for process in (tmp_path / "ids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(process), 0)


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("xnnpack_like", "no-such-command", "did not start delegate-run: No such file"),
        ("xnnpack_like", f"{DELEGATE_RUN} --backend absent.so", "its status was 1; delegate-run: .*absent.so"),
        ("xnnpack_like", "sh -c 'head -c 99999 /dev/zero'", "it printed something else"),
        ("xnnpack_like", "ssh 'board", "cannot be split into words"),
        ("nnpi_like", str(DELEGATE_RUN), "has no library"),
    ],
)
def test_a_target_that_cannot_work_is_refused_at_once(name, target, message):
    with pytest.raises(DelegateError, match=message):
        verify(name, target=target)
