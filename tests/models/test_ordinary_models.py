"""Kinds of model that delegates tend to get wrong, on the host and on every installed backend."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import QD, codes, dequantize, module, quantize, rounded
from support.model_cases import Case, on_every_backend, run_case
from torch import nn, randn
from torch.export import Dim

CASES = []


def case(build):
    CASES.append(build)
    return build


def seasoned(norm):
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data = torch.rand_like(tensor) * 2 + 0.3
    return norm


@case
def codes_enter_and_leave_a_conv():
    def forward(m, x):
        return quantize(F.conv2d(dequantize(x, 0.03, -7), dequantize(m.w, 0.002), m.b, padding=1).relu(), 0.05, 20)

    return Case(module(forward, w=codes(5, 3, 3, 3), b=randn(5)), (codes(2, 3, 5, 4),), steps=1)


@case
def unsigned_codes_and_an_int32_bias():
    def forward(m, x):
        x = QD.dequantize_per_tensor(x, 0.02, 131, 0, 255, torch.uint8)
        w = QD.dequantize_per_tensor(m.w, 0.003, 97, 0, 255, torch.uint8)
        b = QD.dequantize_per_tensor(m.b, 0.00006, 0, -(2**31), 2**31 - 1, torch.int32)
        return QD.quantize_per_tensor(F.linear(x, w, b), 0.04, 120, 0, 255, torch.uint8)

    parts = {"w": codes(7, 19).view(torch.uint8), "b": torch.randint(-40000, 40000, (7,), dtype=torch.int32)}
    return Case(module(forward, **parts), (codes(3, 19).view(torch.uint8),), steps=1)


@case
def codes_outside_their_stated_range():
    def forward(m, x):
        limits = (-8, 7, torch.int8)
        real = QD.dequantize_per_tensor(x, 0.1, 0, *limits)
        return QD.quantize_per_tensor(real, 0.1, 0, *limits), F.linear(
            real, QD.dequantize_per_tensor(m.w, 0.01, 0, *limits)
        )

    return Case(module(forward, w=codes(4, 8)), (codes(3, 8),))


@case
def codes_read_with_another_scale():
    return Case(module(lambda m, x: dequantize(quantize(x, 0.02, 3), 0.05, -9) + 1), (randn(4, 6),))


@case
def quantized_value_with_integer_float_and_outside_users():
    def forward(m, x):
        y = m.a(x)
        return y.cos(), m.b(y), y

    return Case(module(forward, a=nn.Linear(9, 7), b=nn.Linear(7, 5)), (randn(12, 9),), scheme="static", steps=2)


@case
def concat_and_add_rescale():
    def forward(m, a, b):
        a, b = rounded(a, 0.013, 40), rounded(b, 0.07, -25)
        return rounded(torch.cat([b, a, b]), 0.03, -6), rounded(torch.add(a, b, alpha=-2), 0.11, 9)

    return Case(module(forward), (randn(5, 6), 2 * randn(5, 6)), steps=1)


@case
def views_pools_and_padding_rescale():
    def forward(m, x):
        x = rounded(x, 0.02, 50)
        moved = (x[:, 1:], x.transpose(1, 3), F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.pad(x, (1, 2)))
        return [rounded(y, 0.027, -10) for y in moved]

    return Case(module(forward), (randn(2, 3, 6, 6),), steps=1.5)


@case
def clamps_with_bounds_between_codes():
    def forward(m, x):
        y = F.linear(rounded(x, 0.03), dequantize(m.w, 0.004))
        return rounded(y.clamp(-0.33, 1.71), 0.02, 17), rounded(y.relu(), 0.02, -60)

    return Case(module(forward, w=codes(8, 12)), (randn(9, 12),), steps=3)


@case
def pool_defaults():
    def forward(m, x):
        return F.avg_pool2d(x, (2, 3)), F.max_pool2d(x, [3], padding=[1], ceil_mode=True), F.max_pool1d(x[0], 4)

    return Case(module(forward), (randn(1, 2, 8, 11) - 3,))


@case
def scalars_stay_scalars():
    return Case(module(lambda m, a, x: (a * a, (x - a).mean(), a.relu().reshape(1))), (torch.tensor(-1.5), randn(5)))


@case
def nothing_in_nothing_out():
    def forward(m, none, x):
        return m.fc(none), torch.cat([none, x, none]).relu(), none.sum(0)

    return Case(module(forward, fc=nn.Linear(5, 2)), (randn(0, 5), randn(3, 5)))


@case
def alphas_and_betas():
    def forward(m, a, b):
        return torch.rsub(a, b, alpha=2), torch.add(a, 3, alpha=0.5), torch.addmm(m.c, a, m.w, beta=-2, alpha=0.3)

    return Case(module(forward, c=randn(6), w=randn(4, 6)), (randn(3, 4), randn(3, 1)))


@case
def mixed_dtypes():
    def forward(m, small, flags, wide):
        return small + 1.5, small * flags, wide + small, small.float() * wide[0, 0], flags + flags

    return Case(module(forward), (codes(2, 3), randn(2, 3) > 0, randn(2, 3).double()))


@case
def odd_layer_names():
    layers = nn.ModuleDict({"a-b": nn.Linear(4, 4), "a_b": nn.Linear(4, 4), "7": nn.Linear(4, 2)})
    net = module(lambda m, x: m.layers["7"](m.layers["a_b"](m.layers["a-b"](x))), layers=layers)
    return Case(net, (randn(3, 4),), scheme="weight_int8")


@case
def state_is_read_before_and_after_its_update():
    def forward(m, x):
        before = m.fc(m.total)
        m.total.add_(x)
        m.calls.add_(1)
        return before, m.total, m.calls * 1

    net = module(forward, total=randn(2, 3) + 5, calls=torch.tensor(7), fc=nn.Linear(3, 3))
    return Case(net, (randn(2, 3),), [(randn(2, 3),), (randn(2, 3),)])


@case
def two_buffers_swap():
    def forward(m, x):
        held = m.left.clone()
        m.left.copy_(m.right)
        m.right.copy_(held + x)
        return m.left - 2 * m.right

    return Case(module(forward, left=randn(4), right=randn(4)), (randn(4),), [(randn(4),), (randn(4),)])


@case
def a_cache_is_written_at_a_position():
    def forward(m, x, position):
        m.cache.index_copy_(1, position, m.fc(x))
        return torch.softmax(x @ m.cache.transpose(1, 2), -1) @ m.cache

    calls = [(randn(1, 1, 4), torch.tensor([position])) for position in (0, 3, 1, 3)]
    return Case(module(forward, cache=randn(1, 5, 4), fc=nn.Linear(4, 4)), calls[0], calls[1:])


@case
def a_weight_is_state():
    def forward(m, x):
        m.w.mul_(-0.5)
        return F.linear(x, m.w)

    return Case(module(forward, w=randn(3, 4)), (randn(2, 4),), [(randn(2, 4),)])


@case
def outputs_that_compute_nothing():
    def forward(m, x, unused):
        y = m.fc(x)
        return y, x, None, m.table, y, 3, x.view(2, 4), m.table.t() + 1, y.detach()

    return Case(
        module(forward, fc=nn.Linear(4, 4), table=randn(2, 3)), (randn(2, 4), randn(1)), [(randn(2, 4), randn(1))]
    )


@case
def branches_leave_and_rejoin_twice():
    def forward(m, x):
        y = m.a(x)
        z = m.b(y.sort(1).values) + y
        return m.a(z.cumprod(0)) * z + y

    return Case(module(forward, a=nn.Linear(5, 5), b=nn.Linear(5, 5)), (randn(3, 5),))


@case
def keywords_and_nesting():
    def forward(m, pair, *, scale, extra):
        return [{"z": pair[1]["v"] * scale, "a": (m.fc(pair[0]) - extra,)}, pair[0].max(1).values]

    args = ([randn(2, 3), {"v": randn(2)}],)
    return Case(module(forward, fc=nn.Linear(3, 2)), args, kwargs={"extra": randn(2), "scale": randn(2)})


@case
def a_huge_bias_on_tiny_products():
    conv = nn.Conv2d(2, 4, 3)
    conv.weight.data *= 1e-3
    conv.bias.data = torch.tensor([-900.0, 3.0, 250.0, 700.0])
    return Case(module(lambda m, x: m.conv(x), conv=conv), (1e-3 * randn(1, 2, 5, 5),), scheme="static", steps=1)


@case
def extreme_codes_over_a_long_sum():
    weight = torch.tensor([[127], [-128], [-127]], dtype=torch.int8).repeat(1, 1030)
    x = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 1030)
    return Case(module(lambda m, x: F.linear(dequantize(x, 0.01, -128), dequantize(m.w, 0.01)), w=weight), (x,))


@case
def depthwise_weights_with_zero_points():
    def forward(m, x):
        w = QD.dequantize_per_channel(m.w, m.s, m.z, 0, -128, 127, torch.int8)
        return rounded(F.conv2d(rounded(x, 0.03, -20), w, padding=1, groups=5), 0.04, 6)

    net = module(forward, w=codes(5, 1, 3, 3), s=torch.rand(5) / 200 + 1e-3, z=torch.tensor([-100, 0, 31, 127, -5]))
    return Case(net, (randn(1, 5, 6, 7),), steps=1.5)


@case
def scales_along_a_square_weights_input_axis():
    def forward(m, x):
        return F.linear(rounded(x, 0.03), QD.dequantize_per_channel(m.w, m.s, None, 1, -128, 127, torch.int8))

    return Case(module(forward, w=codes(6, 6), s=torch.logspace(-3, -1, 6)), (randn(4, 6),))


@case
def grouped_transposed_conv():
    up = nn.ConvTranspose2d(6, 6, 3, stride=2, groups=2)
    up.weight.data *= torch.tensor([0.3, 1.0, 3.0]).view(1, 3, 1, 1)
    net = module(lambda m, x: m.norm(m.up(x)), up=up, norm=seasoned(nn.BatchNorm2d(6)))
    return Case(net, (randn(1, 6, 3, 4),), scheme="static", steps=1)


@case
def run_time_scales_follow_the_input():
    net = module(lambda m, x: (m.a(x), m.b(x), x * 2), a=nn.Linear(64, 5), b=nn.Linear(64, 9, bias=False))
    x = randn(2, 3, 64)
    return Case(net, (x,), [(x * 1000,), (x.abs() + 4,), (x * 0,)], scheme="8da4w", steps=0.1)


@case
def a_tied_table_is_float_and_quantized():
    table, head = nn.Embedding(30, 8), nn.Linear(8, 30, bias=False)
    head.weight = table.weight
    return Case(nn.Sequential(table, head), (torch.randint(30, (2, 5)),), scheme="dynamic", steps=0.1)


@case
def inputs_of_any_strides():
    x = randn(2, 4, 4, 4)
    more = [
        x.to(memory_format=torch.channels_last),
        x.permute(0, 3, 2, 1),
        x[:1].expand_as(x),
        randn(2, 4, 9, 4)[:, :, 1::2],
    ]
    return Case(nn.Sequential(nn.Conv2d(4, 3, 2), nn.Flatten()), (x,), [(y,) for y in more])


@case
def exported_channels_last():
    net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    return Case(net, (randn(2, 3, 5, 6).to(memory_format=torch.channels_last),))


@case
def norms_that_cannot_simply_fold():
    def forward(m, x):
        y = m.conv(x)
        return m.a(y), m.b(m.conv(x * 2)), y, m.a(m.fc(x))

    norms = {name: seasoned(nn.BatchNorm1d(4)) for name in "ab"}
    return Case(module(forward, conv=nn.Conv1d(4, 4, 1), fc=nn.Linear(4, 4), **norms), (randn(4, 4, 4),))


@case
def a_value_is_read_before_and_after_its_clamp():
    def forward(m, x):
        y = m.fc(x)
        return F.relu6(y) - y, y.relu()

    return Case(module(forward, fc=nn.Linear(6, 6)), (9 * randn(5, 6),))


@case
def in_place_ops_reach_views():
    def forward(m, x):
        y = m.fc(x)
        row = y[0]
        y.relu_()
        z = m.fc(x).contiguous()
        z[:, 1:3].mul_(3)
        return row + 1, y, z

    return Case(module(forward, fc=nn.Linear(4, 4)), (randn(3, 4),))


@case
def in_place_ops_on_fresh_values():
    def forward(m, x):
        y = m.fc(x)
        y += x
        y.mul_(y).sigmoid_()
        return y, m.fc(x).relu_()

    return Case(module(forward, fc=nn.Linear(4, 4)), (randn(3, 4),))


@case
def dynamic_image_sizes():
    net = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.Upsample(scale_factor=2.0), nn.AdaptiveAvgPool2d(1))
    dynamic = ({0: Dim("batch", max=6), 2: Dim.AUTO, 3: Dim.AUTO},)
    return Case(net, (randn(2, 2, 8, 10),), [(randn(1, 2, 13, 5),), (randn(6, 2, 4, 21),)], dynamic=dynamic)


@case
def dynamic_sizes_multiply_in_a_quantized_model():
    net = module(lambda m, x: m.fc(x.flatten(0, 1)).view(x.shape[0], -1), fc=nn.Linear(6, 4))
    dynamic = ({0: Dim("rows", max=9), 1: Dim("columns", max=9)},)
    more = [(randn(9, 2, 6),), (randn(1, 9, 6),)]
    return Case(net, (randn(4, 5, 6),), more, dynamic=dynamic, scheme="static", steps=1.5)


@case
def bags_may_be_empty():
    bags = nn.ModuleList(nn.EmbeddingBag(12, 5, mode=mode) for mode in ("sum", "mean", "max"))
    net = module(lambda m, ids, starts: [bag(ids, starts) for bag in m.bags], bags=bags)
    calls = [(torch.randint(12, (6,)), torch.tensor(starts)) for starts in ([0, 0, 2, 6], [0, 5, 5, 5])]
    return Case(net, calls[0], calls[1:])


@on_every_backend
@pytest.mark.parametrize("build", CASES, ids=lambda build: build.__name__)
def test_gives_pytorchs_answer(build, backends):
    run_case(build, backends)
