"""The arithmetic of routines, which `inspect` turns into the delegated share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import module

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.ir import Graph, TensorType
from delegate_sdk.ops.routine import OPERAND
from delegate_sdk.ops.routines import FUNCTIONS
from delegate_sdk.ops.routines.counts import COUNTS, ONE_PASS
from delegate_sdk.tools.explanation import at

LA, ones = torch.linalg, torch.ones
A, TALL, B, IMAGE = ones(2, 6, 6), ones(2, 9, 6), ones(2, 6, 5), ones(1, 3, 8, 8)
PIVOTS, CUBE = ones(2, 6, dtype=torch.int32), 2 * 6**3
LU = 2 * (9 * 6**2 - 6**3 // 3)  # of TALL
SVD = 2 * (14 * 9 * 6**2 + 8 * 6**3)
# routine: (a call, its arguments, the count)
CASES = {
    "searchsorted": (torch.searchsorted, (ones(1000), ones(7)), 7 * 10),
    "polynomial": (lambda x: torch.special.legendre_polynomial_p(x, 5), (ones(7),), 7 * 5 * 4),
    "antialiased_resize": (
        lambda x: F.interpolate(x, (4, 2), mode="bilinear", antialias=True),
        (IMAGE,),
        2 * (3 * 4 * 8 * 4 + 3 * 4 * 2 * 8),  # outputs times taps, of each pass
    ),
    "fractional_max_pool": (
        lambda x, u: F.fractional_max_pool2d(x, 3, 4, _random_samples=u),
        (IMAGE, ones(1, 3, 2)),
        3 * 16 * 9,
    ),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, "bicubic", align_corners=False),
        (IMAGE, ones(1, 5, 5, 2)),
        2 * 75 * 16,
    ),
    "max_pool_with_indices": (lambda x: F.max_pool2d(x, 3, 1, return_indices=True), (IMAGE,), 3 * 36 * 9),
    "cholesky": (LA.cholesky, (A,), CUBE // 3),
    "cholesky_inverse": (torch.cholesky_inverse, (A,), 2 * CUBE // 3),
    "cholesky_solve": (torch.cholesky_solve, (B, A), 2 * 2 * 36 * 5),
    "det": (LA.det, (A,), 2 * CUBE // 3),
    "slogdet": (LA.slogdet, (A,), 2 * CUBE // 3),
    "lu": (LA.lu, (TALL,), LU),
    "lu_factor": (LA.lu_factor, (TALL.mT,), LU),
    "eigh": (LA.eigh, (A,), 9 * CUBE),
    "geqrf": (torch.geqrf, (TALL,), 2 * LU),
    "householder_product": (LA.householder_product, (TALL, ones(2, 6)), 2 * LU),
    "inv": (LA.inv, (A,), 2 * CUBE),
    "lu_solve": (LA.lu_solve, (A, PIVOTS, B), 2 * 2 * 36 * 5),
    "matrix_exp": (LA.matrix_exp, (A,), 19 * 2 * CUBE),
    "ormqr": (torch.ormqr, (TALL, ones(2, 6), ones(2, 9, 5)), 2 * (4 * 9 * 5 * 6 - 2 * 5 * 36)),
    "pinv": (LA.pinv, (TALL,), SVD + 2 * 2 * 9 * 36),
    "qr": (LA.qr, (TALL,), 4 * LU),
    "solve": (LA.solve, (A, B), 2 * CUBE // 3 + 2 * 2 * 36 * 5),
    "solve_triangular": (lambda a, b: LA.solve_triangular(a, b, upper=True), (A, B), 2 * 36 * 5),
    "svd": (lambda a: LA.svd(a, full_matrices=False), (TALL,), SVD),
    "triangular_solve": (torch.triangular_solve, (B, A), 2 * 36 * 5),
    "median": (torch.median, (ones(10, 100),), 1000 * 10),
    "mode": (torch.mode, (ones(10, 100),), 1000 * 7),
    "masked_scatter": (torch.masked_scatter, (A, A > 0, A), 0),
    "lgamma": (torch.lgamma, (A,), 72),
}


def counted(net, *args, sizes=None, **exporting):
    program = delegate_sdk.lower(torch.export.export(net, args, **exporting))
    nodes = [node for step in program.methods["forward"].variants[0].steps for node in step.graph.nodes]
    return {n.op.function: at(n.op.arithmetic(n), sizes or {}) for n in nodes if isinstance(n.op, ops.Routine)}


def test_every_routine_is_counted_in_one_way():
    assert sorted([*COUNTS, *ONE_PASS]) == sorted(FUNCTIONS)


@pytest.mark.parametrize("name", CASES)
def test_a_routine_counts_what_its_algorithm_takes(name):
    call, args, count = CASES[name]
    assert counted(module(lambda self, *args: call(*args)), *(arg.clone() for arg in args))[name] == count


def test_counts_follow_dynamic_sizes():
    net, rows = module(lambda self, a: LA.qr(a)), torch.export.Dim("rows", min=6, max=64)
    assert counted(net, ones(2, 12, 6), dynamic_shapes=({1: rows},), sizes={"rows": 9}) == {"qr": 4 * LU}


def counted_by_hand(function, operands, arguments, result):
    graph, float32 = Graph(), np.dtype("float32")
    inputs = [graph.input(f"x{index}", TensorType(float32, shape)) for index, shape in enumerate(operands)]
    op = ops.Routine(function, (*[OPERAND] * len(inputs), *arguments), (float32,), (result,))
    return op.arithmetic(graph.add_node(op, inputs))


def test_routines_that_export_refuses_by_default_are_counted_too():
    assert counted_by_hand("lstsq", [(2, 9, 6), (2, 9, 5)], [None], (2, 6, 5)) == SVD + 2 * 2 * 9 * 6 * (6 + 5)
    assert counted_by_hand("ctc_loss", [(10, 2, 30), (2, 4)], [(10, 10), (4, 4), 0], (2,)) == 3 * 10 * 2 * 9


def test_arguments_that_a_routine_cannot_take_are_named():
    with pytest.raises(delegate_sdk.GraphError, match="cholesky cannot take its arguments"):
        counted_by_hand("cholesky", [()], [False], ())
    one_pass = ops.Routine("cumprod", (OPERAND,), (np.dtype("float32"),), ((2,),))
    with pytest.raises(delegate_sdk.GraphError, match="cumprod cannot take its arguments"):
        one_pass.evaluate(np.ones(2, np.float32))
