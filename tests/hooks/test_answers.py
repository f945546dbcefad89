"""Every hook's answer is checked, and an error names the plugin, the hook and the node."""

import dataclasses
import types
from typing import Literal

import numpy as np
import pytest
from support.fake_backends import backend, codes, graph_of, load, lower, lowered, reasons, steps

from delegate_sdk import DelegateError, PluginError, UnsupportedError, ops
from delegate_sdk.hooks import Claim, Decline, Limits, Payload, Qdq, Tolerance, hookimpl
from delegate_sdk.ir import Op
from delegate_sdk.runtime.session import open_program


class Homemade(Op):
    name = "homemade"

    def infer(self, x, y):
        return x


def reshape_output(graph):
    graph.outputs = [graph.add(ops.Reshape((8,)), *graph.outputs)]


def use_foreign_op(graph):
    graph.outputs = [graph.add(Homemade(), *graph.inputs)]


def drop_input(graph):
    del graph.inputs[1]


WRONG = [
    ("partition", lambda: "yes", "it answered 'yes'; it must answer bool or Claim or Decline or None"),
    ("partition", lambda: 1 / 0, "ZeroDivisionError"),
    ("partition", lambda: Decline(""), "Decline.reason is ''"),
    ("partition", lambda: Claim([], "k"), "holds the offered node"),
    ("partition", lambda node: Claim(node, "k"), "must be a list of nodes"),
    ("partition", lambda node: Claim([node], None), "Claim.kind"),
    ("partition", lambda node: Claim([node, *graph_of("b = relu x").nodes], "k"), "others of the graph"),
    ("partition", lambda node, graph: bool(graph.add(node.op, *node.inputs)), "changed the graph"),
    ("qdq", lambda: True, "must answer Qdq"),
    ("qdq", lambda: Qdq(edge="left"), "Qdq.edge is 'left'"),
    ("optimize", lambda: True, "must answer Graph"),
    ("optimize", lambda graph: reshape_output(graph), "their types must stay"),
    ("optimize", lambda graph: graph.inputs.reverse(), "their order is their external ids"),
    ("optimize", lambda graph: drop_input(graph), "nothing before it defines"),
    ("serialize", lambda: "code", "must answer Payload"),
    ("serialize", lambda: Payload("code"), "Payload.data is 'code'; it must be bytes"),
    ("serialize", lambda: Payload(blobs={"w": [1]}), "Payload.blobs"),
    ("serialize", lambda: Payload(blobs={"w": np.array([1, None])}), "Payload.blobs"),
    ("serialize", lambda graph: reshape_output(graph), "their types must stay"),
    ("load", lambda: print, "must answer Executable"),
]


@pytest.mark.parametrize(("hook", "implementation", "message"), WRONG)
def test_a_wrong_answer_names_plugin_hook_and_node(hook, implementation, message):
    fake = backend(["sub"], **{hook: implementation})
    with pytest.raises(PluginError, match=rf"^the plugin fake, in delegate_{hook} on (.* )?gap, .*{message}"):
        load(lower(graph_of("gap = sub x y", type_=codes()), fake), fake)


def test_an_op_that_no_reader_knows_is_refused_while_lowering():
    with pytest.raises(PluginError, match=r"plugin fake, in delegate_optimize .* homemade.*ops\.fuse"):
        lower(graph_of("a = sub x y"), backend(["sub"], optimize=use_foreign_op))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"version": 1}, "Backend.version"),
        ({"options": {"a": 1}}, "must be a dataclass"),
        ({"limits": Limits(max_nodes=-1)}, "Limits.max_nodes"),
        ({"tolerance": Tolerance(rtol=float("nan"))}, "Tolerance.rtol"),
        ({"prepare": [print]}, "marked @rule"),
        ({"hook_version": 2}, "built for hook version 2"),
    ],
)
def test_a_backends_description_is_checked(field, message):
    with pytest.raises(PluginError, match=message):
        lower(graph_of("a = relu x"), backend(**field))


@pytest.mark.parametrize(
    ("member", "message"),
    [
        ({"delegate_lode": hookimpl(lambda: None)}, "unknown hook 'delegate_lode'"),
        ({"delegate_load": hookimpl(lambda device: None)}, "device"),
        ({"delegate_load": lambda: None}, "unmarked hook, delegate_load"),
        ({"delegate_optimize": hookimpl(lambda options=None: None)}, "gives options a default"),
        ({"delegate_partition": None}, "lacks the hook delegate_partition"),
    ],
)
def test_a_malformed_plugin_is_refused(member, message):
    with pytest.raises(PluginError, match=message):
        lower(graph_of("a = relu x"), types.SimpleNamespace(**vars(backend()) | member))


def test_unknown_hooks_of_another_version_are_reported_as_that():
    future = types.SimpleNamespace(**vars(backend(hook_version=2)), delegate_tune=hookimpl(lambda: None))
    with pytest.raises(PluginError, match="built for hook version 2"):
        lower(graph_of("a = relu x"), future)


def test_a_plugins_own_error_keeps_its_kind():
    class TooLarge(UnsupportedError):
        def __init__(self, size, limit):
            super().__init__(f"{size} > {limit}")
            self.size = size

    def serialize():
        raise TooLarge(9, 8)

    with pytest.raises(TooLarge, match=r"plugin fake, in delegate_serialize .* 9 > 8") as caught:
        lower(graph_of("a = relu x"), backend(["relu"], serialize=serialize))
    assert caught.value.size == 9


class DriverError(DelegateError, OSError):
    def __init__(self, code, unit):
        super().__init__(code, f"{unit} is busy")


class SlottedError(DelegateError):
    __slots__ = ("code",)

    def __new__(cls, code, unit):
        return super().__new__(cls)

    def __init__(self, code, unit):
        self.code = code

    def __str__(self):
        return f"code {self.code}"


@pytest.mark.parametrize("kind", [DriverError, SlottedError])
def test_a_plugins_own_error_keeps_a_message_that_its_class_makes(kind):
    def serialize():
        raise kind(16, "dma")

    with pytest.raises(kind) as caught:
        lower(graph_of("a = relu x"), backend(["relu"], serialize=serialize))
    assert str(caught.value) == str(kind(16, "dma"))
    assert "plugin fake, in delegate_serialize" in caught.value.__notes__[0]


BLOBS = {
    "bytes": b"abc",
    "bytearray": bytearray(b"abc"),
    "nothing": b"",
    "scalar": np.array(3, np.uint32),
    "empty": np.zeros((0, 3), np.float32),
    "misaligned": np.arange(99, dtype=np.uint8)[1:],
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "big-endian": np.arange(6, dtype=">u4").reshape(2, 3).T,
    "records": np.array([(1, 2)], [("opcode", ">u2"), ("address", "<u4")]),
}


@pytest.mark.parametrize("way", ["file", "memory", "payloads"])  # torch.compile loads from memory
def test_blobs_reach_load_as_their_own_bytes(way):
    seen = []
    fake = backend(["relu"], serialize=lambda: Payload(blobs=BLOBS), load=lambda payload: seen.append(payload))
    program = lower(graph_of("a = relu x"), fake)
    {
        "file": lambda: load(program, fake),
        "memory": lambda: open_program(program, backends=[fake]),
        "payloads": lambda: seen.append(program.payloads("fake")[0][1]),
    }[way]()
    for name, given in BLOBS.items():
        blob = seen[0].blobs[name]
        assert (blob.dtype, blob.ndim, blob.flags.writeable) == (np.uint8, 1, False), name
        assert blob.tobytes() == (given.tobytes() if isinstance(given, np.ndarray) else given), name
        assert not blob.size or blob.ctypes.data % 64 == 0, name
    assert BLOBS["scalar"].flags.writeable


def test_numpy_bools_and_none_are_answers():
    fake = backend(partition=lambda node: np.True_ if node.op.name == "relu" else None)
    program = lowered(graph_of("a = relu x; b = tanh a"), fake)
    assert reasons(program) == {("fake", "b"): "it does not take tanh"}


@dataclasses.dataclass
class Options:
    chip: Literal["a", "b"]
    cores: int = 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the option chip"),
        ({"fake": {"chip": "c"}}, "option chip of fake must be"),
        ({"fake": {"chip": "a", "cores": True}}, "must be int, not True"),
        ({"fake": {"core": 2}}, "no option 'core' here; it has chip, cores"),
        ({"cores": 2}, "options go under a backend's name"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(DelegateError, match=message):
        lower(graph_of("a = relu x"), backend(options=Options), options=options)


def test_options_reach_the_hooks():
    fake = backend(partition=lambda options: Decline(repr(options)), options=Options)
    program = lower(graph_of("a = relu x"), fake, options={"fake": {"chip": "b"}})
    assert reasons(program) == {("fake", "a"): "Options(chip='b', cores=1)"}


class Veto:
    def __init__(self, op):
        self.op = op

    @hookimpl
    def delegate_partition(self, node):
        return Decline(f"{self.op} is vetoed") if node.op.name == self.op else None


class Shout:
    @hookimpl(wrapper=True)
    def delegate_partition(self):
        answer = yield
        return Decline(answer.reason.upper()) if isinstance(answer, Decline) else answer


def test_extensions_override_and_wrap_a_backends_hooks():
    graph, fake = graph_of("a = relu x; b = tanh a; c = exp b"), backend(("relu", "tanh", "exp"))
    program = lowered(graph, fake, extensions=[Veto("tanh"), Veto("exp"), Shout])
    assert steps(program) == [("fake", "relu"), (None, "tanh exp")]
    assert list(reasons(program).values()) == ["TANH IS VETOED", "EXP IS VETOED"]
    assert steps(lower(graph, fake)) == [("fake", "relu tanh exp")]


def test_an_extension_without_hooks_is_refused():
    with pytest.raises(PluginError, match="the extension veto has no hooks"):
        lower(graph_of("a = relu x"), backend(), extensions=["veto"])


def test_a_subclass_of_an_answer_can_add_fields():
    class Noted(Payload):
        note: str = ""

    assert (Noted(b"x", note="y").data, Noted(note="y").note) == (b"x", "y")
