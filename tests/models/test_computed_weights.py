"""A weight that is computed from weights of its size, as under weight_norm, is an ordinary constant."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, check, module, reload
from support.model_cases import all_ops, file_size
from torch import nn, randn
from torch.export import export
from torch.nn.utils import parametrizations, prune

import delegate_sdk

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")

WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_of_columns": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "spectral_norm_hook": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
LAYERS = {  # each weight is three times the folding allowance, or more
    "linear": lambda: (nn.Linear(256, 192), randn(2, 256)),
    "conv": lambda: (nn.Conv1d(128, 128, 3), randn(1, 128, 9)),
    "conv_transpose": lambda: (nn.ConvTranspose1d(128, 128, 3), randn(1, 128, 9)),
}


def wrapped(wrapper, kind):
    torch.manual_seed(0)
    layer, x = LAYERS[kind]()
    net = nn.Sequential(WRAPPERS[wrapper](layer))
    net(x)  # a step of spectral_norm's power iteration
    return net.eval(), x


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_only_the_layer_is_left(wrapper, kind):
    assert all_ops(check(*wrapped(wrapper, kind))) == [kind]


def test_16_bit_weights():
    net, x = wrapped("weight_norm", "linear")
    program = check(net.bfloat16(), x.bfloat16(), rtol=2**-6, atol=2**-6)  # two bfloat16 steps of a result near 1
    assert all_ops(program) == ["linear"]


@pytest.mark.parametrize("scheme, kind", [("static", "conv"), ("dynamic", "linear"), ("weight_int4", "linear")])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_is_quantized_like_a_plain_weight(wrapper, scheme, kind, tmp_path):
    net, x = wrapped(wrapper, kind)
    plain = LAYERS[kind]()[0].eval()
    net(x)
    plain.load_state_dict({"weight": net[0].weight, "bias": net[0].bias})
    ours, theirs = (
        delegate_sdk.lower(delegate_sdk.quantize(export(model, (x,)), scheme, calibration=[(x,)]))
        for model in (net, plain)
    )
    assert all_ops(ours) == all_ops(theirs)
    assert file_size(ours, tmp_path) < plain.weight.numel() * 1.2
    assert_close(reload(ours).run(x), torch.from_numpy(reload(theirs).run(x)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.linear(x, m.a @ m.b),
        lambda m, x: F.linear(F.linear(x, m.w), m.w / (m.w * m.w).sum(1, keepdim=True)),
    ],
    ids=["low_rank", "shared"],
)
def test_a_weight_that_replaces_nothing_is_not_stored(forward, tmp_path):
    net = module(forward, a=randn(256, 4), b=randn(4, 256), w=randn(256, 256) / 16)
    program = check(net, randn(2, 256), atol=1e-4)
    assert file_size(program, tmp_path) < (net.w.nbytes if "div" in all_ops(program) else 0) + 20_000


@pytest.mark.parametrize(
    "weight",
    [
        lambda m: m.w.mul_(2) * 1,
        lambda m: m.w + torch.randn_like(m.w),
        lambda m: F.dropout(m.w),
        lambda m: torch.fake_quantize_per_tensor_affine(m.w, 0.1, 0, -8, 7),
    ],
    ids=["state", "noise", "dropout", "rounded"],
)
def test_quantize_leaves_a_weight_that_varies_or_is_rounded(weight):
    exported = export(module(lambda m, x: F.linear(x, weight(m)), w=randn(4, 4)), (randn(2, 4),))
    with pytest.raises(delegate_sdk.UnsupportedError, match="nothing to quantize"):
        delegate_sdk.quantize(exported, "dynamic")
