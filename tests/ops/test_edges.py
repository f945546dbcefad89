"""Values that op_db's samples seldom hold: ties, NaN, infinities, poles and far tails."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.helpers import check, module, reload
from torch.nn import functional as F

from delegate_sdk import GraphError, InputError, lower, ops
from delegate_sdk.ir import Graph, TensorType
from delegate_sdk.ir.types import FLOAT32

special, nan, inf = torch.special, torch.nan, torch.inf


def test_ties_and_nan_rank_as_in_pytorch():
    def forward(m, x):
        ranked = x.sort(stable=True, descending=True), x.sort(stable=True), x.max(1), x.cummin(1), x.argmin(1)
        pooled = F.max_pool1d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool1d(x, 4, return_indices=True)
        return (
            [*map(tuple, ranked[:-1]), ranked[-1]],
            pooled,
            x.median(1).values,
            x.nanmedian(1).values,
            x.sign(),
            x.fmax(x.flip(0)),
            x.signbit(),
        )

    check(module(forward), torch.tensor([[1, nan, 1, -inf, nan, 3], [2, 0, 2, -0.0, 2, -1], [-inf] * 6]))


def test_special_functions_far_from_zero():
    functions = [torch.lgamma, torch.digamma, torch.erfinv, special.ndtri, special.erfcx, special.log_ndtr]
    functions += [special.i0e, special.i1, lambda x: torch.polygamma(2, x), lambda x: torch.igammac(x * 1.1, x)]
    x = torch.tensor([-300.5, -26, -2, -0.999, 0, 1e-12, 0.3, 1, 7.5, 24.9, 25.1, 600, nan], dtype=torch.float64)
    check(module(lambda m, x: [f(x) for f in functions]), x, rtol=1e-7, atol=1e-14)


def test_as_strided_follows_the_memory_of_a_transposed_slice():
    net = module(lambda m, x: (x.t().as_strided((2, 2), (1, 4), 3), x[1:].as_strided((3,), (2,))))
    check(net, torch.randn(3, 4))


@pytest.mark.parametrize("axes", [2, 3])
def test_fractional_max_pool_with_given_draws(axes):
    pool = getattr(F, f"fractional_max_pool{axes}d")
    net = module(lambda m, x, u: pool(x, 2, (3, 4, 2)[:axes], return_indices=True, _random_samples=u))
    check(net, torch.randn(2, 3, *(7, 9, 8)[:axes]), torch.rand(2, 3, axes))


def test_assignment_under_a_mask():
    def forward(m, x, row):
        y = x.clone()
        y[:, x[0, :, 0] > 0] = row
        y[y < -1] = 7
        return y

    check(module(forward), torch.randn(2, 5, 3), torch.randn(3))


def test_narrow_operands_are_promoted_before_the_work():
    net = module(lambda m, x: (x.cumprod(0), x.cumsum(0), x.prod(), special.i1(x > 100), (x > 0).sum(dtype=torch.bool)))
    check(net, torch.tensor([200, 100, 3], dtype=torch.uint8))


def test_a_singular_matrix_is_an_input_error():
    session = reload(check(module(lambda m, x: torch.linalg.inv(x)), torch.eye(2)))
    with pytest.raises(InputError, match="Singular"):
        session.run(torch.zeros(2, 2))


@pytest.mark.parametrize("backends", [[], ["xnnpack_like"]])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_transposed_convolution_refuses_an_empty_axis_as_pytorch_does(backends, stride):
    net, length = torch.nn.ConvTranspose1d(2, 2, 5, stride), torch.export.Dim("length", min=0, max=64)
    session = reload(lower(torch.export.export(net, (torch.randn(1, 2, 9),), dynamic_shapes=[{2: length}]), backends))
    with pytest.raises(InputError, match=r"length >= 1 .*conv_transpose1d"):
        session.run(torch.zeros(1, 2, 0))
    x = torch.randn(1, 2, 1)
    np.testing.assert_allclose(session.run(x), net(x).detach(), atol=1e-5)


def test_a_transposed_convolution_refuses_an_empty_window():
    with pytest.raises(GraphError, match=r"spatial axis .* is empty"):
        ops.ConvTranspose((2,), (0,), (0,), (1,)).infer(*(TensorType(FLOAT32, s) for s in [(1, 2, 4), (2, 2, 0), (2,)]))


def test_group_norm_equals_its_expansion():
    arrays = [np.random.default_rng(0).normal(size=shape).astype(FLOAT32) for shape in [(2, 6, 5), (6,), (6,)]]
    graph, op = Graph(), ops.GroupNorm(3, 1e-5)
    graph.outputs = [op.expand(graph, *(graph.input("x", TensorType(FLOAT32, a.shape)) for a in arrays))]
    np.testing.assert_allclose(ops.interpreter(graph)(*arrays)[0], op.evaluate(*arrays), atol=1e-5)


def test_importing_the_ops_leaves_the_long_tail_unloaded():
    code = "import sys, delegate_sdk.ops; print({'scipy', 'torch', 'delegate_sdk.ops.routines'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_has_its_mean_slope_outside_training(inplace):
    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.RReLU(0.1, 0.5, inplace))
    check(net.eval(), x := torch.randn(4, 3))
    with pytest.warns(UserWarning, match="training mode"):
        lower(torch.export.export(net.train(), (x,)))
