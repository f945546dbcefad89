"""What is saved is what is read: types, constants, attributes, sources, payloads and signatures."""

import dataclasses

import numpy as np
import pytest
from support.small_graphs import F32, chain, floats

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.format.parts import Declined, Method, Step, Variant
from delegate_sdk.format.program import Program
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Backend, Payload, hookimpl
from delegate_sdk.ir import Graph, Quantization, Source, TensorType, Value, dims, symbol
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.signature import Guard, Tree
from delegate_sdk.ir.types import FLOAT32, INT8
from delegate_sdk.lowering.pipeline import lower_graphs, positional_signature
from delegate_sdk.runtime.reference import Reference


def one_step(graph, backend=None, payload=None, signature=None, state=None, **more):
    inputs, outputs = (tuple(Value(v.name, v.type) for v in side) for side in (graph.inputs, graph.outputs))
    step = Step(backend, graph, inputs, outputs, payload or Payload(), ("op",), "1.2", "package")
    method = Method(signature or positional_signature(graph), inputs, (Variant(inputs, outputs, (step,), **more),))
    return Program({"forward": method}, state or {})


def relu(shape=(2,)):
    graph = Graph()
    with graph.deriving("y é", [Source("relu", "net.py:3: é = relu(x)"), Source("other")]):
        graph.outputs = [graph.add(ops.OPS["relu"](), graph.input("x", TensorType(FLOAT32, shape)))]
    return graph


@pytest.fixture
def reread(tmp_path):
    def reread(program):
        first, second = tmp_path / "é 1.dlg", tmp_path / "2.dlg"
        program.save(first)
        loaded = read_program(first)
        loaded.save(second)
        assert first.read_bytes() == second.read_bytes()
        assert loaded.describe() == program.describe()
        return loaded

    return reread


def only_step(program):
    return program.methods["forward"].variants[0].steps[0]


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)], ids=str)
def test_constants_and_state_of_every_dtype(reread, shape):
    random, graph = np.random.default_rng(0), Graph()
    arrays = {name: np.asarray(random.uniform(0, 100, shape[::-1])).astype(dtype).T for name, dtype in DTYPES.items()}
    graph.outputs = map(graph.constant, arrays.values())
    loaded = reread(one_step(graph, state=arrays))
    for (name, want), value in zip(arrays.items(), only_step(loaded).graph.outputs, strict=True):
        for got in (value.data, loaded.state[name]):
            assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize(
    "quant",
    [
        Quantization(0.1, -3),  # its reciprocal is not that of its float32 scale's
        Quantization([[0.5], [0.25]], 0, -127, 127),
        Quantization([[1, 2], [3, 4]], [[0, 1], [-1, 2]], -8, 7),
        Quantization(1, [[1], [2]]),
    ],
    ids=str,
)
def test_quantization(reread, quant):
    graph, codes = Graph(), np.arange(-6, 6, dtype=INT8).reshape(2, 6)
    graph.outputs = [graph.constant(codes, quant=quant)]
    (value,) = only_step(reread(one_step(graph))).graph.outputs
    assert value.quant == quant
    np.testing.assert_array_equal(value.data, codes, strict=True)


def test_sizes_signatures_sources_and_reasons(reread):
    n, m = symbol("n", 1, 64), symbol("m")
    graph = relu((n, m, 2 * n * m - 3 + 7, dims.minimum(n // 2 + m % 3, m)))
    constants = [Tree("constant", value=v) for v in (None, True, 1, -0.0, float("inf"), "", "é", -(2**63))]
    result = Tree("dict", (Tree("tensor"), Tree("list", tuple(constants))), (0, "rest"))
    signature = positional_signature(graph)._replace(result=result, guards=(Guard(dims.apply("le", n, m), "n <= m"),))
    declined = (Declined("y", "relu", "chip", "too big", "net.py:3"),)
    method = reread(one_step(graph, signature=signature, declined=declined, sizes={"n": 4})).methods["forward"]
    assert repr(method.signature) == repr(signature)
    (variant,) = method.variants
    assert (variant.declined, variant.sizes) == (declined, {"n": 4})
    assert method.inputs[0].type == graph.inputs[0].type
    assert dims.bounds(method.inputs[0].shape[0]) == (1, 64)
    assert variant.steps[0].graph.nodes[0].sources == graph.nodes[0].sources


def test_dimensions_that_differ_only_in_bounds_stay_apart(reread):
    methods = {name: one_step(relu((symbol("n", 1, high),))).methods["forward"] for name, high in (("a", 4), ("b", 9))}
    assert [dims.bounds(m.inputs[0].shape[0]) for m in reread(Program(methods, {})).methods.values()] == [
        (1, 4),
        (1, 9),
    ]


def test_fused_bodies_payloads_and_blobs(reread):
    graph, parameters = relu(), (True, 1, 1.0, "tile")
    ops.fuse(graph, graph.nodes, "mine", parameters)
    blobs = {"code": b"\0\0\0", "none": b"", "table": np.float32([[1, 2], [3, 4]]).T}
    step = only_step(reread(one_step(graph, "chip", Payload(b"\0own\0", blobs=blobs, target="v2"))))
    op = step.graph.nodes[0].op
    assert (op.kind, repr(op.parameters), op.labels) == ("mine", repr(parameters), ["relu"])
    assert (step.backend_version, step.package, step.payload.data, step.payload.target) == (
        "1.2",
        "package",
        b"\0own\0",
        "v2",
    )
    assert {name: blob.tobytes() for name, blob in step.payload.blobs.items()} == blobs | {
        "table": blobs["table"].tobytes()
    }


@pytest.mark.parametrize("value", [2**63, "\udc80"], ids=ascii)
def test_what_cannot_be_saved_is_refused_and_the_old_file_kept(tmp_path, value):
    graph, path = relu(), tmp_path / "model.dlg"
    path.write_text("old")
    signature = positional_signature(graph)._replace(result=Tree("constant", value=value))
    with pytest.raises(delegate_sdk.FormatError, match="cannot be saved"):
        one_step(graph, signature=signature).save(path)
    assert path.read_text() == "old"


def test_a_missing_plugin_names_the_way_out(tmp_path):
    one_step(relu(), "chip").save(path := tmp_path / "model.dlg")
    with pytest.raises(delegate_sdk.PluginError, match="install the package package, or load with reference=True"):
        delegate_sdk.load(path)
    assert delegate_sdk.load(path, reference=True).run(np.float32([-1, 2]))[0].tolist() == [0, 2]
    for wrong in (None, 0, b"x".join):
        with pytest.raises(delegate_sdk.DelegateError, match="path"):
            delegate_sdk.load(wrong)


def test_every_executable_is_closed_even_if_one_fails(tmp_path):
    closed = []

    class Stubborn(Reference):
        def close(self):
            closed.append(self)
            raise RuntimeError("busy")

    class Chip:
        delegate_backend = hookimpl(lambda self: Backend("chip"))
        delegate_partition = hookimpl(lambda self: True)
        delegate_load = hookimpl(lambda self: Stubborn())

    program = one_step(relu(), "chip")
    dataclasses.replace(program, methods=dict.fromkeys("ab", program.methods["forward"])).save(tmp_path / "model.dlg")
    session = delegate_sdk.load(tmp_path / "model.dlg", backends=[Chip()])
    with pytest.raises(Exception, match="busy"):
        session.close()
    assert len(closed) == 2


def test_methods_keep_their_own_bounds_for_a_dimension_of_one_name(tmp_path):
    graphs = {name: chain(floats(symbol("n", 1, high)), ops.OPS["neg"]()) for name, high in (("a", 4), ("b", 9))}
    methods = {name: (graph, positional_signature(graph)) for name, graph in graphs.items()}
    lower_graphs(methods, {}, [], False).save(tmp_path / "model.dlg")
    session, x = delegate_sdk.load(tmp_path / "model.dlg"), np.ones(9, F32)
    assert session.methods["b"](x)[0].tolist() == [-1] * 9
    with pytest.raises(delegate_sdk.InputError, match="4"):
        session.methods["a"](x)


def test_attachments_are_kept_through_a_second_save(tmp_path):
    attachments = {"tokenizer.json": "é".encode(), "empty": b"", "zeros": bytes(5000)}
    one_step(chain(floats(2), ops.OPS["neg"]())).save(tmp_path / "first.dlg", attachments=attachments)
    read_program(tmp_path / "first.dlg").save(tmp_path / "second.dlg")
    assert delegate_sdk.load(tmp_path / "second.dlg").clone().attachments == attachments


@pytest.mark.parametrize("attachments", [{"labels": "text"}, {1: b""}, {"a\0b": b""}, [b""]], ids=ascii)
def test_attachments_must_be_bytes_by_name(tmp_path, attachments):
    with pytest.raises(delegate_sdk.DelegateError, match="attachment"):
        one_step(chain(floats(2), ops.OPS["neg"]())).save(tmp_path / "model.dlg", attachments=attachments)
    assert not list(tmp_path.iterdir())
