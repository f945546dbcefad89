"""Overloads that become a `Routine`: the long tail that PyTorch does not decompose, or decomposes badly."""

from collections.abc import Callable, Sequence
from typing import Any

from delegate_sdk.errors import InputError
from delegate_sdk.frontend.aten.pointwise import promoted
from delegate_sdk.frontend.builder import Builder, Converter, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, Expr, Value, dims
from delegate_sdk.ir.op import holds

# routine: overloads that have its arguments
_SAME_ARGUMENTS = {
    **{name: name for name in ("cholesky_solve", "cholesky_inverse", "triangular_solve", "geqrf", "ormqr")},
    **{name: name for name in ("logcumsumexp", "masked_scatter", "histc")},
    **{name: f"linalg_{name}" for name in ("householder_product", "qr", "matrix_exp", "det", "slogdet", "inv")},
    "cholesky": "cholesky",
    "lgamma": "lgamma prims::lgamma",
    "erfinv": "erfinv prims::erf_inv",
    "frexp": "frexp.Tensor",
    **{name: f"special_{name}" for name in ("erfcx", "ndtri", "log_ndtr")},
    "zeta": "special_zeta special_zeta.self_scalar special_zeta.other_scalar",
}
_MODES, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
_FAMILIES = {
    "chebyshev": "t u v w",
    "shifted_chebyshev": "t u v w",
    "hermite": "h he",
    "laguerre": "l",
    "legendre": "p",
}


def _grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Any:
    return "grid_sample", x, grid, _MODES[mode], _PADDINGS[padding], align_corners


# overloads: the routine and its arguments, from theirs
_CALLS: dict[str, Callable[..., Any]] = {
    "linalg_cholesky linalg_cholesky_ex": lambda a, upper, **_: ("cholesky", a, upper),
    "linalg_inv_ex": lambda a, **_: ("inv", a),
    "linalg_solve linalg_solve_ex": lambda a, b, left, **_: ("solve", a, b, left),
    "linalg_solve_triangular": lambda a, b, upper, left, unitriangular: (
        ("solve_triangular", a, b, upper, left, unitriangular)
    ),
    "linalg_lu_factor linalg_lu_factor_ex": lambda a, pivot, **_: ("lu_factor", a, pivot),
    "linalg_lu": lambda a, pivot: ("lu", a, pivot),
    "lu_unpack": lambda packed, swaps, *_: ("lu_unpack", packed, swaps),
    "linalg_lu_solve": lambda *tensors, left, adjoint: ("lu_solve", *tensors, left, adjoint),
    "_linalg_svd": lambda a, full, vectors, driver: ("svd", a, full, vectors),
    "_linalg_eigh": lambda a, triangle, _: ("eigh", a, triangle),
    "linalg_pinv.atol_rtol_tensor linalg_pinv.atol_rtol_float": lambda a, atol, rtol, hermitian: (
        ("pinv", a, atol, rtol, hermitian)
    ),
    "digamma prims::digamma": lambda x: ("polygamma", x, 0),
    "polygamma": lambda order, x: ("polygamma", x, order),
    "igamma": lambda a, x: ("igamma", a, x, False),
    "igammac": lambda a, x: ("igamma", a, x, True),
    "i0 special_modified_bessel_i0": lambda x: ("bessel_i", x, 0, False),
    "special_i1 special_modified_bessel_i1": lambda x: ("bessel_i", x, 1, False),
    "special_i0e": lambda x: ("bessel_i", x, 0, True),
    "special_i1e": lambda x: ("bessel_i", x, 1, True),
    "cummax": lambda x, axis: ("running_extreme", x, axis, True),
    "cummin": lambda x, axis: ("running_extreme", x, axis, False),
    "median median.dim": lambda x, axis=None, *_: ("median", x, axis, False),
    "nanmedian nanmedian.dim": lambda x, axis=None, *_: ("median", x, axis, True),
    "mode": lambda x, axis, _: ("mode", x, axis),
    "nonzero_static": lambda x, size, fill_value: ("nonzero_static", x, size, fill_value),
    "segment_reduce": lambda x, how, lengths, offsets, axis, initial, **_: (
        ("segment_reduce", x, how, lengths, offsets, axis, initial)
    ),
    "histogram.bin_ct histogram.bins_tensor": lambda x, bins, weight, density, range=None: (
        ("histogram", x, [bins], range, weight, density)
    ),
    "_histogramdd_from_bin_cts _histogramdd_from_bin_tensors": lambda x, bins, weight, density, range=None: (
        ("histogram", x, bins, range, weight, density)
    ),
    "histogramdd histogramdd.TensorList_bins": lambda *args: ("histogram", *args),
    "grid_sampler grid_sampler_2d grid_sampler_3d": _grid_sample,
    "fractional_max_pool2d fractional_max_pool3d": lambda *args: ("fractional_max_pool", *args),
}
# overload: (routine, how many of its first arguments that takes); only its first result is computed
_FIRST_RESULT = {
    "_linalg_det": ("det", 1),
    "_ctc_loss": ("ctc_loss", 5),
    "_ctc_loss.Tensor": ("ctc_loss", 5),
    "linalg_lstsq": ("lstsq", 3),
}


def _calling(call: Callable[..., Any], count: int | None = None) -> Converter:
    def convert(b: Builder, *args: Any, **kwargs: Any) -> Any:
        return b.routine(*call(*args, **kwargs), count=count)

    return convert


for _routine, _overloads in _SAME_ARGUMENTS.items():
    converts(*_overloads.split())(_calling(lambda *args, name=_routine: (name, *args)))
for _overloads, _call in _CALLS.items():
    converts(*_overloads.split())(_calling(_call))
for _overload, _row in _FIRST_RESULT.items():
    converts(_overload)(_calling(lambda *args, row=_row, **_: (row[0], *args[: row[1]]), 1))
for _family, _kinds in _FAMILIES.items():
    for _kind in _kinds.split():
        converts(*(f"special_{_family}_polynomial_{_kind}{overload}" for overload in ("", ".x_scalar", ".n_scalar")))(
            _calling(lambda x, n, family=f"{_family}_{_kind}": ("polynomial", x, n, family))
        )
converts("_linalg_slogdet")(_calling(lambda a: ("slogdet", a), 2))
converts("cumprod")(lambda b, x, axis: b.routine("cumprod", b.cast(x, b.result.dtype), axis))
converts("nextafter")(lambda b, *pair: b.routine("nextafter", *pair, b.result.dtype))


@converts("_linalg_solve_ex")
def _solve(b: Builder, a: Value, other: Value, left: bool, check_errors: bool) -> Any:
    b.results = [b.result, b.results[3]]
    result, status = b.routine("solve", a, other, left)
    return [result, None, None, status]


@converts("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    b: Builder, edges: Value, x: Any, right: bool, side: str | None = None, sorter: Value | None = None, **_: Any
) -> Any:
    dtype = promoted(b)
    return b.routine("searchsorted", b.cast(edges, dtype), b.cast(x, dtype), right or side == "right", sorter)


converts("bucketize.Tensor", "bucketize.Scalar")(lambda b, x, edges, **how: _searchsorted(b, edges, x, **how))


def _antialiased(mode: str) -> Converter:
    def convert(b: Builder, x: Value, _: Any, align_corners: bool, *scales: Any) -> Any:
        scales = scales if len(scales) == 2 else scales[0] or (None, None)
        if x.dtype.kind in "iu":
            raise Refusal("antialiasing on integers is not supported; convert the image to float32")
        return b.routine("antialiased_resize", x, mode, b.result.shape[2:], scales, align_corners)

    return convert


for _mode, _name in {"linear": "bilinear", "cubic": "bicubic", "lanczos": "lanczos"}.items():
    converts(f"_upsample_{_name}2d_aa", f"_upsample_{_name}2d_aa.vec")(_antialiased(_mode))


def _layout(b: Builder, x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> tuple[Any, ...]:
    """How a view lies in the memory that x had at export; the view may read x's own elements only."""
    from delegate_sdk.ops.routines.positions import strided_positions

    example = b.examples[0]
    start = 0 if offset is None else offset - b.dim(example.storage_offset())
    layout: Any = (tuple(map(b.dim, example.stride())), tuple(shape), tuple(strides), start)
    if not holds((x.shape, layout), Expr):
        try:
            strided_positions(x.type.static_shape, *layout)
        except InputError as error:
            raise Refusal(str(error)) from None
    return tuple(layout)


converts("as_strided", "as_strided_copy", "prims::as_strided")(
    lambda b, x, *view: b.routine("as_strided", x, *_layout(b, x, *view))
)
converts("as_strided_scatter", "prims::as_strided_scatter")(
    lambda b, x, values, *view: b.routine("as_strided_scatter", x, values, *_layout(b, x, *view))
)


@converts("resize", "resize_")
def _resize(b: Builder, x: Value, shape: Sequence[Dim]) -> Any:
    if not (x.type.is_static and b.result.is_static) or b.result.size > x.type.size:  # type: ignore[operator]
        raise Refusal("it may grow the tensor, whose new elements are undefined; use reshape, slicing or pad")
    strides = [dims.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return b.routine("as_strided", x, *_layout(b, x, shape, strides, None))
