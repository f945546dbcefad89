"""Activations as lookup tables."""

import numpy as np

from delegate_sdk.ir import Array, Node, Value
from delegate_sdk.ir.op import to_real, to_stored
from delegate_sdk.ir.types import FLOAT32, INT64

_FRACTION_BITS = 7  # of a 16-bit code, between two entries
_WITHOUT_TABLES = ("relu", "clamp", "rescale", "reinterpret", "convert")
_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")  # on codes, these need none


def table_operand(node: Node) -> Value | None:
    """The one quantized operand that an elementwise op's result depends on, if the others are single numbers."""
    op, operands = node.op, {x for x in node.inputs if not (x.is_constant and x.type.size == 1)}
    if not op.elementwise or op.name in _WITHOUT_TABLES or len(operands) != 1:
        return None
    if op.name in _ARITHMETIC and all(x.quant for x in node.inputs):
        return None
    (x,) = operands
    has_scales = all(value.quant and value.quant.per_tensor for value in (x, node.output))
    return x if has_scales and x.dtype.name in ("int8", "uint8", "int16") and x.shape == node.output.shape else None


def lookup_table(node: Node) -> Array | None:
    """The result's codes for an activation, or for arithmetic with a float number; None for any other node.

    An 8-bit operand has 256 entries, from its least code up. An int16 one has 513, for every 128th code from -32768
    to 32768; a code between two gives `entry + ((next_entry - entry) * (code & 127) + 64 >> 7)`.
    """
    if (x := table_operand(node)) is None:
        return None
    least = np.iinfo(x.dtype).min
    codes = least + (np.arange(256) if x.dtype.itemsize == 1 else np.arange(513) << _FRACTION_BITS)
    operands = [to_real(codes, x.type) if y is x else to_real(y.data, y.type).reshape(()) for y in node.inputs]
    with np.errstate(all="ignore"):
        return to_stored(np.asarray(node.op.evaluate(*operands), FLOAT32), node.output.type)


def interpolated(table: Array, codes: Array) -> Array:
    index, fraction = np.divmod(codes.astype(INT64) + 2**15, 2**_FRACTION_BITS)
    entry, slope = table[index], np.diff(table.astype(INT64))[index]
    return np.asarray(entry + ((slope * fraction + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS), table.dtype)
