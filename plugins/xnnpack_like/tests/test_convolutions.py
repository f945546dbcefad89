"""Every method of convolution against the reference, on every ISA."""

import itertools

import numpy as np
import pytest

from delegate_sdk import lower, ops
from delegate_sdk.ir import TensorType

from .layers import F32, I8, U8, assert_near, assert_right, chained, codes, conv, layer, noise, quantized, random
from .running import trace

DOT_PRODUCTS = ("zen", "avx512", "avxvnni", "neon", "i8mm")

CONVS = {
    "stem": (conv(2, 3), (2, 3, 13, 11), (9, 3, 7, 7), "gemm"),
    "strided pointwise": (conv(2, 0), (1, 17, 7, 6), (18, 17, 1, 1), "gemm"),
    "grouped dilated": (conv(1, 2, 2, 3), (1, 15, 6, 7), (21, 5, 3, 3), "gemm"),
    "depthwise": (conv(groups=35), (2, 35, 9, 16), (35, 1, 3, 3), "depthwise"),
    "strided depthwise": (conv(2, groups=17), (1, 17, 16, 15), (17, 1, 3, 3), "depthwise"),
    "wide depthwise": (conv(1, 2, groups=16), (1, 16, 6, 8), (16, 1, 5, 5), "depthwise"),
    "dilated depthwise": (conv(3, 0, 2, 5), (1, 5, 12, 9), (5, 1, 2, 3), "depthwise"),
    "transposed": (ops.ConvTranspose((2, 3), (1, 0), (0, -1), (1, 2), 2), (1, 6, 4, 5), (6, 5, 3, 2), "gemm"),
}


@pytest.mark.parametrize("name", CONVS)
@pytest.mark.codes
def test_convolutions(isa, name):
    op, x_shape, weight_shape, kernel = CONVS[name]
    x = noise(*x_shape)
    got, want, kernels = isa.compare(layer(op, x, noise(*weight_shape), relu=True), x)
    assert any(kernel in called for called in kernels)
    assert_near(got, want)
    for dtype, zero_point, result in ((I8, 0, I8), (U8, 120, None)):
        x = codes(dtype, *x_shape)
        got, want, _ = isa.compare(layer(op, x, codes(dtype, *weight_shape), zero_point=zero_point, result=result), x)
        np.testing.assert_array_equal(got[0], want[0])


def geometry():
    """A window, and an image that it fits: mostly of the kinds that have kernels of their own."""
    window, stride = int(random.choice([3, 3, 3, 5, 7, 2])), int(random.choice([1, 1, 2, 2, 3]))
    dilation = int(random.choice([1, 1, 1, 2]))
    before, after = (tuple(random.choice([window // 2] * 4 + [0, window + 1], 2).tolist()) for _ in range(2))
    reach = (window - 1) * dilation + 1
    size = [
        max(int(random.integers(1, most)), reach - b - a) for most, b, a in zip((14, 20), before, after, strict=True)
    ]
    return window, {"stride": (stride,) * 2, "before": before, "after": after, "dilation": (dilation,) * 2}, size


@pytest.mark.codes
def test_convolutions_of_any_geometry(isa, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.builder.LEAST_TASK", 16)  # so that small images are cut too
    for case in range(27 if isa.build else 270):
        (window, shape, size), dtype, kind = geometry(), (F32, I8, U8)[case % 3], case // 3 % 3
        channels, depth = int(random.choice([3, 16, 24, 67, 130])), int(random.choice([1, 3, 8, 13]))
        weights = noise if dtype == F32 else lambda *sizes: codes(I8, *sizes)
        x_shape = (int(random.integers(1, 3)), channels if kind == 1 else depth, *size)
        x, result = noise(*x_shape) if dtype == F32 else codes(dtype, *x_shape), (I8, U8, I8, None)[case % 4]
        depthwise = ops.Conv(**shape, groups=channels), weights(channels, 1, window, window)
        if kind == 0:
            graph = layer(ops.Conv(**shape, groups=1), x, weights(channels, depth, window, window), result=result)
        elif kind == 1:
            graph = layer(depthwise[0], x, depthwise[1], result=result, relu=case % 2)
        else:
            first = layer(conv(padding=0), x, weights(channels, depth, 1, 1), result=(I8, U8)[case % 2], relu=True)
            graph = chained(first, *depthwise, result)
        assert_right(isa, graph, x, int(random.integers(1, 5)))


@pytest.mark.parametrize("group", [2, 4, 8, 16])
def test_narrow_groups(isa, group):
    for case in range(4 if isa.build else 24):
        (window, shape, size), dtype, groups = geometry(), (F32, I8)[case % 2], int(random.choice([2, 3, 9, 17]))
        draw = noise if dtype == F32 else lambda *sizes: codes(I8, *sizes)
        op, weight = ops.Conv(**shape, groups=groups), draw(groups * group, group, window, window)
        x = draw(1, 5 if case % 4 > 1 else len(weight), *size)
        if case % 4 > 1:
            graph = chained(layer(conv(padding=0), x, draw(len(weight), 5, 1, 1), result=I8), op, weight, I8)
        else:
            graph = layer(op, x, weight, result=I8, zero_point=case % 3)
        assert_right(isa, graph, x, 2)
    x = noise(1, 5 * group, 4, 9)
    x[0, 0, 1, 1], x[0, -1, 3, 8] = np.inf, np.nan  # the neighbouring groups must not see them
    kernels = assert_right(isa, layer(conv(groups=5), x, noise(5 * group, group, 3, 3)), x, 1)
    assert "depthwise" in kernels or group > isa.lanes


def test_an_empty_image_convolves_to_its_bias(isa):
    for size, groups, dtype in itertools.product([(0, 4), (5, 0)], (1, 32), (F32, I8)):
        x, weight = np.zeros((2, 32, *size), dtype), codes(I8, 32, 32 // groups, 3, 3).astype(dtype)
        assert_right(isa, layer(conv(padding=2, groups=groups), x, weight, result=I8), x, 2)


@pytest.mark.parametrize(("stride", "shared"), [(1, False), (2, False), (1, True)])
@pytest.mark.codes
def test_a_pointwise_convolution_runs_inside_the_depthwise_one_that_alone_reads_it(isa, stride, shared):
    odd = codes(I8, 1, 12, 19, 7)  # the ring is refilled from an odd pixel on, which parts a pair of rows
    for x in (noise(2, 5, 9, 26), codes(I8, 2, 5, 9, 26), codes(U8, 1, 35, 3, 24), odd):
        weights = noise if x.dtype == F32 else lambda *shape: codes(I8, *shape)
        graph = layer(conv(padding=0), x, weights(70, x.shape[1], 1, 1), result=I8, relu=True)
        (middle,) = graph.outputs
        chained(graph, conv(stride, groups=70), weights(70, 1, 3, 3), I8)
        graph.outputs = [*graph.outputs, *[middle] * shared]
        assert any("gemm" in kernel for kernel in assert_right(isa, graph, x, 2)) == shared


@pytest.mark.pairs
@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.codes
def test_winograd_is_exact_on_codes_and_keeps_nan_in_its_place(isa, tile, monkeypatch):
    monkeypatch.setattr(
        "delegate_xnnpack_like.lowerings.convolutions._tiles", lambda b, *_: [tile * b.options.winograd]
    )
    for dtype, result, padding in ((I8, I8, 1), (U8, None, 0)):
        x = codes(dtype, 2, 36, 9, 7)
        got, want, kernels = isa.compare(
            layer(conv(padding=padding), x, codes(I8, 19, 36, 3, 3), result=result, relu=True), x
        )
        assert "qs8_winograd" in kernels
        np.testing.assert_array_equal(got[0], want[0])
    x = noise(1, 33, 10, 11)
    x[0, 3, 4, 4], x[0, 32, 9, 0] = np.inf, np.nan
    graph = layer(conv(), x, noise(19, 33, 3, 3))
    got, want, kernels = isa.compare(graph, x)
    assert "f32_winograd" in kernels
    assert_near(got, want)
    assert "f32_winograd" not in isa.compare(graph, x, winograd=False)[2]


def test_winograd_on_few_channels(isa, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.lowerings.convolutions._tiles", lambda *_: [4])
    x = noise(1, isa.lanes - 1, 9, 13)
    got, want, kernels = isa.compare(layer(conv(), x, noise(5, isa.lanes - 1, 3, 3)), x)
    assert "f32_winograd" in kernels
    assert_near(got, want)


@pytest.mark.parametrize("shape", [(1, 48, 7, 7), (2, 80, 3, 7)])
def test_a_small_image_s_weights_are_transformed_as_they_are_used(isa, shape, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.lowerings.convolutions._tiles", lambda *_: [4])
    x = noise(*shape)
    x[-1, 3, 0, 0] = np.inf
    graph = layer(conv(), x, noise(70, shape[1], 3, 3), relu=True)
    got, want, kernels = isa.compare(graph, x)
    assert "few_winograd" in kernels or isa.lanes < 8
    assert_near(got, want)
    np.testing.assert_array_equal(isa.compare(graph, x, threads=1)[0][0], got[0])


def test_sums_too_large_for_the_4x4_transform_stay_exact(best_isa):
    x, weight = np.full((1, 128, 16, 16), -128, I8), np.full((32, 128, 3, 3), 127, I8)
    graph = layer(conv(), x, weight)
    graph.inputs[0].type = TensorType(I8, x.shape, quantized(I8, 0.02, 127))
    got, want, _ = best_isa.compare(graph, x)
    np.testing.assert_array_equal(got[0], want[0])


@pytest.mark.parametrize(
    ("window", "stride", "before", "after"),
    [(7, 2, (3, 3), (3, 3)), (7, 2, (2, 3), (4, 0)), (6, 2, (2, 0), (2, 1)), (5, 2, (2, 1), (2, 2)),
     (4, 2, (1, 1), (1, 1)), (9, 2, (4, 4), (4, 4)), (4, 1, (1, 2), (2, 6)), (5, 1, (2, 0), (2, 2))],
)  # fmt: skip
def test_wide_and_strided_windows_are_transformed(isa, window, stride, before, after, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.lowerings.convolutions._tiles", lambda *_: [4])
    op, channels = ops.Conv((stride,) * 2, before, after, (1, 1), 1), 3 if stride == 2 else 19
    x, weight = noise(2, channels, 22, 26), noise(int(random.choice([5, 21, 70])), channels, window, window)
    x[1, 2, 9, 12], x[1, 0, 0, 25] = np.inf, np.nan  # the zeros that fill a joined window must not meet them
    assert "f32_winograd" in assert_right(isa, layer(op, x, weight, relu=True), x, 2)
    odd = noise(1, channels, 11, 12)  # whose pixels cannot be joined
    assert ("f32_winograd" in assert_right(isa, layer(op, odd, weight), odd, 2)) == (stride == 1)


@pytest.mark.parametrize("columns", [1, 8, 13, 16, 17, 24, 25])
def test_few_columns_take_two_steps_at_once(isa, columns):
    for depth in (1, 7, 32):
        x = noise(1, depth, 3, 9)
        x[0, 0, 1, 1], x[0, -1, 2, 2] = np.inf, -np.inf  # an odd depth's last step must not see the next pixel
        assert_right(isa, layer(conv(padding=0), x, noise(columns, depth, 1, 1)), x, 1)


@pytest.mark.codes
def test_windows_of_codes_are_read_in_place(isa, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.builder.LEAST_TASK", 16)
    for case in range(12 if isa.build else 120):
        window = [(3, 3), (1, 5), (7, 7), (2, 3)][case % 4]
        stride, before, after = (tuple(int(random.integers(n)) + least for n in window) for least in (1, 0, 0))
        size = [int(random.integers(n, n + 14)) for n in window]
        depth, columns = int(random.choice([3, 4, 8, 13, 27])), int(random.choice([1, 5, 13, 16, 24, 27, 53, 70]))
        x, unsigned = codes((I8, U8)[case % 3 == 0], int(random.integers(1, 4)), depth, *size), case % 5 == 0
        weight, op = codes((I8, U8)[unsigned], columns, depth, *window), ops.Conv(stride, before, after, (1, 1), 1)
        graph = layer(op, x, weight, zero_point=128 * unsigned, result=(I8, U8)[case % 2], relu=case % 3)
        got, want, kernels = isa.compare(graph, x, threads=int(random.integers(1, 5)), winograd=False)
        np.testing.assert_array_equal(got[0], want[0])
        assert ("qs8_windows" in kernels) == (isa.name in DOT_PRODUCTS[:-1])


@pytest.mark.codes
@pytest.mark.parametrize("channels", [2, 8, 16, 32])
def test_several_pixels_share_a_depthwise_layer_s_vector(isa, channels, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.builder.LEAST_TASK", 16)
    for dtype, size, before, after in ((I8, (7, 9), (1, 1), (1, 1)), (U8, (12, 3), (0, 4), (5, 0))):
        x, op = codes(dtype, 2, channels, *size), ops.Conv((1, 1), before, after, (1, 1), channels)
        kernels = assert_right(isa, layer(op, x, codes(I8, channels, 1, 3, 3), result=dtype, relu=True), x, 3)
        assert ("qs8_depthwise" in kernels) == (isa.name in DOT_PRODUCTS)


@pytest.mark.codes
@pytest.mark.parametrize("middle", [I8, U8])
@pytest.mark.parametrize("shared", [False, True])
def test_codes_between_two_layers_keep_their_meaning_and_an_output_its_type(isa, middle, shared):
    for op, x, shapes in (
        (conv(), codes(I8, 1, 5, 6, 7), [(36, 5, 3, 3), (9, 36, 3, 3)]),
        (ops.Linear(), codes(U8, 7, 20), [(33, 20), (9, 33)]),
    ):
        graph = layer(op, x, codes(I8, *shapes[0]), result=middle, relu=True)
        between = graph.outputs
        chained(graph, op, codes(I8, *shapes[1]), I8)
        graph.outputs = [*graph.outputs, *between[:shared]]
        for got, want in zip(*isa.compare(graph, x)[:2], strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_long_signal_s_windows_take_little_scratch(best_isa, batch):
    x, op = codes(I8, batch, 16, 60000 // batch), ops.Conv((1,), (2,), (2,), (1,), 1)
    program = lower(layer(op, x, codes(I8, 16, 16, 5), result=I8), ["xnnpack_like"], strict=True)
    assert trace(program, [x], threads=4).workspace_bytes < 2.5 * x.nbytes  # channels-last copies of both ends are 2


@pytest.mark.parametrize(("window", "padding", "growth"), [(4, 1, 9), (5, 2, 5.76), (6, 2, 4)])
def test_a_large_weight_s_transform_is_at_most_four_times_its_size(best_isa, window, padding, growth, monkeypatch):
    monkeypatch.setattr("delegate_xnnpack_like.lowerings.convolutions._tiles", lambda *_: [4])
    x = noise(1, 64, 8, 8)
    program = lower(layer(conv(2, padding), x, noise(256, 64, window, window)), ["xnnpack_like"], strict=True)
    assert ("f32_winograd" in trace(program, [x]).kernels) == (growth <= 4)
