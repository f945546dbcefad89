"""float8 tensors, which the graph holds as their bytes. They can be stored, moved and cast, as in PyTorch."""

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from delegate_sdk import ops
from delegate_sdk.frontend.aten import bits
from delegate_sdk.frontend.builder import Builder
from delegate_sdk.frontend.encodings import MOVES, Call, Convert, Encoding, leaves_of, on_plain, retyped, row_of
from delegate_sdk.frontend.tensors import FLOAT8, Refusal
from delegate_sdk.ir import Expr, Value
from delegate_sdk.ir.types import FLOAT32, INT32, UINT8

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000  # float32's


def is_float8(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dtype in FLOAT8


def _code(number: float, dtype: Any) -> int:
    return int(torch.tensor(number, dtype=torch.float32).to(dtype).view(torch.uint8))


def _decoded(b: Builder, codes: Value, dtype: Any) -> Value:
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float().numpy()
    return b.add(ops.Take(), b.graph.constant(table), b.cast(codes, INT32))


def _encoded(b: Builder, x: Value, dtype: Any) -> Value:
    """Rounds to nearest even. What becomes of too large a number differs by dtype, so PyTorch is asked."""

    def where(condition: Value, chosen: Any, other: Value) -> Value:
        return b.add(ops.Where(), condition, b.cast(chosen, INT32), other)

    x = b.cast(x, FLOAT32)
    word = b.add(ops.Bitcast(INT32), x)
    size = b.apply("and", word, 0x7FFFFFFF)
    finite = b.apply("minimum", size, _INFINITY)
    exponent = b.apply("shift_right", finite, _FRACTION_BITS)
    if dtype == torch.float8_e8m0fnu:  # an exponent alone; a tie rounds up, except from zero
        half = b.apply("add", b.apply("minimum", exponent, 1), (1 << _FRACTION_BITS - 1) - 1)
        return b.cast(b.apply("shift_right", b.apply("add", finite, half), _FRACTION_BITS), UINT8)
    least = torch.finfo(dtype).smallest_normal
    per_octave, lowest = _code(least, dtype), _BIAS + int(math.log2(least))
    exponent = b.apply("minimum", b.apply("maximum", exponent, lowest), _BIAS + 32)
    octave = b.add(ops.Bitcast(FLOAT32), b.apply("shift_left", exponent, _FRACTION_BITS))
    within = b.apply("minimum", b.apply("div", b.add(ops.Bitcast(FLOAT32), finite), octave), 2)
    steps = b.apply("round", b.apply("mul", within, per_octave))
    code = b.apply("add", b.apply("mul", b.apply("sub", exponent, lowest), per_octave), steps)
    code = where(b.apply("gt", code, _code(torch.finfo(dtype).max, dtype)), _code(1e38, dtype), code)
    code = where(b.apply("eq", size, _INFINITY), _code(math.inf, dtype), code)
    code = where(b.apply("gt", size, _INFINITY), _code(math.nan, dtype), code)
    negative = b.apply("lt", word, 0)
    if not _code(-0.0, dtype):  # that code is its NaN
        negative = b.apply("and", negative, b.apply("ne", code, 0))
    return b.cast(where(negative, b.apply("or", code, 0x80), code), UINT8)


def _bytes(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype):
        return torch.uint8 if leaf in FLOAT8 else leaf
    return retyped(leaf, torch.uint8) if is_float8(leaf) else leaf


def _moved(b: Builder, call: Call, convert: Convert) -> Any:
    """The elements are cast to the result's dtype, and then placed."""
    if (data := row_of(call.op, MOVES)) is None:
        return NotImplemented
    if any(isinstance(x, torch.Tensor) and x.is_complex() for x in leaves_of(call)):
        raise Refusal("it mixes float8 and complex numbers; cast to float32 in between")
    target = pytree.tree_leaves(call.result)[0].dtype

    def element(value: Any, example: Any) -> tuple[Any, Any]:
        if not isinstance(value, Value | Expr):
            return (_code(value, target) if target in FLOAT8 else value,) * 2
        if getattr(example, "dtype", None) != target:
            value = _decoded(b, value, example.dtype) if is_float8(example) else value  # type: ignore[arg-type]
            value = _encoded(b, value, target) if target in FLOAT8 else value
        held = torch.uint8 if target in FLOAT8 else torch.float32 if is_float8(example) else None
        return value, retyped(example, held) if held and isinstance(example, torch.Tensor) else example

    return convert(on_plain(call, data, element, _bytes))


def _scaled_mm(
    x: Any, y: Any, x_scale: Any, y_scale: Any, bias: Any = None, scale: Any = None, out_dtype: Any = None, *_: Any
) -> Any:
    by_rows = x_scale.numel() == 1 or x_scale.shape == (x.shape[0], 1)
    if scale is not None or not by_rows or not (y_scale.numel() == 1 or y_scale.shape == (1, y.shape[1])):
        raise NotImplementedError("only scales for a whole operand, or for its rows or columns, are supported")
    product = (x.float() @ y.float()) * x_scale.float() * y_scale.float()
    return (product if bias is None else product + bias).to(out_dtype or x.dtype)


FLOAT8_BYTES = Encoding(
    "float8",
    is_float8,
    dict.fromkeys(("aten::view.dtype", "aten::view_copy.dtype"), bits.view_as_dtype),
    _moved,
    lambda call: _scaled_mm if call.op.name() == "aten::_scaled_mm" else None,
    "cast the tensor to float32 first",
)
