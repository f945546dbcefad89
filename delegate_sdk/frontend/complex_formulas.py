"""Complex functions in terms of real ones, written on torch tensors and traced like a decomposition."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from delegate_sdk.frontend.encodings import row_of

Parts = tuple[Any, Any]


def _parts(z: Any, dtype: Any) -> Parts:
    """The imaginary part of a real operand is None, which saves half of a product."""
    if not isinstance(z, torch.Tensor):
        numbers = (z.real, z.imag) if isinstance(z, complex) else (z, None)
        real, imaginary = (None if x is None else torch.scalar_tensor(x, dtype=dtype) for x in numbers)
        return real, imaginary
    return (z.real.to(dtype), z.imag.to(dtype)) if z.is_complex() else (z.to(dtype), None)


def _both(z: Any, dtype: Any) -> Parts:
    x, y = _parts(z, dtype)
    return x, torch.zeros_like(x) if y is None else y


def _product(multiply: Callable[[Any, Any], Any], first: Parts, second: Parts) -> Parts:
    (a, b), (c, d) = first, second
    if b is None and d is None:
        return multiply(a, c), torch.zeros((), dtype=a.dtype)
    if b is None or d is None:
        return multiply(a, c), multiply(a, d) if b is None else multiply(b, c)
    return multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c)


def _quotient(a: Any, b: Any, c: Any, d: Any) -> Parts:
    """Smith's method, which squares nothing, and so overflows only if the result does."""
    if d is None:
        return a / c, b / c
    flat = c.abs() >= d.abs()
    large, small = torch.where(flat, c, d), torch.where(flat, d, c)
    ratio = torch.where(large == 0, 0, small / large)
    p, q = torch.where(flat, a, b), torch.where(flat, b, a)
    half = torch.where(large.abs() > 1, 0.5, 1).to(large.dtype)  # the sums could overflow too
    p, q, divisor = p * half, q * half, large * half + small * half * ratio
    imaginary = (q - p * ratio) / divisor
    return (p + q * ratio) / divisor, torch.where(flat, imaginary, -imaginary)


def _reciprocal(x: Any, y: Any) -> Parts:
    return _quotient(torch.ones_like(x), torch.zeros_like(x), x, y)


def _exp(x: Any, y: Any) -> Parts:
    root = (x / 2).exp()  # exp(x) may overflow where its product with a cosine does not
    return root * y.cos() * root, torch.where(y == 0, y, root * y.sin() * root)


def _log(x: Any, y: Any, base: float = math.e) -> Parts:
    size, angle = torch.hypot(x, y).log(), torch.atan2(y, x)
    return (size, angle) if base == math.e else (size / math.log(base), angle / math.log(base))


def _log1p(x: Any, y: Any) -> Parts:
    size, angle = _log(1 + x, y)
    return torch.where(x.abs() + y.abs() < 0.5, (x * (2 + x) + y * y).log1p() / 2, size), angle


def _sqrt(x: Any, y: Any) -> Parts:
    large = (x.abs() / 2 + torch.hypot(x / 2, y / 2)).sqrt()
    small = torch.where(large == 0, 0, y.abs() / (2 * large))
    return torch.where(x >= 0, large, small), torch.where(x >= 0, small, large).copysign(y)


def _sin(x: Any, y: Any) -> Parts:
    return x.sin() * y.cosh(), x.cos() * y.sinh()


def _tanh(x: Any, y: Any) -> Parts:
    tangent, sinh = y.tan(), x.clamp(-20, 20).sinh()  # past 20, the result is 1 to the last bit
    secant = 1 + tangent * tangent
    divisor = 1 + secant * sinh * sinh
    return secant * (1 + sinh * sinh).sqrt() * sinh / divisor, tangent / divisor


# The inverse functions are Kahan's, which keep the sign of zero on their branch cuts.
def _asin(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return torch.atan2(x, a * c - b * d), (a * d - b * c).asinh()


def _acos(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return 2 * torch.atan2(a, c), (c * b - d * a).asinh()


def _acosh(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = _sqrt(x - 1, y), _sqrt(x + 1, y)
    return (a * c + b * d).asinh(), 2 * torch.atan2(b, c)


def _atanh(x: Any, y: Any) -> Parts:
    (a, b), (c, d) = _log1p(x, y), _log1p(-x, -y)
    return (a - c) / 2, (b - d) / 2


def _mirrored(function: Callable[[Any, Any], Parts]) -> Callable[[Any, Any], Parts]:
    """sinh from sin, and the like: the same function with the parts swapped before and after."""
    return lambda x, y: function(y, x)[::-1]


def _sigmoid(x: Any, y: Any) -> Parts:
    real, imaginary = _tanh(x / 2, y / 2)
    power = _exp(x, y)
    # Far to the left, 1 + tanh would cancel.
    left = _quotient(*power, 1 + power[0], power[1])
    return torch.where(x < 0, left[0], (1 + real) / 2), torch.where(x < 0, left[1], imaginary / 2)


def _sign(x: Any, y: Any) -> Parts:
    size = torch.hypot(x, y)
    return torch.where(size == 0, 0, x / size), torch.where(size == 0, 0, y / size)


# name: the result, or its parts, from the operand's parts
_UNARY: dict[str, Callable[[Any, Any], Any]] = {
    "abs": torch.hypot,
    "angle": lambda x, y: torch.atan2(y, x),
    "sgn": _sign,
    "reciprocal": _reciprocal,
    "exp": _exp,
    "exp2": lambda x, y: _exp(x * math.log(2), y * math.log(2)),
    "expm1": lambda x, y: (x.expm1() * y.cos() - 2 * (y / 2).sin() ** 2, _exp(x, y)[1]),
    "log": _log,
    "log2": lambda x, y: _log(x, y, 2),
    "log10": lambda x, y: _log(x, y, 10),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda x, y: _reciprocal(*_sqrt(x, y)),
    "sigmoid": _sigmoid,
    "sin": _sin,
    "sinh": _mirrored(_sin),
    "cos": lambda x, y: (x.cos() * y.cosh(), -x.sin() * y.sinh()),
    "cosh": lambda x, y: (x.cosh() * y.cos(), x.sinh() * y.sin()),
    "tanh": _tanh,
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "asinh": _mirrored(_asin),
    "acos": _acos,
    "acosh": _acosh,
    "atanh": _atanh,
    "atan": _mirrored(_atanh),
    "isnan": lambda x, y: x.isnan() | y.isnan(),
    "isinf": lambda x, y: x.isinf() | y.isinf(),
    "isfinite": lambda x, y: x.isfinite() & y.isfinite(),
}


def _bilinear(op: Any, dtype: Any, first: Any, second: Any) -> Parts:
    return _product(op, _parts(first, dtype), _parts(second, dtype))


def _convolution(op: Any, dtype: Any, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    result = torch.complex(*_bilinear(lambda a, b: op(a, b, None, *geometry), dtype, x, weight))
    return result if bias is None else result + bias.reshape(-1, *[1] * (weight.dim() - 2))


def _pow(_: Any, dtype: Any, base: Any, exponent: Any) -> Parts:
    x, y = _both(base, dtype)
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        parts: Parts = _UNARY["sqrt" if exponent > 0 else "rsqrt"](x, y)
        return parts
    if isinstance(exponent, int | float) and exponent in (-2, -1, 1, 2, 3, 4):
        power = functools.reduce(functools.partial(_product, torch.mul), [(x, y)] * int(abs(exponent)))
        return power if exponent > 0 else _reciprocal(*power)
    u, v = _both(exponent, dtype)
    real, imaginary = _exp(*_product(torch.mul, _log(x, y), (u, v)))
    is_one, is_zero = (u == 0) & (v == 0), (x == 0) & (y == 0) & (u > 0)
    return torch.where(is_one, 1, torch.where(is_zero, 0, real)), torch.where(is_one | is_zero, 0, imaginary)


def _equal(_: Any, dtype: Any, first: Any, second: Any) -> Any:
    (a, b), (c, d) = _both(first, dtype), _both(second, dtype)
    return (a == c) & (b == d)


def _on_truth(op: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*(x != 0 if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def _on_size(op: Any, real: Any, z: Any, *args: Any, dtype: Any = None) -> Any:
    return op(torch.hypot(*_both(z, dtype.to_real() if dtype else real)), *args)


def _multiplied(op: Any, _: Any, z: Any, *args: Any, dtype: Any = None) -> Parts:
    """Sizes multiply and angles add; in float64, since the angles' errors add too."""
    x, y = _both(z, torch.float64)
    angles = torch.atan2(y, x)
    size, angle = op(torch.hypot(x, y), *args), (torch.cumsum if op._opname == "cumprod" else torch.sum)(angles, *args)
    return size * angle.cos(), size * angle.sin()


def _spread(op: Any, dtype: Any, z: Any, *args: Any, **kwargs: Any) -> Any:
    (a, x), (b, y) = (torch.ops.aten.var_mean.correction(part, *args, **kwargs) for part in _both(z, dtype))
    spread = (a + b).sqrt() if op._opname.startswith("std") else a + b
    return [spread, torch.complex(x, y)] if op._opname.endswith("mean") else spread


def _stft(op: Any, _: Any, x: Any, n_fft: int, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own, which follows a dynamic length where the C++ of this overload does not."""
    hop, length, window, *rest = [*args, None, None, None][: max(len(args), 3)]
    return torch._refs.stft(x, n_fft, hop, length, window, False, "constant", *rest, **kwargs)


def _istft(
    _: Any, dtype: Any, z: Any, n_fft: int, hop: Any = None, width: Any = None, window: Any = None, center: bool = True,
    normalized: bool = False, onesided: Any = None, length: Any = None, return_complex: bool = False,
) -> Any:  # fmt: skip
    hop, width = hop or n_fft // 4, width or n_fft
    window = torch.ones(width, dtype=dtype) if window is None else window
    window = torch.constant_pad_nd(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(z.mT, n_fft, norm="ortho" if normalized else None) * window
    count, start = frames.shape[-2], n_fft // 2 * center
    covered = n_fft + hop * (count - 1)
    length = covered - 2 * start if length is None else length
    places = (torch.arange(count)[:, None] * hop + torch.arange(n_fft)).flatten()
    kept = torch.arange(length) + start

    def overlapped(x: Any) -> Any:
        blank = x.new_zeros((*x.shape[:-2], covered + length))
        return blank.index_add(-1, places, x.flatten(-2)).index_select(-1, kept)

    envelope = torch.where(kept < covered, overlapped((window * window).expand(count, n_fft)), 1)
    torch._assert_async((envelope.abs() >= 1e-11).all(), "istft's windows overlap so that they cover every sample")
    return overlapped(frames) / envelope


# names: formula(op, the real dtype to work in, *its arguments), which gives the result, or a tuple of its parts
_GENERAL: dict[str, Callable[..., Any]] = {
    "mul": lambda _, dtype, x, y: _bilinear(torch.mul, dtype, x, y),
    "mm bmm mv dot matmul": _bilinear,
    "vdot": lambda _, __, x, y: torch.dot(x.conj(), y),
    "addbmm": lambda _, __, z, x, y, beta=1, alpha=1: alpha * (x @ y).sum(0) + (beta * z if beta else 0),
    "convolution": _convolution,
    "div.Tensor div.Scalar div.default": lambda _, dtype, x, y: _quotient(*_both(x, dtype), *_parts(y, dtype)),
    "pow": _pow,
    "polar": lambda _, __, size, angle: (size * angle.cos(), size * angle.sin()),
    "eq": _equal,
    "ne": lambda *args: ~_equal(*args),
    "any all nonzero count_nonzero logical_not logical_and logical_or logical_xor": _on_truth,
    "linalg_vector_norm": _on_size,
    "prod.default prod.dim_int cumprod": _multiplied,
    "var.correction std.correction var_mean.correction std_mean.correction": _spread,
    "stft.default": _stft,
    "istft": _istft,
}
_FORMULAS = {
    **{name: lambda _, dtype, z, f=f: f(*_both(z, dtype)) for name, f in _UNARY.items()},
    **{name: formula for names, formula in _GENERAL.items() for name in names.split()},
}


@functools.cache  # the function is part of the key under which its trace is kept
def formula_for(op: Any, dtype: Any) -> Callable[..., Any] | None:
    if (formula := row_of(op, _FORMULAS)) is None:
        return None

    def meaning(*args: Any, **kwargs: Any) -> Any:
        result = formula(op, dtype, *args, **kwargs)
        return torch.complex(*result) if isinstance(result, tuple) else result

    return meaning
