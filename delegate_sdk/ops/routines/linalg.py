"""Factorizations and solvers on stacks of matrices, in float64. A matrix that has none is an InputError."""

from typing import Any

import numpy as np

from delegate_sdk.ir.types import FLOAT64, Array

__all__ = [
    "cholesky", "cholesky_inverse", "cholesky_solve", "det", "eigh", "geqrf", "householder_product", "inv", "lstsq",
    "lu", "lu_factor", "lu_solve", "lu_unpack", "matrix_exp", "ormqr", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "triangular_solve",
]  # fmt: skip


def _succeeded(a: Array) -> Array:
    """LAPACK's status for each matrix; a failure has raised by now."""
    return np.zeros(a.shape[:-2])


def _eye(a: Array, size: int) -> Array:
    return np.tile(np.eye(size), (*a.shape[:-2], 1, 1))


def _solve(a: Array, b: Array, left: bool = True) -> Any:
    return np.linalg.solve(a, b) if left else np.linalg.solve(a.mT, b.mT).mT


def _is_vector(a: Array, b: Array) -> bool:
    return b.ndim == 1 or b.shape == a.shape[:-1]


def cholesky(a: Array, upper: bool) -> Any:
    return np.linalg.cholesky(a, upper=upper), _succeeded(a)


def cholesky_solve(b: Array, factor: Array, upper: bool) -> Any:
    lower = np.tril(factor.mT if upper else factor).astype(FLOAT64)
    return _solve(lower.mT, _solve(lower, b))


def cholesky_inverse(factor: Array, upper: bool) -> Any:
    return cholesky_solve(_eye(factor, factor.shape[-1]), factor, upper)


def det(a: Array) -> Any:
    return np.linalg.det(a)


def slogdet(a: Array) -> Any:
    return tuple(np.linalg.slogdet(a))


def inv(a: Array) -> Any:
    return np.linalg.inv(a), _succeeded(a)


def solve(a: Array, b: Array, left: bool) -> Any:
    return _solve(a, b[..., None] if _is_vector(a, b) else b, left), _succeeded(a)


def solve_triangular(a: Array, b: Array, upper: bool, left: bool, unit: bool) -> Any:
    triangle = np.triu(a, int(unit)) if upper else np.tril(a, -int(unit))
    return _solve(triangle + np.eye(a.shape[-1]) * unit, b, left)


def triangular_solve(b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> Any:
    result = solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unit)
    return result, np.broadcast_to(a, (*result.shape[:-2], *a.shape[-2:]))


def lu_factor(a: Array, pivot: bool) -> Any:
    """Both triangles in one matrix, the row swaps counted from 1, and the first zero pivot counted from 1."""
    packed, steps = a.astype(FLOAT64), min(a.shape[-2:])
    swaps, status = np.zeros((*a.shape[:-2], steps), np.int32), _succeeded(a)
    for index in np.ndindex(a.shape[:-2]):
        m = packed[index]
        for k in range(steps):
            row = k + int(np.abs(m[k:, k]).argmax()) * pivot
            m[[k, row]], swaps[index][k] = m[[row, k]], row + 1
            if m[k, k] == 0:
                status[index] = status[index] or k + 1
                continue
            m[k + 1 :, k] /= m[k, k]
            m[k + 1 :, k + 1 :] -= np.outer(m[k + 1 :, k], m[k, k + 1 :])
    return packed, swaps, status


def lu_unpack(packed: Array, swaps: Array) -> Any:
    rows, steps = packed.shape[-2], min(packed.shape[-2:])
    permutation = np.tile(np.eye(rows), (*swaps.shape[:-1], 1, 1))
    for *index, k in np.ndindex(swaps.shape):
        m, row = permutation[*index], swaps[*index, k] - 1
        m[:, [k, row]] = m[:, [row, k]]
    return permutation, np.tril(packed[..., :steps], -1) + np.eye(rows, steps), np.triu(packed[..., :steps, :])


def lu(a: Array, pivot: bool) -> Any:
    return lu_unpack(*lu_factor(a, pivot)[:2])


def lu_solve(packed: Array, swaps: Array, b: Array, left: bool, adjoint: bool) -> Any:
    permutation, lower, upper = lu_unpack(packed, swaps)
    a = permutation @ lower @ upper
    return _solve(a.mT if adjoint else a, b, left)


def qr(a: Array, mode: str) -> Any:
    return tuple(np.linalg.qr(a, "complete" if mode == "complete" else "reduced"))


def geqrf(a: Array) -> Any:
    reflectors, factors = np.linalg.qr(a, "raw")
    return reflectors.mT, factors


def _reflected(reflectors: Array, factors: Array) -> Array:
    rows = reflectors.shape[-2]
    q, vectors = _eye(reflectors, rows), np.tril(reflectors, -1) + np.eye(*reflectors.shape[-2:])
    for k in range(factors.shape[-1]):
        v = vectors[..., k : k + 1]
        q = q - factors[..., k, None, None] * (q @ v) * v.mT
    return q


def householder_product(reflectors: Array, factors: Array) -> Any:
    return _reflected(reflectors, factors)[..., : reflectors.shape[-1]]


def ormqr(reflectors: Array, factors: Array, other: Array, left: bool, transpose: bool) -> Any:
    q = _reflected(reflectors, factors)
    q = q.mT if transpose else q
    return q @ other if left else other @ q


def svd(a: Array, full_matrices: bool, vectors: bool) -> Any:
    return tuple(np.linalg.svd(a, full_matrices)) if vectors else (None, np.linalg.svdvals(a), None)


def eigh(a: Array, triangle: Any) -> Any:
    return tuple(np.linalg.eigh(a, triangle))


def pinv(a: Array, atol: Any, rtol: Any, hermitian: bool) -> Any:
    atol = np.asarray(0 if atol is None else atol)
    rtol = np.where(atol > 0, 0, np.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else np.asarray(rtol)
    u, s, vh = np.linalg.svd((np.tril(a) + np.tril(a, -1).mT if hermitian else a).astype(FLOAT64), False)
    cutoff = np.maximum(atol[..., None], rtol[..., None] * s[..., :1])
    return vh.mT * np.where(s > cutoff, 1 / s, 0)[..., None, :] @ u.mT


def lstsq(a: Array, b: Array, rcond: float | None) -> Any:
    return pinv(a, None, rcond, False) @ (b[..., None] if _is_vector(a, b) else b)


def matrix_exp(a: Array) -> Any:
    """A Taylor series on a / 2**n, squared n times."""
    norm = np.abs(a).sum(-1, FLOAT64)
    squarings = max(int(np.frexp(norm[np.isfinite(norm)].max(initial=0))[1]), 0)
    small = np.ldexp(a.astype(FLOAT64), -squarings)
    term = total = _eye(a, a.shape[-1])
    for k in range(1, 20):
        term = term @ small / k
        total = total + term
    for _ in range(squarings):
        total = total @ total
    return total
