"""The schemes text_int4 and text_int8."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, module, reload
from support.model_cases import Takes, all_ops, assert_within_steps
from torch import nn, randn
from torch.export import Dim, export

import delegate_sdk
from delegate_sdk import DelegateError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
both_schemes = pytest.mark.parametrize("scheme", ["text_int4", "text_int8"])
WORDS, WIDTH, CONTEXT = 96, 64, 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def relative_error(got, want):
    return ((got - want).norm() / want.norm()).item()


def calls_of(program, name):
    return [node for node in program.graph.nodes if str(node.target).split(".")[1:2] == [name]]


def stored(program, name="linear"):
    """Each such layer's codes, scales and lowest allowed code."""
    names = program.graph_signature.inputs_to_buffers
    operands = [layer.args[name == "linear"].args for layer in calls_of(program, name)]
    return [(program.state_dict[names[x[0].name]], program.state_dict[names[x[2].name]], x[5]) for x in operands]


def weights(program):
    return [
        codes * scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1)
        for codes, scales, _ in stored(program)
    ]


def one_layer(weight, scheme, **options):
    exported = export(module(lambda m, x: F.linear(x, m.w), w=weight), (randn(2, weight.shape[1]),))
    return delegate_sdk.quantize(exported, scheme, **options)


def attend(m, x, positions):
    q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    keys, values = m.keys.index_copy_(2, positions, k), m.values.index_copy_(2, positions, v)
    keys = keys[:, :, None].expand(1, 2, 2, CONTEXT, 16).reshape(1, 4, CONTEXT, 16)
    mask = torch.arange(CONTEXT) <= positions[:, None]
    mixed = F.scaled_dot_product_attention(q, keys, values.repeat_interleave(2, 1), mask)
    return x + m.out(mixed.transpose(1, 2).flatten(2))


def decoder(tied=True):
    def forward(m, ids, positions):
        return m.head(m.second(m.first(m.words(ids) + m.places(positions), positions), positions)[:, -1:])

    def block():
        layers = {name: nn.Linear(WIDTH, size) for name, size in {"q": WIDTH, "k": 32, "v": 32, "out": WIDTH}.items()}
        return module(attend, keys=torch.zeros(1, 2, CONTEXT, 16), values=torch.zeros(1, 2, CONTEXT, 16), **layers)

    tables = {"words": nn.Embedding(WORDS, WIDTH), "places": nn.Embedding(CONTEXT, WIDTH)}
    net = module(forward, first=block(), second=block(), head=nn.Linear(WIDTH, WORDS, bias=False), **tables)
    if tied:
        net.head.weight = net.words.weight
    tokens = Dim("tokens", max=CONTEXT)
    return net, export(net, call(0, 3), dynamic_shapes=({1: tokens}, {0: tokens}))


def call(start, length):
    return torch.randint(WORDS, (1, length)), torch.arange(start, start + length)


def cache_dtypes(program):
    return [tensor.dtype for name, tensor in program.state_dict.items() if name.endswith(("keys", "values"))]


@pytest.mark.parametrize(("scheme", "bound"), [("text_int4", 0.05), ("text_int8", 0.015)])  # twice the noise
def test_a_decoder_runs_in_pytorch_from_a_file_and_lowered(scheme, bound):
    net, exported = decoder()
    quantized, stream = delegate_sdk.quantize(exported, scheme), io.BytesIO()
    assert (cache_dtypes(exported), cache_dtypes(quantized)) == ([torch.float32] * 4, [torch.float16] * 4)
    torch.export.save(quantized, stream)
    loaded = torch.export.load(io.BytesIO(stream.getvalue()))
    sessions = [reload(delegate_sdk.lower(program)) for program in (quantized, loaded)]
    ours, again = quantized.module(), loaded.module()
    with torch.no_grad():
        for args in (call(0, 5), call(5, 1), call(6, 2)):
            want = ours(*args)
            assert 0 < relative_error(want, net(*args)) < bound
            assert torch.equal(again(*args), want)
            for session in sessions:
                assert_within_steps(session.run(*args), want)


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_and_tables_that_are_no_vocabulary_keep_8_bits(tied):
    quantized = delegate_sdk.quantize(decoder(tied)[1], "text_int4")
    (*body, head), (words, places) = stored(quantized), stored(quantized, "embedding")
    assert [low for *_, low in (*body, head, places, words)] == [*[-8] * 8, -127, -127, -127 if tied else -8]
    assert (words[0] is head[0], words[1] is head[1]) == (tied, tied)
    for codes, scales, low in (*body, head, places, words):
        assert (codes.dtype, scales.dtype, scales.shape) == (torch.int8, torch.float16, (len(codes), WIDTH // 32))
        assert low <= codes.min() and codes.max() <= min(127, 7 if low == -8 else 127)
    assert not any(name.endswith("weight") for name in quantized.state_dict)


def test_each_input_is_rounded_once():
    quantized = delegate_sdk.quantize(decoder()[1], "text_int4")
    chosen = [node.args[1:] for node in calls_of(quantized, "choose_qparams_affine")]
    assert chosen == [("SYMMETRIC", [1, 1, 1, 32], torch.int8, -127, 127)] * 5
    ops = all_ops(delegate_sdk.lower(quantized))
    assert (ops.count("choose_qparams"), ops.count("round")) == (5, 0)


@pytest.mark.parametrize(("width", "group_size", "group"), [(64, 32, 32), (64, 16, 16), (40, 32, 40), (8, 1, 1)])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_activations_have_a_symmetric_scale_for_each_group(width, group_size, group, batch):
    net, x = nn.Linear(width, 5, bias=False), randn(*batch, width) * torch.logspace(-2, 2, width)
    quantized = delegate_sdk.quantize(export(net, (x,)), "text_int4", group_size=group_size)
    assert stored(quantized)[0][1].shape == (5, width // group)
    groups = x.unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True) / 127
    want = F.linear(((groups / scale).round() * scale).flatten(-2), weights(quantized)[0])
    torch.testing.assert_close(quantized.module()(x), want)
    assert_close(reload(delegate_sdk.lower(quantized)).run(x), want)


@pytest.mark.parametrize(
    ("scheme", "low", "high", "share"), [("text_int4", -8, 7, 0.96), ("text_int8", -127, 127, 0.96)]
)
def test_searched_scales_beat_those_that_fit_the_largest_weight(scheme, low, high, share):
    weight = randn(300, 256)  # more than one block of rows
    groups = weight.view(-1, 32)
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / low
    plain = ((groups / scale).round().clamp(low, high) * scale).view_as(weight)
    assert relative_error(weights(one_layer(weight, scheme))[0], weight) < share * relative_error(plain, weight)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize(("scheme", "bound"), [("text_int4", 0.1), ("text_int8", 0.007)])  # 0.08 and 0.005 at size 1
@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1, 1e5, 1e7, 1e30])
def test_weights_of_any_size_keep_their_accuracy(size, scheme, bound, calibrated):
    weight = randn(16, 64)
    weight[0], weight[1, :32] = 0, 1e-7
    calibration = [randn(2, 64) for _ in range(64)] if calibrated else None
    quantized = one_layer(weight * size, scheme, calibration=calibration)
    ((_, scales, _),), (got,) = stored(quantized), weights(quantized)
    assert scales.all() and not got[0].any()
    assert scales.dtype == torch.float16 or not 1e-4 <= size <= 1e5
    assert relative_error(got / size, weight) < bound


@both_schemes
def test_a_weight_of_zeros(scheme):
    x = randn(2, 32)
    assert not reload(delegate_sdk.lower(one_layer(torch.zeros(4, 32), scheme))).run(x).any()


def test_a_skipped_layer_keeps_its_cache():
    quantized = delegate_sdk.quantize(decoder()[1], "text_int8", skip=["second"])
    assert cache_dtypes(quantized) == [torch.float16] * 2 + [torch.float32] * 2


@pytest.mark.parametrize(
    ("use", "start", "dtype"),
    [
        (lambda q, old, new: F.scaled_dot_product_attention(q, new, new), 1, torch.float16),
        (lambda q, old, new: F.scaled_dot_product_attention(q, new, new), 1e6, torch.float32),
        (lambda q, old, new: F.scaled_dot_product_attention(new, q, q), 1, torch.float32),
        (lambda q, old, new: F.scaled_dot_product_attention(q, new, old), 1, torch.float32),
        (lambda q, old, new: F.scaled_dot_product_attention(q, new, new * 2), 1, torch.float32),
        (lambda q, old, new: (F.scaled_dot_product_attention(q, new, new), new), 1, torch.float32),
        (lambda q, old, new: q, 1, torch.float32),
    ],
    ids=["cache", "too_large", "query", "read_before", "computed_on", "returned", "never_read"],
)
def test_only_state_that_just_attention_reads_is_narrowed(use, start, dtype):
    def forward(m, x, at):
        q, old = m.fc(x), m.keys * 1
        return use(q, old, m.keys.index_copy_(2, at, q))

    net = module(forward, fc=nn.Linear(32, 8), keys=torch.full((1, 2, 4, 8), float(start)))
    quantized = delegate_sdk.quantize(export(net, (randn(1, 2, 1, 32), torch.tensor([1]))), "text_int8")
    assert cache_dtypes(quantized) == [dtype]
    assert (quantized.state_dict["keys"] == start).all()


def correlated(count, mixing):
    return randn(count, len(mixing)) @ mixing


def mixing_matrix(width):
    """Inputs that it mixes lie mostly in a few directions, as a language model's do."""
    return torch.linalg.qr(randn(width, width))[0] / torch.arange(1, width + 1)[:, None]


@both_schemes
@pytest.mark.parametrize(("count", "share"), [(512, 0.5), (8, 1), (1, 1.05)])
def test_calibration_lowers_the_error_on_other_inputs_and_too_little_does_no_harm(scheme, count, share):
    weight, mixing = randn(64, 160), mixing_matrix(160)
    exported = export(module(lambda m, x: F.linear(x, m.w), w=weight), (randn(count, 160),))
    x = correlated(512, mixing)
    plain, calibrated = (
        relative_error(x @ weights(delegate_sdk.quantize(exported, scheme, calls))[0].T, x @ weight.T)
        for calls in (None, [correlated(count, mixing)])
    )
    assert calibrated < share * plain


def test_inputs_of_zeros_teach_nothing():
    weight = randn(8, 64)
    plain, calibrated = (one_layer(weight, "text_int4", calibration=calls) for calls in (None, [torch.zeros(2, 64)]))
    assert torch.equal(weights(calibrated)[0], weights(plain)[0])


def assert_rounded_as_alone(quantized, layers, inputs):
    """Each layer's weight is rounded as if it were calibrated by itself, on the inputs that PyTorch gave it."""
    for got, layer in zip(weights(quantized), layers, strict=True):
        x = torch.cat([rows.flatten(0, -2) for rows in inputs[layer]])
        alone = export(module(lambda m, x: F.linear(x, m.w), w=layer.weight.detach()), (x,))
        scheme = "text_int8" if layer.out_features == WORDS else "text_int4"
        (want,), (plain,) = (weights(delegate_sdk.quantize(alone, scheme, calls)) for calls in ([x], None))
        # Sums in another order can tip a rounding, which changes the rest of its row.
        assert (got == want).all(1).float().mean() > 0.9 > (got == plain).all(1).float().mean()


def recorded(net, calls):
    inputs = {layer: [] for layer in net.modules() if isinstance(layer, nn.Linear)}
    for layer in inputs:
        layer.register_forward_pre_hook(lambda layer, args: inputs[layer].append(args[0].clone()))
    with torch.no_grad():
        for args in calls:
            net(*args)
    return inputs


def test_calibration_fills_caches_and_gives_the_head_every_token():
    (net, exported), calls, hidden = decoder(), [call(0, 40), call(40, 1), call(41, 20), call(0, 64)], []
    quantized = delegate_sdk.quantize(exported, "text_int4", iter(calls))
    assert not net.first.keys.any() and not quantized.state_dict["first.keys"].any()
    net.second.register_forward_hook(lambda _, __, result: hidden.append(result))
    inputs = {**recorded(net, calls), net.head: hidden}
    assert_rounded_as_alone(quantized, list(inputs), inputs)


def test_calibration_with_state_that_feeds_an_earlier_layer_and_a_shared_weight():
    def forward(m, x):
        y = m.a(m.b(m.a(x + m.last + m.before)))
        m.before.copy_(m.last)
        m.last.copy_(y * 3)
        return y

    net = module(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32), last=torch.zeros(4, 32), before=torch.ones(4, 32))
    calls = [(randn(4, 32),) for _ in range(20)]
    quantized = delegate_sdk.quantize(export(copy.deepcopy(net), calls[0]), "text_int4", calls)
    assert_rounded_as_alone(quantized, [net.a, net.b, net.a], recorded(net, calls))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": "some text"}, "list of calls.*not str"),
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [call(0, 2), call(0, 2)[:1]]}, r"calibration\[1\] has 1 arguments"),
        ({"calibration": [call(0, 2), call(CONTEXT, 2)]}, r"fails on calibration\[1\]"),
        ({"per_channel": False}, "text_int8 always have a scale for each group"),
        ({"backend": Takes(per_channel_weights=False)}, "one scale for each weight"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(DelegateError, match=message):
        delegate_sdk.quantize(decoder()[1], "text_int8", **arguments)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_numbers_that_are_not_finite_are_refused(value):
    bad = randn(2, 32).index_fill(1, torch.tensor([7]), value)
    with pytest.raises(DelegateError, match="weight of linear is not finite"):
        one_layer(bad, "text_int4")
    with pytest.raises(DelegateError, match="not finite during calibration"):
        one_layer(randn(2, 32), "text_int4", calibration=[bad])
