"""What a backend's QuantizationNeeds, and integer_io, make of the static schemes."""

import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import module, reload
from torch import nn, randn
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import DelegateError, InputError, UnsupportedError

from .integer_chip import MOBILE_OPS, integer_chip, mobile_network

DTYPES = {"static": "int8", "static_int16": "int16"}


def decibels(got, want):
    want = want.detach().float().numpy()
    return 10 * np.log10(np.square(want).sum() / np.square(np.asarray(got) - want).sum())


def on_chip(net, calls, chip, scheme="static", **arguments):
    """The nodes of the one region, and a function from floats to floats."""
    quantized = delegate_sdk.quantize(export(net, calls[0]), scheme, calls, backend=chip, integer_io=True, **arguments)
    program = delegate_sdk.lower(quantized, [chip], strict=True)
    (step,) = program.methods["forward"].variants[0].steps
    session = reload(program, reference=True)
    (given,), (result,) = session.signature()["inputs"], session.signature()["outputs"]

    def run(x):
        limits = np.iinfo(given["dtype"])
        codes = np.clip(np.rint(x.float().numpy() / given["scale"]) + given["zero_point"], limits.min, limits.max)
        return (session.run(codes.astype(given["dtype"])).astype(float) - result["zero_point"]) * result["scale"]

    return step.graph.nodes, run


def around(function):
    """The function between two layers, on a batch of images."""
    torch.manual_seed(0)
    first = nn.Conv2d(4, 4, 1)
    width = function(first(x := randn(2, 4, 6, 6))).shape[-1]
    net = module(lambda m, x: m.last(function(m.first(x))), first=first, last=nn.Linear(width, 8))
    return net, [(x,), *((randn(2, 4, 6, 6),) for _ in range(3))]


@pytest.mark.parametrize(("scheme", "least"), [("static", 25), ("static_int16", 35)])
def test_a_mobile_network_is_one_region_on_a_chip_with_no_floats(scheme, least):
    net, calls, x = mobile_network()
    nodes, run = on_chip(net, calls, integer_chip(), scheme)
    assert {node.op.name for node in nodes} == {*MOBILE_OPS, "reshape"}
    assert {node.output.dtype.name for node in nodes} == {DTYPES[scheme]}
    assert {node.inputs[1].dtype.name for node in nodes if node.op.name in ("conv", "linear")} == {"int8"}
    assert decibels(run(x), net(x)) > least


LISTED = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "exp", "erf", "sin", "cos", "tanh", "sigmoid", "relu")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid", "silu", "gelu", "elu", "leaky_relu")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": F.relu6,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "add": lambda x: x + 3,
    "sub": lambda x: 1 - x,
    "mul": lambda x: x * x / 6,
    "div": lambda x: x / 6,
    "maximum": lambda x: torch.maximum(x[:, :2], x[:, 2:]),
    "minimum": lambda x: torch.minimum(x[:, :2], x[:, 2:]),
    "matmul": lambda x: x @ x.transpose(2, 3),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "pad": lambda x: F.pad(x, (1, 1, 0, 2)),
    "concat": lambda x: torch.cat([x, x[:, :1]], 1),
    "expand": lambda x: x[:, :1].expand(2, 3, 6, 6),
    "resize": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "sum": lambda x: x.sum(1),
    "cumsum": lambda x: x.cumsum(1),
    "mean": lambda x: x.mean(1),
    "max": lambda x: x.amax(1),
    "min": lambda x: x.amin(1),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 4),
    "layer_norm": nn.LayerNorm(6),
    "rms_norm": nn.RMSNorm(6),
    "group_norm": nn.GroupNorm(2, 4),
    "conv_transpose": nn.ConvTranspose2d(4, 4, 2, 2),
}


@pytest.mark.parametrize("op", LISTED)
def test_an_op_that_the_backend_lists_computes_on_codes(op):
    net, calls = around(LISTED[op])
    net.own = LISTED[op] if isinstance(LISTED[op], nn.Module) else None
    nodes, run = on_chip(net, calls, integer_chip(("conv", "linear", op)))
    assert op in [node.op.name for node in nodes]
    assert decibels(run(*calls[1]), net(*calls[1])) > 25


def test_a_model_with_no_weights_is_quantized_if_its_ops_are_listed():
    net, calls = nn.Sequential(nn.AvgPool2d(2), nn.Hardswish()), [(randn(2, 4, 6, 6),)]
    nodes, run = on_chip(net, calls, integer_chip())
    assert [node.op.name for node in nodes] == ["avg_pool", "hardswish"]
    assert decibels(run(*calls[0]), net(*calls[0])) > 25
    with pytest.raises(UnsupportedError, match="nothing to quantize"):
        on_chip(net, calls, integer_chip(("conv",)))


def test_an_op_that_is_not_listed_stays_in_float():
    net, calls = around(lambda x: x.sigmoid().exp())
    program = delegate_sdk.lower(delegate_sdk.quantize(export(net, calls[0]), "static", calls, backend=integer_chip()))
    (node,) = [
        node for node in program.methods["forward"].variants[0].steps[0].graph.nodes if node.op.name == "sigmoid"
    ]
    assert node.output.quant is None


@pytest.mark.parametrize(
    "needs",
    [{"ops": {"conv", "linear", "sigmod"}}, {"shared_scales": {"sigmod"}}, {"output_ranges": {"sigmod": (0, 1)}}],
)
def test_a_name_that_is_no_op_gives_a_warning(needs):
    net, calls = around(torch.relu)
    with pytest.warns(UserWarning, match="'sigmod', which is no core op; the nearest are \\['sigmoid'") as found:
        delegate_sdk.quantize(export(net, calls[0]), "static", calls, backend=integer_chip(**needs))
    assert found[0].filename == __file__


@pytest.mark.parametrize(
    ("op", "span", "scheme", "parameters"),
    [
        ("sigmoid", (0, 1), "static", (1 / 256, -128)),
        ("softmax", (0, 1), "static", (1 / 256, -128)),
        ("tanh", (-1, 1), "static", (1 / 128, 0)),
        ("sigmoid", (0, 1), "static_int16", (1 / 32768, 0)),
    ],
)
def test_a_backend_can_fix_an_ops_range(op, span, scheme, parameters):
    net, calls = around(LISTED[op])
    nodes, run = on_chip(net, calls, integer_chip(("conv", "linear", op), output_ranges={op: span}), scheme)
    (quant,) = [node.output.quant for node in nodes if node.op.name == op]
    assert (quant.scale, quant.zero_point) == parameters
    assert decibels(run(*calls[1]), net(*calls[1])) > 25


@pytest.mark.parametrize("op", ["maximum", "avg_pool", "resize", "concat"])
def test_a_backend_can_have_an_op_share_one_scale(op):
    net, calls = around(LISTED[op])
    nodes, run = on_chip(net, calls, integer_chip(("conv", "linear", op), shared_scales={op}))
    (node,) = [node for node in nodes if node.op.name == op]
    assert len({value.quant for value in (*node.inputs, node.output)}) == 1
    assert "rescale" not in [node.op.name for node in nodes]
    assert decibels(run(*calls[1]), net(*calls[1])) > 25


@pytest.mark.parametrize("scheme", DTYPES)
def test_a_backend_can_ask_for_powers_of_two(scheme):
    net, calls, x = mobile_network()
    nodes, run = on_chip(net, calls, integer_chip(power_of_two_scales=True), scheme)
    scales = [scale for node in nodes for x in (*node.inputs, node.output) if x.quant for scale in x.quant.scale.flat]
    assert {math.frexp(scale)[0] for scale in scales} == {0.5}
    assert decibels(run(x), net(x)) > 20


def test_a_layer_can_have_its_own_precision():
    net, calls, x = mobile_network()
    nodes, run = on_chip(net, calls, integer_chip(), precision={"2.gate": "int16", "9": "int16"})
    layers = [node.inputs[0].dtype.name for node in nodes if node.op.name in ("conv", "linear")]
    assert layers == [*["int8"] * 3, *["int16"] * 2, *["int8"] * 6, "int16"]
    assert decibels(run(x), net(x)) > 25


@pytest.mark.parametrize(
    ("scheme", "arguments", "message"),
    [
        ("static_int16", {}, "takes no int16 activations; use scheme='static'"),
        ("static", {"precision": {"9": "int16"}}, "9 cannot have the precision 'int16'.* take int8, float"),
        ("static", {"precision": {"head": "int8"}}, "precision names 'head', but no such layer"),
        ("static", {"precision": ["9"]}, "precision maps layer names"),
        ("dynamic", {"integer_io": True}, "integer_io needs fixed scales"),
    ],
)
def test_what_the_backend_or_the_scheme_cannot_take_is_refused(scheme, arguments, message):
    net, calls, _ = mobile_network()
    with pytest.raises(DelegateError, match=message):
        chip = integer_chip(activation_dtypes=("int8",))
        delegate_sdk.quantize(export(net, calls[0]), scheme, calls, backend=chip, **arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_takes_codes_too(dtype):
    net, calls, x = mobile_network()
    want = net(x)
    _, run = on_chip(net.to(dtype), [(x.to(dtype),) for (x,) in calls], integer_chip())
    assert decibels(run(x), want) > 25


def test_integer_io_changes_only_the_float_inputs_and_outputs():
    def forward(m, x, ids):
        y = m.layer(x)
        return {"y": y, "again": y, "picked": y[ids].exp(), "ids": ids + 1}

    net, args = module(forward, layer=nn.Linear(8, 8)), (randn(5, 8), torch.tensor([1, 0]))
    exported = export(net, args, dynamic_shapes=({0: Dim("rows")}, None))
    torch.export.save(delegate_sdk.quantize(exported, "static", [args], integer_io=True), file := io.BytesIO())
    quantized = torch.export.load(file)
    session = reload(delegate_sdk.lower(quantized))
    inputs, outputs = (session.signature("forward")[side] for side in ("inputs", "outputs"))
    assert [(x["dtype"], x["scale"] is None) for x in inputs] == [("int8", False), ("int64", True)]
    assert [x["dtype"] for x in outputs] == ["int8", "int8", "int8", "int64"]
    given = quantized.example_inputs[0]
    got, want = session.run(given[0][:3], given[1]), net(args[0][:3], args[1])
    assert got.pop("ids").tolist() == [2, 1]
    for (name, codes), entry in zip(got.items(), outputs, strict=False):
        assert decibels((codes.astype(float) - entry["zero_point"]) * entry["scale"], want[name]) > 25
    with pytest.raises(InputError, match=r"must be int8, and got float32; quantize it first, with scale 0\.0"):
        session.run(*args)
    with pytest.raises(DelegateError, match="no method 'back'; it has forward"):
        session.signature("back")


def test_integer_io_refuses_a_model_that_changes_its_input():
    net, x = module(lambda m, x: m.layer(x.mul_(2)), layer=nn.Linear(8, 8)), randn(2, 8)
    with pytest.raises(UnsupportedError, match="changes an input in place"):
        delegate_sdk.quantize(export(net, (x,)), "static", [(x,)], integer_io=True)


def test_a_constant_output_stays_float():
    net = module(lambda m, x: (m.layer(x), m.anchors * 2), layer=nn.Linear(8, 8), anchors=randn(4))
    calls, chip = [(randn(2, 8),)], integer_chip()
    quantized = delegate_sdk.quantize(export(net, calls[0]), "static", calls, backend=chip, integer_io=True)
    session = reload(delegate_sdk.lower(quantized, [chip], strict=True), reference=True)
    scores, anchors = session.run(np.zeros((2, 8), np.int8))
    assert scores.dtype == np.int8
    np.testing.assert_array_equal(anchors, 2 * net.anchors.numpy())
