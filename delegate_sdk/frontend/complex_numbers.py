"""Complex tensors, which the graph holds with a last axis of the real and the imaginary part."""

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.aten import bits, fourier
from delegate_sdk.frontend.aten.pairs import joined, part
from delegate_sdk.frontend.builder import Builder, Converter
from delegate_sdk.frontend.complex_formulas import formula_for
from delegate_sdk.frontend.encodings import MOVES, SUMS, Call, Convert, Encoding, leaves_of, on_plain, retyped, row_of
from delegate_sdk.ir import Value

_LINEAR = MOVES | SUMS
# Ops that read no elements. A draw is made for each part, and scaled.
_REAL_VALUED = dict.fromkeys(("ones", "ones_like", "new_ones", "eye"), ())
_DRAWS = {"rand": 1.0, "rand_like": 1.0, "uniform": 1.0, "randn": math.sqrt(0.5), "randn_like": math.sqrt(0.5)}


def is_complex(leaf: Any) -> bool:
    return leaf.is_complex() if isinstance(leaf, torch.Tensor) else isinstance(leaf, complex)


def _real(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype):
        return leaf.to_real()
    return retyped(leaf, leaf.dtype.to_real()) if isinstance(leaf, torch.Tensor) and leaf.is_complex() else leaf


def _on_part(b: Builder, call: Call, data: tuple[int, ...], index: int) -> Call:
    def element(value: Any, example: Any) -> tuple[Any, Any]:
        if isinstance(value, complex):
            return ((value.real, value.imag)[index],) * 2
        if is_complex(example):
            return part(b, value, index), _real(example)
        if not index:
            return value, example
        return (b.full(value.shape, 0, value.dtype), example) if isinstance(example, torch.Tensor) else (0, 0)

    # First, so that no pair is left among the arguments that lend only a shape.
    args = [
        part(b, x, 0) if i not in data and isinstance(x, Value) and is_complex(example) else x
        for i, (x, example) in enumerate(zip(call.args, call.examples[0], strict=True))
    ]
    return on_plain(call._replace(args=args), data, element, _real)


def _by_parts(b: Builder, call: Call, convert: Convert) -> Any:
    """An op that is linear over the reals applies to each part."""
    data, spread = row_of(call.op, _LINEAR | _REAL_VALUED), row_of(call.op, _DRAWS)
    if data is None and spread is None:
        return NotImplemented
    data = data or ()
    weights = [x for i, x in enumerate(call.examples[0]) if i not in data and not isinstance(x, torch.Tensor)]
    results = pytree.tree_leaves(call.result)
    if not results or any(map(is_complex, pytree.tree_leaves((weights, call.examples[1])))):
        return NotImplemented if results else []
    real = convert(_on_part(b, call, data, 0))
    if not is_complex(results[0]) and results[0].dtype != torch.bool:  # a cast drops the imaginary part
        return real
    imaginary = 0 if row_of(call.op, _REAL_VALUED) is not None else convert(_on_part(b, call, data, 1))
    if results[0].dtype == torch.bool:
        return real if imaginary == 0 else b.apply("or", real, imaginary)
    pairs = pytree.tree_map(lambda *parts: joined(b, *parts), real, imaginary)
    return pairs if spread in (None, 1) else b.apply("mul", pairs, spread)


def _meaning(call: Call) -> Any:
    results = [x.dtype for x in pytree.tree_leaves(call.result) if isinstance(x, torch.Tensor) and x.is_complex()]
    tensors = [x for x in leaves_of(call) if isinstance(x, torch.Tensor) and (x.is_complex() or x.is_floating_point())]
    # With a real result, as of a comparison, a 0-d tensor gives way to the others.
    deciding = [x for x in tensors if x.dim()] or tensors
    wide = any(x.dtype in (torch.float64, torch.complex128) for x in deciding)
    dtype = results[0].to_real() if results else torch.float64 if wide else torch.float32
    return formula_for(call.op, dtype)


def _conjugate(b: Builder, z: Value) -> Value:
    return joined(b, part(b, z, 0), b.apply("neg", part(b, z, 1)))


def _named(table: dict[str, Converter]) -> dict[str, Converter]:
    return {name if "::" in name else f"aten::{name}": f for names, f in table.items() for name in names.split()}


_CONVERTERS = _named(
    {
        "view_as_real view_as_real_copy view_as_complex view_as_complex_copy": lambda b, x: x,
        "complex": joined,
        "real prims::real": lambda b, z: part(b, z, 0),
        "imag prims::imag": lambda b, z: part(b, z, 1),
        # A lazy conjugate is computed at once, so every value is what PyTorch would print.
        "conj _conj _conj_copy conj_physical _conj_physical prims::conj prims::conj_physical": _conjugate,
        "view.dtype view_copy.dtype": bits.view_as_dtype,
        **fourier.TRANSFORMS,
    }
)
COMPLEX = Encoding(
    "complex numbers", is_complex, _CONVERTERS, _by_parts, _meaning, "write it with the real and imaginary parts"
)
