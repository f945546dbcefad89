"""Float layers with fewer multiplications: in pairs, which must lose nothing, and in bfloat16, on request."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from delegate_xnnpack_like.balance import balance

from delegate_sdk import ops
from delegate_sdk.ir import Graph

from .layers import F32, chained, conv, layer, noise


def spread(count, decades):
    return (10 ** (noise(count).clip(-2, 2) * decades / 2)).astype(F32)


def unbiased(op, x, weight):
    graph = layer(op, x, weight)
    node = graph.nodes[0]
    graph.outputs = [graph.add(op, *node.inputs[:2], graph.constant(np.zeros(len(weight), F32)))]
    graph.prune()
    return graph


@pytest.mark.only_pairs
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 32, 64), (2, 35, 130), (9, 147, 81), (23, 1101, 100)])
def test_each_result_is_accurate_beside_its_own_products(isa, rows, depth, columns):
    """Rows, inputs and columns each range over many decades, and the inputs are all positive."""
    inputs = spread(depth, 3)
    x = np.abs(noise(rows, depth)) * spread(rows, 6)[:, None] / inputs
    weight = noise(columns, depth) * spread(columns, 3)[:, None] * inputs
    weight[3], weight[:, 5] = 0, 0
    graph = unbiased(ops.Linear(), x, weight)
    (got,), (plain,) = (isa.compare(graph, x, winograd=pairs)[0] for pairs in (True, False))
    assert (got != plain).any()
    error = np.abs(got - x.astype(float) @ weight.T.astype(float))
    assert (error <= 1e-6 * (np.abs(x) @ np.abs(weight.T))).all()


@pytest.mark.only_pairs
def test_periodic_rows_are_as_accurate_as_noise(isa):
    """In a tone, or in a flat image's channels, the products of neighbours repeat."""
    steps, weight = np.arange(4096), noise(64, 4096)
    tones = [np.cos(2 * np.pi * steps / period + 0.3) for period in (3, 8, 12, 16, 24, 32, 64)]
    x = np.array([noise(4096), np.ones(4096), steps % 8 < 4, *tones], F32)
    (got,), _, _ = isa.compare(unbiased(ops.Linear(), x, weight), x)
    errors = np.linalg.norm(got - x.astype(float) @ weight.T.astype(float), axis=1) / np.linalg.norm(x, axis=1)
    assert errors.max() < 3 * errors[0]


@pytest.mark.only_pairs
def test_a_large_input_does_not_spoil_the_many_results_that_ignore_it(isa):
    x, weight = noise(5, 64), noise(128, 64)
    x[:, 9], weight[:64, 9] = 1e9, 1e-12
    (got,), (want,), _ = isa.compare(unbiased(ops.Linear(), x, weight), x)
    np.testing.assert_allclose(got[:, :64], want[:, :64], rtol=0, atol=1e-6 * np.abs(want[:, :64]).max())


@pytest.mark.only_pairs
def test_extreme_rows_get_the_plain_result_and_change_no_other(isa):
    x, weight = noise(12, 50), noise(70, 50) / 100
    graph = unbiased(ops.Linear(), x, weight)
    (ordinary,), _, _ = isa.compare(graph, x)
    x[0, 3], x[2, 7], x[3], x[6], x[11] = np.inf, np.nan, 0, x[6] * 1e37, x[11] * 1e-30
    (got,), (want,), _ = isa.compare(graph, x)
    for row in (0, 2, 3, 6, 11):
        size = np.abs(want[row][np.isfinite(want[row])]).max(initial=0)
        np.testing.assert_allclose(got[row], want[row], rtol=0, atol=1e-6 * size)
    np.testing.assert_array_equal(got[[1, 4, 5, 7, 8, 9, 10]], ordinary[[1, 4, 5, 7, 8, 9, 10]])


@pytest.mark.only_pairs
@pytest.mark.parametrize(("size", "stride", "then_depthwise"), [(3, 2, False), (1, 1, False), (1, 1, True)])
def test_convolutions_in_pairs(isa, size, stride, then_depthwise):
    x = noise(2, 37, 13, 11)
    x[1, 0, 6, 6] = np.inf
    graph = layer(conv(stride, size // 2), x, noise(90, 37, size, size), relu=True)
    if then_depthwise:
        chained(graph, conv(groups=90), noise(90, 1, 3, 3), None)
    (got,), (want,), _ = isa.compare(graph, x, threads=3)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-6 * np.abs(want[0]).max())
    np.testing.assert_array_equal(isa.compare(graph, x, threads=1)[0][0], got)


def _with(value):
    weight = noise(64, 64)
    weight[2, 2] = value
    return weight


UNBALANCED = {
    "identity": lambda: np.eye(64, dtype=F32),
    "triangle": lambda: np.tril(noise(64, 64)),
    "one zero": lambda: _with(0),
    "zeros": lambda: np.zeros((64, 64), F32),
    "tiny": lambda: noise(64, 64) * F32.type(1e-25),
    "huge": lambda: noise(64, 64) * F32.type(1e25),
    "infinite": lambda: _with(np.inf),
    "nan": lambda: _with(np.nan),
}


@pytest.mark.parametrize("name", UNBALANCED)
def test_sparse_and_extreme_weights_are_not_paired(name):
    assert balance(Graph().constant(noise(64, 64))) is not None
    assert balance(Graph().constant(UNBALANCED[name]())) is None


@pytest.mark.parametrize(("op", "shape"), [(ops.Linear(), (70, 33)), (conv(2), (19, 5, 3, 3))])
def test_bfloat16_products_round_both_operands_where_the_cpu_has_them(isa, op, shape):
    x, weight = noise(7, shape[1], *[6] * (len(shape) - 2)), noise(*shape)
    (got,), (exact,), _ = isa.compare(unbiased(op, x, weight), x, bfloat16_products=True)
    cpu = Path("/proc/cpuinfo")
    if isa.name in ("avx512", "zen") and isa.build != "simde" and cpu.exists() and "avx512_bf16" in cpu.read_text():
        x, weight = (each.astype(ml_dtypes.bfloat16).astype(F32) for each in (x, weight))
        (exact,) = ops.interpreter(unbiased(op, x, weight))(x)
    np.testing.assert_allclose(got, exact, rtol=0, atol=1e-6 * np.abs(exact).max())
