"""delegate_sdk.quantize"""

import copy
import io

import pytest
import torch
from support.helpers import assert_close, module, reload
from support.model_cases import Takes, all_ops, assert_within_steps, file_size
from torch import nn, randn, tensor
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import DelegateError, InputError


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.3, 3)
    layer.weight.data.uniform_(0.5, 2)
    return layer


def values(program):
    nodes = [node for step in program.methods["forward"].variants[0].steps for node in step.graph.nodes]
    return [node.inputs for node in nodes if node.op.name in ("linear", "dynamic_linear", "conv", "take")]


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)))
    return export(net, (randn(32, 8),))


def test_a_residual_network_is_all_integer():
    def forward(m, x):
        y = m.stem(x)
        z = m.body(y)
        z += y
        return m.head(z.relu_())

    net = module(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        body=nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), norm(8)),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 10)),
    )
    x = randn(4, 3, 12, 12)
    quantized = delegate_sdk.quantize(export(net, (x,)), calibration=[(x,)])
    program = delegate_sdk.lower(quantized)
    assert " ".join(all_ops(program)) == "quantize conv relu max_pool conv add relu mean reshape linear dequantize"
    assert_within_steps(reload(program).run(x), quantized.module()(x))
    assert relative_error(quantized.module()(x), net(x)) < 0.03


# Each bound is about twice the rounding noise of three layers: 1/255 of a range for 8 bits, 1/15 for 4.
@pytest.mark.parametrize(
    ("scheme", "activation", "low", "bound"),
    [
        ("static", "int8", -127, 0.04),
        ("static_uint8", "uint8", -127, 0.04),
        ("dynamic", "int8", -127, 0.02),
        ("8da4w", "int8", -8, 0.2),
        ("weight_int8", "float32", -127, 0.02),
        ("weight_int4", "float32", -8, 0.2),
    ],
)
def test_scheme(mlp, scheme, activation, low, bound):
    (x,), before = mlp.example_inputs[0], (str(mlp), copy.deepcopy(dict(mlp.state_dict)))
    quantized = delegate_sdk.quantize(mlp, scheme, [(x,)], group_size=8)
    assert str(mlp) == before[0]
    torch.testing.assert_close(dict(mlp.state_dict), before[1], rtol=0, atol=0)
    assert 0 < relative_error(quantized.module()(x), mlp.module()(x)) < bound
    program = delegate_sdk.lower(quantized)
    assert [(v[0].dtype.name, v[1].quant.qmin) for v in values(program)] == [(activation, low)] * 3
    assert_within_steps(reload(program).run(x), quantized.module()(x))


@pytest.mark.parametrize("scheme", ["static", "8da4w"])
def test_shapes_guards_and_keywords_survive_also_in_a_file(scheme):
    def forward(m, x, *, gain):
        return {"y": m.fc(x) * gain if x.shape[1] % 2 == 0 else x}

    net, gain = module(forward, fc=nn.Linear(32, 3)), randn(3)
    shapes = {"x": {0: Dim("batch", max=5), 1: Dim.AUTO}, "gain": None}
    exported = export(net, (randn(2, 4, 32),), {"gain": gain}, dynamic_shapes=shapes)
    calls = [{"gain": gain, "x": randn(5, 2, 32)}, ((randn(3, 6, 32).numpy(),), {"gain": gain})]
    quantized, stream = delegate_sdk.quantize(exported, scheme, calls), io.BytesIO()
    torch.export.save(quantized, stream)
    with pytest.raises(InputError, match="batch"):
        reload(delegate_sdk.lower(quantized)).run(randn(6, 4, 32), gain=gain)
    for program in (quantized, torch.export.load(io.BytesIO(stream.getvalue()))):
        session, x = reload(delegate_sdk.lower(program)), randn(1, 8, 32)
        assert_within_steps(session.run(x, gain=gain), program.module()(x, gain=gain), 2)
        with pytest.raises(InputError, match="% 2"):
            session.run(randn(2, 3, 32), gain=gain)


def test_calibration_carries_state_and_leaves_it_as_it_was():
    def forward(m, x):
        m.total.add_(x)
        return m.fc(m.total)

    net, x = module(forward, total=torch.zeros(4, 4), fc=nn.Linear(4, 4)), torch.rand(4, 4) + 1
    session = reload(delegate_sdk.lower(delegate_sdk.quantize(export(net, (x,)), calibration=[(x,)] * 3)))
    assert not net.total.any()
    for _ in range(3):
        assert relative_error(torch.tensor(session.run(x)), net(x)) < 0.05


def test_norms_after_shared_layers_are_not_folded_into_each_other():
    def forward(m, x):
        y = m.conv(x)
        return m.a(y), y, m.b(m.conv(-x)), m.a(m.conv(x * 0.5)), m.a(m.fc(x))

    net, x = module(forward, conv=nn.Conv2d(4, 4, 1), fc=nn.Linear(4, 4), a=norm(4), b=norm(4)), randn(4, 4, 4, 4)
    results = reload(delegate_sdk.lower(delegate_sdk.quantize(export(net, (x,)), calibration=[x]))).run(x)
    for got, want in zip(results, net(x), strict=True):
        assert relative_error(torch.tensor(got), want) < 0.03


@pytest.mark.parametrize("scheme", ["dynamic", "8da4w"])
@pytest.mark.parametrize("shape", [(8, 1), (2, 3, 1), (1,)])
def test_a_layer_with_one_input_feature(scheme, shape):
    net, x = nn.Linear(1, 32).eval(), randn(shape)
    quantized = delegate_sdk.quantize(export(net, (x,)), scheme)
    assert_close(reload(delegate_sdk.lower(quantized)).run(x), net(x))  # one weight for each scale rounds to itself


def test_masks_and_indices_are_not_rounded():
    def forward(m, ids, mask):
        x = m.fc(m.table(ids + 1))
        return torch.softmax(x @ x.t() + mask, -1)

    net = module(forward, table=nn.Embedding(9, 8), fc=nn.Linear(8, 8))
    args = torch.arange(5), torch.full((5, 5), -torch.inf).triu(1)
    got = reload(delegate_sdk.lower(delegate_sdk.quantize(export(net, args), calibration=[args]))).run(*args)
    assert relative_error(torch.tensor(got), net(*args)) < 0.03


@pytest.mark.parametrize(("scheme", "bytes_each"), [("weight_int8", 1), ("weight_int4", 0.5)])
def test_tied_tables_and_addmm_layers_are_stored_once_and_small(scheme, bytes_each, tmp_path):
    def forward(m, ids):
        return torch.addmm(m.b, m.table(ids), m.w) @ m.table.weight.T

    net, ids = module(forward, table=nn.Embedding(768, 256), w=randn(256, 256), b=randn(256)), torch.arange(5)
    quantized = delegate_sdk.quantize(export(net, (ids,)), scheme, group_size=256)
    program = delegate_sdk.lower(quantized)
    assert all_ops(program) == ["take", "linear", "linear"]
    assert file_size(program, tmp_path) < 1024 * 256 * bytes_each + 12_000
    assert_close(reload(program).run(ids), quantized.module()(ids), atol=0.01)  # sums reach thousands


@pytest.mark.parametrize(("skip", "kept"), [(["0"], [0]), (["2"], [1, 2]), (["*.1"], [2])])
def test_skipped_layers_stay_float(mlp, skip, kept):
    program = delegate_sdk.lower(delegate_sdk.quantize(mlp, calibration=[mlp.example_inputs[0]], skip=skip))
    assert [i for i, (_, weight, _) in enumerate(values(program)) if weight.quant is None] == kept


def test_follows_the_backends_needs(mlp):
    backend = Takes(activation_dtypes=("uint8",), symmetric_activations=True, per_channel_weights=False)
    program = delegate_sdk.lower(delegate_sdk.quantize(mlp, calibration=[mlp.example_inputs[0]], backend=backend))
    for x, weight, _ in values(program):
        assert (x.dtype.name, x.quant.zero_point, weight.quant.per_tensor) == ("uint8", 128, True)


def test_quantizes_only_the_ops_that_the_backend_names():
    net, x = module(lambda m, x: m.fc(m.conv(x)), conv=nn.Conv1d(2, 2, 1), fc=nn.Linear(4, 4)), randn(3, 2, 4)
    quantized = delegate_sdk.quantize(export(net, (x,)), calibration=[x], backend=Takes(ops=frozenset({"linear"})))
    assert all_ops(delegate_sdk.lower(quantized)) == ["conv", "quantize", "linear", "dequantize"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "int3"}, "no scheme 'int3'.*8da4w"),
        ({}, "needs a list of typical calls"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [(randn(32, 8), 1)]}, r"calibration\[0\] has 2 arguments"),
        ({"calibration": [(randn(32, 8),), (randn(3, 8),)]}, r"calibration\[1\] does not fit"),
        ({"calibration": [(randn(32, 8).double(),)]}, "must be torch.float32"),
        ({"calibration": [(torch.full((32, 8), torch.nan),)]}, "finite"),
        ({"scheme": "dynamic", "skip": ["2.7"]}, "no such layer.*2.1"),
        ({"scheme": "dynamic", "skip": "0"}, "must be a list"),
        ({"scheme": "dynamic", "skip": None}, "must be a list"),
        ({"scheme": "dynamic", "skip": iter(["0"])}, "must be a list"),
        ({"scheme": "dynamic", "skip": ["*"]}, "nothing to quantize"),
        ({"scheme": "8da4w", "group_size": 0}, "group_size"),
        ({"scheme": "static_uint8", "backend": Takes(activation_dtypes=("int8",))}, "no uint8"),
        ({"scheme": "dynamic", "backend": "nonesuch"}, "no backend 'nonesuch'"),
    ],
)
def test_mistakes_are_named(mlp, arguments, message):
    with pytest.raises(DelegateError, match=message):
        delegate_sdk.quantize(mlp, **arguments)


@pytest.mark.parametrize("scheme", ["dynamic", "8da4w"])
def test_an_empty_example(scheme):
    x = randn(0, 64)
    quantized = delegate_sdk.quantize(export(nn.Sequential(nn.Linear(64, 9)), (x,)), scheme)
    assert reload(delegate_sdk.lower(quantized)).run(x).shape == (0, 9)


@pytest.mark.parametrize("scheme", ["static", "dynamic", "8da4w", "weight_int8"])
def test_a_loops_body_is_left_as_it_was(scheme):
    def forward(m, x):
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, m.step(y).tanh()), (tensor(0), m.stem(x)))[1]

    net, x = module(forward, stem=nn.Linear(32, 32), step=nn.Linear(32, 32)), randn(8, 32)
    exported = export(net, (x,))
    before = str(exported)
    quantized = delegate_sdk.quantize(exported, scheme, calibration=[(x,)] if scheme == "static" else None)
    assert str(exported) == before
    torch.testing.assert_close(exported.module()(x), net(x))
    assert 0 < relative_error(tensor(reload(delegate_sdk.lower(quantized)).run(x)), net(x)) < 0.2


@pytest.mark.parametrize("scheme", ["static", "dynamic", "8da4w", "weight_int8", "text_int8", "text_int4"])
def test_a_layer_after_a_size_from_data(scheme):
    net, x = module(lambda m, x: m.fc(x[x[:, 0] > 0]), fc=nn.Linear(64, 8)), randn(16, 64)
    quantized = delegate_sdk.quantize(export(net, (x,)), scheme, calibration=[(x,)] if scheme == "static" else None)
    session = reload(delegate_sdk.lower(quantized))
    assert 0 < relative_error(tensor(session.run(x)), net(x)) < 0.2
    assert session.run(-x.abs()).shape == (0, 8)
