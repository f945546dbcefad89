"""About how many operations each routine takes, a multiply-add counting as two.

A count takes the first result's type, then the routine's arguments with a type in each operand's place.
Those of linear algebra are the leading terms of the usual dense algorithms.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from delegate_sdk.ir import dims
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.types import TensorType

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "lanczos": 6}  # along one axis


def _log2(length: Dim) -> int:
    """A size cannot hold a logarithm, so a dynamic length counts at its bound, or at 128 if it has none."""
    low, high = dims.bounds(length)
    return int(high if high < math.inf else max(low, 128)).bit_length()


def _sorting(_: TensorType, x: TensorType, axis: int | None, *__: Any) -> Dim:
    return x.size * _log2(x.size if axis is None or not x.rank else x.shape[axis])


def _sides(a: TensorType) -> tuple[Dim, Dim, Dim]:
    """The number of matrices, their longer side, and their shorter one."""
    return dims.product(a.shape[:-2]), dims.maximum(*a.shape[-2:]), dims.minimum(*a.shape[-2:])


def _cube(a: TensorType) -> Dim:
    return a.size * a.shape[-1]


def _lu(a: TensorType) -> Dim:
    count, long, short = _sides(a)
    return count * short * short * (3 * long - short) // 3


def _forming_q(q: TensorType, reflectors: Dim) -> Dim:
    (rows, columns), k = q.shape[-2:], reflectors
    return dims.product(q.shape[:-2]) * 2 * k * (6 * rows * columns - 3 * (rows + columns) * k + 2 * k * k) // 3


def _qr(q: TensorType, a: TensorType, mode: str) -> Dim:
    return 2 * _lu(a) + (0 if mode == "r" else _forming_q(q, _sides(a)[2]))


def _ormqr(result: TensorType, reflectors: TensorType, factors: TensorType, _: Any, left: bool, *__: Any) -> Dim:
    vectors, k = dims.product(result.shape[:-2]) * result.shape[-1 if left else -2], factors.shape[-1]
    return vectors * 2 * k * (2 * reflectors.shape[-2] - k)


def _svd(a: TensorType, full_matrices: bool = False, vectors: bool = True) -> Dim:
    if not vectors:
        return 4 * _lu(a)
    count, m, n = _sides(a)
    return count * n * (4 * m * m + 8 * m * n + 9 * n * n if full_matrices else 14 * m * n + 8 * n * n)


def _pinv(a: TensorType) -> Dim:
    return _svd(a) + 2 * a.size * _sides(a)[2]


def _recurrent(_: TensorType, cell: str, x: TensorType, states: Any, weights: Sequence[TensorType], *__: Any) -> Dim:
    """Every matrix of every layer and direction multiplies one vector for each step of each sequence."""
    return 2 * x.shape[0] * x.shape[1] * sum(weight.size for weight in weights if weight.rank == 2)


def _antialiased_resize(result: TensorType, x: TensorType, mode: str, *_: Any) -> Dim:
    """One axis at a time. The filter widens by as much as the axis shrinks."""
    total: Dim = 0
    for axis in range(2, x.rank):
        if x.shape[axis] != result.shape[axis]:
            lines = dims.product((*result.shape[:axis], *x.shape[axis + 1 :]))
            total += 2 * _TAPS[mode] * lines * dims.maximum(x.shape[axis], result.shape[axis])
    return total


def _polynomial(result: TensorType, x: Any, degree: Any, family: str) -> Dim:
    """A degree that is a tensor is not known, and counts as one."""
    return 4 * result.size * (max(int(degree), 1) if isinstance(degree, int | float) else 1)


_MOVES = "as_strided as_strided_scatter check lu_unpack masked_scatter repeat_indices"
# As for `exp` or `sum`, each element of the largest tensor counts once.
ONE_PASS = frozenset(
    {
        *("bessel_i", "erfcx", "erfinv", "frexp", "igamma", "lgamma", "log_ndtr", "ndtri", "nextafter", "polygamma"),
        *("zeta", "cumprod", "logcumsumexp", "running_extreme", "adaptive_max_pool", "nonzero_static"),
        *("histc", "histogram", "segment_reduce"),
    }
)
COUNTS: dict[str, Callable[..., Dim]] = {
    **dict.fromkeys(_MOVES.split(), lambda *_: 0),
    "searchsorted": lambda result, edges, *_: result.size * _log2(edges.shape[-1]),
    "polynomial": _polynomial,
    "antialiased_resize": _antialiased_resize,
    "fractional_max_pool": lambda result, x, window, *_: result.size * dims.product(window),
    "grid_sample": lambda result, x, grid, mode, *_: 2 * result.size * _TAPS[mode] ** (x.rank - 2),
    "max_pool_with_indices": lambda result, x, counts, window, *_: result.size * dims.product(window),
    "cholesky": lambda _, a, upper: _cube(a) // 3,
    "cholesky_inverse": lambda _, factor, upper: 2 * _cube(factor) // 3,
    "cholesky_solve": lambda result, b, factor, upper: 2 * result.size * factor.shape[-1],
    **dict.fromkeys(("det", "slogdet", "lu", "lu_factor"), lambda _, a, *__: _lu(a)),
    "eigh": lambda _, a, triangle: 9 * _cube(a),
    "geqrf": lambda _, a: 2 * _lu(a),
    "householder_product": lambda q, reflectors, factors: _forming_q(q, factors.shape[-1]),
    "inv": lambda _, a: 2 * _cube(a),
    "lstsq": lambda result, a, *_: _pinv(a) + 2 * result.size * a.shape[-2],
    "lu_solve": lambda result, packed, *_: 2 * result.size * packed.shape[-1],
    "matrix_exp": lambda _, a: 19 * 2 * _cube(a),  # the series' products; how often it then squares depends on the data
    "ormqr": _ormqr,
    "pinv": lambda _, a, *__: _pinv(a),
    "qr": _qr,
    "solve": lambda result, a, *_: _lu(a) + 2 * result.size * a.shape[-1],
    "solve_triangular": lambda result, a, *_: result.size * a.shape[-1],
    "svd": lambda _, *arguments: _svd(*arguments),
    "triangular_solve": lambda result, b, a, *_: result.size * a.shape[-1],
    # At each step, three ways lead to each label, and to the blanks around the labels.
    "ctc_loss": lambda losses, log_probs, targets, *_: 3 * log_probs.shape[0] * (2 * targets.size + losses.size),
    "median": _sorting,
    "mode": _sorting,
    "recurrent": _recurrent,
}
