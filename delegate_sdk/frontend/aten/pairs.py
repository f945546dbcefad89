"""Between a complex tensor's pairs of reals and its two parts."""

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand
from delegate_sdk.ir import Value
from delegate_sdk.ir.types import broadcast_shapes


def part(b: Builder, z: Value, index: int) -> Value:
    return b.reshape(b.add(ops.Slice(z.type.rank - 1, index, 1), z), z.shape[:-1])


def joined(b: Builder, real: Value, imaginary: Operand) -> Value:
    parts = real, b.cast(imaginary, real.dtype)
    shape = broadcast_shapes(*(x.shape for x in parts))
    return b.add(ops.Concat(len(shape)), *(b.reshape(b.expand(x, shape), (*shape, 1)) for x in parts))
