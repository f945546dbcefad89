"""How the static schemes keep accuracy, min_snr, and what quantize reports."""

import gc
import io
import sys
import weakref

import pytest
import torch
from support.helpers import module
from torch import nn, randn
from torch.export import export

import delegate_sdk
from delegate_sdk import DelegateError, progress
from delegate_sdk.toolkit import integer_bias

from .integer_chip import integer_chip, mobile_network


def decibels(quantized, net, *args):
    with torch.no_grad():
        want = net(*args)
        return float(20 * (want.norm() / (quantized.module()(*args) - want).norm()).log10())


def reported(net, calls, scheme="static", **arguments):
    reports = []
    quantized = delegate_sdk.quantize(export(net, calls[0]), scheme, calls, report=reports.append, **arguments)
    return quantized, *reports


def nodes_of(quantized):
    return delegate_sdk.lower(quantized).methods["forward"].variants[0].steps[0].graph.nodes


def samples(*shape, count=8):
    return [(randn(*shape),) for _ in range(count)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def uneven(first, between, last):
    """One channel between the layers is 300 times the others, and the second layer undoes that."""
    with torch.no_grad():
        first.weight[0] *= 300
        first.bias[0] *= 300
        last.weight[:, 0] /= 300
    return nn.Sequential(first, *between, last).eval()


UNEVEN = {
    "linear": lambda: (uneven(nn.Linear(16, 16), [nn.ReLU()], nn.Linear(16, 16)), (32, 16)),
    "pooled": lambda: (uneven(nn.Conv2d(4, 8, 3), [nn.ReLU(), nn.MaxPool2d(2)], nn.Conv2d(8, 8, 3)), (2, 4, 12, 12)),
    "averaged": lambda: (
        uneven(nn.Conv2d(4, 8, 3), [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()], nn.Linear(8, 8)),
        (8, 4, 6, 6),
    ),
    "selected": lambda: (uneven(nn.Linear(16, 16), [module(lambda m, x: x[:, 0])], nn.Linear(16, 16)), (32, 16, 16)),
    "normalized": lambda: (uneven(nn.LayerNorm(16), [], nn.Linear(16, 16)), (32, 16)),
}


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("name", UNEVEN)
def test_a_loud_channel_does_not_drown_the_others(name, per_channel):
    net, shape = UNEVEN[name]()
    quantized, _ = reported(net, calls := samples(*shape), per_channel=per_channel)
    assert decibels(quantized, net, *calls[0]) > 30  # one scale for the channels as they are gives under 10


def test_equalization_changes_no_result():
    """min_snr past reach leaves every layer in float, with its equalized weights."""
    net, calls, x = mobile_network()
    with pytest.warns(UserWarning, match="min_snr=500 was not reached: .* with every layer in float; ask for less"):
        quantized, _ = reported(net, calls, min_snr=500)
    assert any("equalized" in name for name in quantized.state_dict)
    assert decibels(quantized, net, x) > 110


def test_biases_make_up_for_the_mean_error_of_weights():
    net = nn.Conv1d(4, 4, 33, groups=4)
    net.weight.data.fill_(0.0035)[:, :, 0] = 1  # all the small ones round to zero
    calls = [(1 + x / 8,) for (x,) in samples(8, 4, 64)]
    quantized, _ = reported(net, calls)
    assert (quantized.module()(*calls[0]) - net(*calls[0])).mean().abs() < 0.005  # else 32 * 0.0035


def test_a_rare_extreme_is_clipped_inside_but_not_in_a_result():
    x = randn(40_000, 16)
    x[0, 0] = 40
    net = nn.Linear(16, 16)
    net.weight.data.copy_(torch.eye(16))
    layer = next(node for node in nodes_of(reported(net, [(x,)])[0]) if node.op.name == "linear")
    tops = [(127 - value.quant.zero_point) * value.quant.scale for value in (layer.inputs[0], layer.output)]
    assert tops[0] < 30 < 39 < tops[1]


@pytest.mark.parametrize(("backend", "floats"), [("xnnpack_like", True), ("chip", False)])
def test_the_residual_stream_stays_in_float_where_the_backend_has_float_kernels(backend, floats):
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x)
        return m.norm(x)

    blocks = [nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)) for _ in range(2)]
    net = module(forward, blocks=nn.ModuleList(blocks), norm=nn.LayerNorm(16))
    chosen = integer_chip(("linear", "add", "gelu", "layer_norm")) if backend == "chip" else backend
    quantized, report = reported(net, samples(8, 16), backend=chosen)
    stream = [node for node in nodes_of(quantized) if node.op.name in ("add", "layer_norm")]
    assert (len(stream), {node.output.quant is None for node in stream}) == (5, {floats})
    assert (report.weights, report.arithmetic) == (1, 1)


def with_one_harmful_layer():
    """The third layer's input has outliers, in no channel of their own, and its result needs the small numbers."""

    def forward(m, x):
        y = m.b(m.a(x).tanh())
        return m.d(m.c((3 * y).sinh() ** 3).tanh())

    return module(forward, **{name: nn.Linear(16, 16) for name in "abcd"}), samples(64, 16)


@pytest.mark.parametrize(("dtypes", "level"), [(("int8", "int16"), "int16"), (("int8",), "float")])
def test_min_snr_raises_the_harmful_layer_and_no_other(dtypes, level):
    net, calls = with_one_harmful_layer()
    chip = integer_chip(("linear",), activation_dtypes=dtypes, float_kernels=True)
    wanted = reported(net, calls, backend=chip)[1].snr[0] + 8
    quantized, report = reported(net, calls, backend=chip, min_snr=wanted)
    assert report.raised == {"c": level}
    assert report.snr[0] >= wanted
    assert decibels(quantized, net, *calls[0]) > wanted - 3
    assert reported(net, calls, backend=chip, precision=report.raised)[1].snr[0] >= wanted


def test_min_snr_that_is_met_raises_nothing():
    assert reported(*mobile_network()[:2], min_snr=10)[1].raised == {}


def test_min_snr_says_how_far_it_got():
    net, calls, _ = mobile_network()
    with pytest.warns(UserWarning, match=r"have \d+\.\d dB with every layer in int16; the backend takes nothing wider"):
        _, report = reported(net, calls, backend=integer_chip(), min_snr=90)
    assert 35 < report.snr[0] < 90


def test_min_snr_gives_4_bit_weights_8_bits():
    net = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    quantized, report = reported(net, samples(8, 64), "weight_int4", min_snr=35)
    assert report.raised.keys() == {"0", "1"}
    assert set(report.raised.values()) == {"int8"}
    assert decibels(quantized, net, randn(8, 64)) > 35


@pytest.mark.parametrize(
    ("forward", "arguments", "message"),
    [
        (lambda m, x: m.layer(x), {"min_snr": "high"}, "min_snr is a number of decibels"),
        (
            lambda m, x: m.layer(x),
            {"min_snr": 20, "calibration": None},
            "min_snr is measured on a list of typical calls",
        ),
        (lambda m, x: m.layer(x).argmax(1), {"min_snr": 20}, "min_snr needs a float output"),
        (lambda m, x: m.layer(x), {"report": True}, "report must be a function"),
    ],
)
def test_arguments_that_cannot_work_are_refused(forward, arguments, message):
    calls = samples(2, 8)
    exported = export(module(forward, layer=nn.Linear(8, 8)), calls[0])
    with pytest.raises(DelegateError, match=message):
        delegate_sdk.quantize(exported, "dynamic", **{"calibration": calls} | arguments)


def tagger():
    def forward(m, ids):
        return m.head(m.body(m.lstm(m.table(ids))[0]))

    parts = {"table": nn.Embedding(100, 8), "lstm": nn.LSTM(8, 8), "body": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    return module(forward, **parts), [(torch.randint(100, (5, 2)),) for _ in range(4)]


@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_the_report_names_what_was_left_and_why(scheme):
    net, calls = tagger()
    with pytest.warns(UserWarning, match="left 94% of the weights in float, above all in table: .*include") as found:
        quantized, report = reported(net, calls, scheme, skip=["head"])
    assert found[-1].filename == __file__
    assert (report.weights, report.arithmetic) == pytest.approx((64 / 1400, 64 / 600))
    assert {layer.name: layer.reason for layer in report.left} == {
        "table": f"{scheme} takes no embedding layers; give include=['embedding']",
        "lstm": f"{scheme} takes no recurrent layers; give include=['recurrent']",
        "head": "it was skipped",
    }
    each = [decibels(quantized, net, *call) for call in calls]
    assert min(each) <= report.snr[0] <= max(each)
    assert "  lstm: 36.6% of the weights, 85.3% of the arithmetic" in str(report)


@pytest.mark.filterwarnings("error:quantize left")
@pytest.mark.parametrize("scheme", ["static", "static_int16", "dynamic"])
def test_nothing_is_left_of_what_is_included(scheme):
    _, report = reported(*tagger(), scheme, include=["embedding", "recurrent"])
    assert (report.weights, report.left) == (1, ())


def test_the_calibration_is_read_once_and_not_kept():
    net, alive, most = nn.Linear(8, 8), weakref.WeakSet(), 0

    def calls():
        for _ in range(30):
            alive.add(x := randn(2, 8))
            yield (x,)

    def count(report):
        nonlocal most
        gc.collect()
        most = sum(type(x) is torch.Tensor and x.shape == (2, 8) for x in gc.get_objects())

    before = count(None) or most
    delegate_sdk.quantize(export(net, (randn(2, 8),)), "static", calls(), report=count)
    assert len(alive) <= 1
    assert most - before < 5


def test_a_terminal_gets_progress_and_the_report(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    calls = samples(2, 8)
    delegate_sdk.quantize(export(nn.Linear(8, 8), calls[0]), "static", calls)
    assert "\rMeasuring ranges: 8 of 8\n" in terminal.getvalue()
    assert "static quantized 100.0% of the weights" in terminal.getvalue()


def overwritten(y, z):
    y = y.clone()
    y[:] = z
    return y


@pytest.mark.parametrize(
    "between",
    [
        lambda y, z: nn.functional.channel_shuffle(y, 2),
        lambda y, z: y[:, 0][None],
        lambda y, z: torch.einsum("nchw->nhcw", y),
        overwritten,
    ],
    ids=["shuffle", "select", "einsum", "copy"],
)
@pytest.mark.filterwarnings("ignore:min_snr")
def test_equalization_stops_at_ops_that_only_look_like_views(between):
    parts = {name: nn.Conv2d(8, 8, 1) for name in "abc"}
    uneven(parts["a"], [], parts["c"])
    net = module(lambda m, x: m.c(between(m.a(x), m.b(x))), **parts)
    quantized, _ = reported(net, calls := samples(8, 8, 8, 8, count=2), min_snr=500)
    assert decibels(quantized, net, *calls[0]) > 110


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_bias_of_one_number_is_equalized(shape):
    first, last = uneven(nn.Linear(16, 16), [], nn.Linear(16, 16))
    first.bias = nn.Parameter(torch.full(shape, 0.5))
    net = nn.Sequential(first, nn.ReLU(), last)
    quantized, _ = reported(net, calls := samples(32, 16))
    assert decibels(quantized, net, *calls[0]) > 30


@pytest.mark.parametrize("name", UNEVEN)
def test_channels_whose_size_is_a_symbol_are_equalized(name):
    net, shape = UNEVEN[name]()
    calls = samples(*shape)
    exported = export(net, calls[0], dynamic_shapes=([torch.export.Dim.AUTO] * len(shape),))
    assert decibels(delegate_sdk.quantize(exported, "static", calls), net, *calls[0]) > 30


def test_equalization_keeps_values_within_a_fixed_range():
    """The range is that of a relu, which is rounded together with the layer before it."""
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    sizes = torch.logspace(-2, 0, 8)
    net[0].weight.data *= 2 * sizes[:, None]
    net[0].bias.data *= sizes
    net[2].weight.data /= sizes
    chip = integer_chip(("linear", "relu"), output_ranges={"relu": (0, 6)})
    quantized, _ = reported(net, samples(8, 8), backend=chip)
    first = next(node for node in nodes_of(quantized) if node.op.name == "linear")
    assert (first.output.quant.scale, first.output.quant.zero_point) == (6 / 256, -128)
    codes, scales = first.inputs[1].data, first.inputs[1].quant.scale
    assert codes * scales == pytest.approx(net[0].weight.detach().numpy(), abs=0.02)


def test_the_name_of_a_layer_in_no_module_can_be_given_back():
    net = module(lambda m, x: m.last(x @ m.matrix), matrix=randn(64, 64), last=nn.Linear(64, 64))
    _, report = reported(net, calls := samples(8, 64), "weight_int4", min_snr=35)
    assert report.raised == {"matmul": "int8", "last": "int8"}
    assert reported(net, calls, "weight_int4", precision=report.raised)[1].snr == report.snr


@pytest.mark.filterwarnings("error:min_snr")
def test_min_snr_widens_integer_inputs_and_outputs():
    net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    _, report = reported(net, samples(8, 8), integer_io=True, min_snr=43)
    assert set(report.raised.values()) == {"int16"}
    assert report.snr[0] >= 43


def test_min_snr_names_the_layers_that_it_cannot_raise():
    with pytest.warns(UserWarning, match="It does not raise recurrent layers; `skip` leaves those in float"):
        reported(*tagger(), include=["embedding", "recurrent"], min_snr=200)


@pytest.mark.parametrize("fill", [-100.0, -1e3, -1e9])
def test_a_mask_is_not_rounded_with_the_scores(fill):
    def forward(m, x):
        y = m.first(x)
        return m.last((y @ y.T + m.mask).softmax(-1))

    net = module(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8), mask=torch.full((8, 8), fill).triu(1))
    quantized, _ = reported(net, calls := samples(8, 8), backend=integer_chip(("linear", "add", "softmax")))
    assert decibels(quantized, net, *calls[0]) > 35


def test_the_squares_in_a_norm_are_not_rounded_unless_its_root_is():
    def forward(m, x):
        y = m.a(x)
        return m.b(y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6))

    net = module(forward, a=nn.Linear(8, 8, bias=False), b=nn.Linear(8, 8))
    calls = [(x * torch.logspace(-1.3, 0, 16)[:, None],) for (x,) in samples(16, 8)]
    quantized, _ = reported(net, calls, backend=integer_chip(("linear", "add", "mul")))
    rounded = [node.op.name for node in nodes_of(quantized) if node.output.quant and node.op.name != "quantize"]
    assert rounded == ["linear", "mul", "linear"]
    assert decibels(quantized, net, *calls[0]) > 20


def test_a_listed_op_between_float_ones_is_not_rounded():
    net = module(lambda m, x: m.b((m.a(x).exp() + 1).log()), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    quantized, _ = reported(net, samples(16, 8), backend=integer_chip(("linear", "add")))
    assert [node.output.quant for node in nodes_of(quantized) if node.op.name == "add"] == [None]


def test_a_ruined_result_gets_a_warning_without_a_report():
    net, calls = module(lambda m, x: (1000 * m.layer(x)).sin(), layer=nn.Linear(8, 8)), samples(16, 8)
    with pytest.warns(UserWarning, match=r"an output has only -?\d.\d dB .* min_snr=") as found:
        delegate_sdk.quantize(export(net, calls[0]), "static", calls)
    assert found[-1].filename == __file__


@pytest.mark.parametrize("per_channel", [True, False])
def test_the_bias_of_tiny_weights_fits_32_bits(per_channel):
    net, calls = nn.Linear(8, 8), samples(16, 8)
    net.weight.data[: 1 if per_channel else None] *= 1e-9
    quantized, _ = reported(net, calls, per_channel=per_channel)
    (layer,) = [node for node in nodes_of(quantized) if node.op.name == "linear"]
    assert 2**29 < abs(integer_bias(layer)).max() < 2**31
    assert decibels(quantized, net, *calls[0]) > 35
