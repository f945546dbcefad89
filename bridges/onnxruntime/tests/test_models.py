"""Each kind of model gives, inside ONNX Runtime, what our own runtime gives."""

import runpy
import types

import delegate_onnxruntime
import numpy as np
import onnx
import pytest
import torch
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import ir


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(x) * 1


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def exported(function, x, **settings):
    return export(Function(function), (torch.from_numpy(x),), **settings)


def mlp():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)).eval()
    return Function(layers)


def assert_same(session, path, *inputs, **settings):
    got = session.run(None, {value.name: np.asarray(x) for value, x in zip(session.get_inputs(), inputs, strict=True)})
    wanted = delegate_sdk.load(path.with_suffix(".dlg"), **settings).run(*inputs)
    for mine, theirs in zip(got, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


def test_a_dynamic_axis_keeps_its_name(wrapped, open_session):
    path = wrapped(export(mlp(), (torch.ones(2, 4),), dynamic_shapes=[{0: Dim("batch", max=64)}]))
    onnx.checker.check_model(path)
    session = open_session(path)
    (x,), (y,) = session.get_inputs(), session.get_outputs()
    assert (x.name, x.type, x.shape, y.shape) == ("x", "tensor(float)", ["batch", 4], ["batch", 3])
    for batch in (2, 64, 5):
        assert_same(session, path, floats(batch, 4))


def test_each_bucket_has_its_own_output_size(wrapped, open_session, capfd):
    program = export(mlp(), (torch.ones(2, 4),), dynamic_shapes=[{0: Dim("batch", max=64)}])
    path = wrapped(program, buckets={"batch": [2, 8]})
    session = open_session(path)
    assert session.get_outputs()[0].shape == ["batch", 3]
    for batch in (2, 8):
        assert_same(session, path, floats(batch, 4))
    assert not capfd.readouterr().err


def test_an_output_size_that_follows_from_the_bucket(wrapped, open_session, capfd):
    program = exported(lambda x: x.relu().flatten(), floats(2, 4), dynamic_shapes=[{0: Dim("batch", max=64)}])
    session = open_session(path := wrapped(program, buckets={"batch": [2, 8]}))
    assert session.get_outputs()[0].shape == [None]
    for batch in (2, 8):
        assert_same(session, path, floats(batch, 4))
    assert not capfd.readouterr().err


def test_empty_strided_and_axisless_tensors_and_a_repeated_output(wrapped, open_session):
    def function(x):
        return (y := x * 2), y, x.sum(), x.shape[0], torch.ones(2)

    path = wrapped(exported(function, floats(3, 4), dynamic_shapes=[{0: Dim("rows", min=0, max=8)}]))
    session = open_session(path)
    for x in (floats(0, 4), floats(4, 3).T, floats(8, 4)[::-2], np.broadcast_to(floats(4), (5, 4))):
        for got, wanted in zip(session.run(None, {"x": x}), function(torch.from_numpy(x.copy())), strict=True):
            assert got.shape == np.shape(wanted)
            np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_runtime_s_warning_is_logged_once(wrapped, open_session, capfd):
    session = open_session(wrapped(exported(torch.relu, floats(2, 4), dynamic_shapes=[{0: Dim.DYNAMIC}])))
    for _ in range(2):
        session.run(None, {"x": floats(1, 4)})
    assert capfd.readouterr().err.count("export traced only sizes from 2") == 1


def test_an_output_sized_by_the_data(wrapped, open_session):
    path = wrapped(exported(lambda x: (x[x > 0], x.sum()), floats(9)))
    session = open_session(path)
    for x in (floats(9), -np.ones(9, np.float32), np.ones(9, np.float32)):
        assert_same(session, path, x)


def test_a_branch(wrapped, open_session):
    path = wrapped(exported(lambda x: torch.cond(x.sum() > 0, torch.neg, torch.exp, (x,)), floats(4)))
    session = open_session(path)
    for sign in (1, -1):
        assert_same(session, path, sign * floats(4))


def test_an_int_argument_is_an_int64_scalar(wrapped, open_session):
    class Head(torch.nn.Module):
        def forward(self, x, n):
            return x[:n] * 2

    path = wrapped(export(Head(), (torch.ones(8), 3), dynamic_shapes=[None, Dim.DYNAMIC]))
    session = open_session(path)
    assert (session.get_inputs()[1].type, session.get_inputs()[1].shape) == ("tensor(int64)", [])
    for n in (2, 5):
        assert_same(session, path, floats(8), n)


def test_a_model_with_no_inputs(wrapped, open_session):
    class Noise(torch.nn.Module):
        def forward(self):
            return torch.rand(4)

    path = wrapped(export(Noise(), ()))
    assert_same(open_session(path), path)
    assert_same(open_session(path, seed=7), path, seed=7)


def test_every_dtype_and_names_that_clash(wrapped, open_session):
    dtypes = ["bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
    graph = ir.Graph()
    names = ["x", "x_1", *(f"é {dtype}" for dtype in dtypes[2:])]
    inputs = [graph.input(n, ir.TensorType(np.dtype(d), (3,))) for n, d in zip(names, dtypes, strict=True)]
    graph.outputs = [*inputs, inputs[0]]
    path = wrapped(graph)
    session = open_session(path)
    assert [value.name for value in session.get_inputs()] == names
    assert len({value.name for value in (*session.get_inputs(), *session.get_outputs())}) == 2 * len(dtypes) + 1
    assert_same(session, path, *(np.arange(3).astype(dtype) for dtype in dtypes))


def test_bfloat16(wrapped, open_session):
    x = torch.tensor([-1, 2.5], dtype=torch.bfloat16)
    session, y = open_session(wrapped(export(Function(torch.relu), (x,)))), torch.empty_like(x)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], x.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, "cpu", 0, onnx.TensorProto.BFLOAT16, [2], y.data_ptr())
    session.run_with_iobinding(binding)
    assert y.tolist() == [0, 2.5]


def test_complex_tensors_are_pairs_of_floats(wrapped, open_session):
    pairs = floats(3, 2)
    x = pairs.view(np.complex64)[:, 0]
    path = wrapped(exported(lambda x: x * x, x))
    session = open_session(path)
    assert session.get_modelmeta().custom_metadata_map["x.complex"] == "true"
    got = session.run(None, {"x": pairs})[0].view(np.complex64)[:, 0]
    np.testing.assert_array_equal(got, delegate_sdk.load(path.with_suffix(".dlg")).run(x))


def test_quantized_edges_carry_their_scale_and_zero_point(wrapped, open_session):
    x = torch.from_numpy(floats(8, 4))
    path = wrapped(delegate_sdk.quantize(export(mlp(), (x,)), "static", [(x,)], integer_io=True))
    session, signature = open_session(path), delegate_sdk.load(path.with_suffix(".dlg")).signature()
    facts = session.get_modelmeta().custom_metadata_map
    for edge in (*signature["inputs"], *signature["outputs"]):
        assert float(facts[f"{edge['name']}.scale"]) == edge["scale"]
        assert int(facts[f"{edge['name']}.zero_point"]) == edge["zero_point"]
    assert_same(session, path, np.arange(-16, 16, dtype=np.int8).reshape(8, 4))


def test_state_belongs_to_the_session(wrapped, open_session):
    path, feed = wrapped(export(Total(), (torch.ones(4),))), {"x": np.ones(4, np.float32)}
    assert any(attribute.s.endswith(b" stateful") for attribute in onnx.load(path).graph.node[0].attribute)
    first, second = open_session(path), open_session(path)
    assert [session.run(None, feed)[0][0] for session in (first, first, second, first)] == [1, 2, 1, 3]
    first.set_ep_dynamic_options({"delegate.reset": "1"})
    assert [session.run(None, feed)[0][0] for session in (first, second, first)] == [1, 2, 2]


def test_one_of_several_methods(lowered, open_session, tmp_path):
    total = export(Total(), (torch.ones(4),))
    path = lowered({"negate": exported(torch.neg, floats(4)), "add": total, "add_too": total})
    with pytest.raises(delegate_sdk.DelegateError, match="give `method` as one of negate, add, add_too"):
        delegate_onnxruntime.wrap(path, tmp_path / "m.onnx")
    delegate_onnxruntime.wrap(path, tmp_path / "m.onnx", method="negate")
    np.testing.assert_array_equal(open_session(tmp_path / "m.onnx").run(None, {"x": floats(4)})[0], -floats(4))
    with pytest.warns(UserWarning, match="add reads state that add_too can change"):
        delegate_onnxruntime.wrap(path, tmp_path / "m.onnx", method="add")


@pytest.mark.parametrize(
    ("function", "cause"), [(lambda x: x.add_(1) * 2, "changes its input x"), (lambda x: None, "returns no tensor")]
)
def test_what_onnx_cannot_say_is_refused(lowered, tmp_path, function, cause):
    with pytest.raises(delegate_sdk.UnsupportedError, match=cause):
        delegate_onnxruntime.wrap(lowered(exported(function, floats(4))), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_the_native_template_runs_unchanged(delegate, cc, wrapped, open_session, tmp_path):
    delegate("new", "chip", "--native", cwd=tmp_path)
    backend = types.SimpleNamespace(**runpy.run_path(str(tmp_path / "chip/delegate_chip/__init__.py")))
    library = cc(tmp_path / "chip/native/backend.c", backend.delegate_backend().library, "-shared", "-fPIC")
    model, x = mlp(), floats(2, 4)
    path = wrapped(export(model, (torch.from_numpy(x),)), backend)
    try:
        delegate_onnxruntime.register([library, "xnnpack_like"])
        session = open_session(path)
    finally:
        delegate_onnxruntime.register()
    assert_same(session, path, x, backends=[backend])
    np.testing.assert_allclose(session.run(None, {"x": x})[0], model(torch.from_numpy(x)).detach(), atol=1e-6)
