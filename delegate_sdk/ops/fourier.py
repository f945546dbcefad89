"""The discrete Fourier transform. A complex number is a last axis of two reals."""

from typing import Any

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT64, Array, TensorType, require
from delegate_sdk.ops.registry import common_dtype, register


@register
class Fft(Op):
    """y[k] = the sum over j of x[j] * exp(-2 pi i j k / n), for x of shape [..., n, 2].

    `inverse` drops the minus sign. Neither direction divides by n.
    """

    name = "fft"
    inverse: bool = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.rank >= 2 and x.shape[-1] == 2, "the last axis holds the real and the imaginary part")
        common_dtype(x, kinds="f")
        return x

    def evaluate(self, x: Array) -> Any:
        if not x.size:
            return x
        numbers = np.ascontiguousarray(x, FLOAT64).view(np.complex128)[..., 0]
        result = np.fft.ifft(numbers, norm="forward") if self.inverse else np.fft.fft(numbers)
        return np.stack([result.real, result.imag], -1)

    def arithmetic(self, node: Node) -> Dim:
        length = node.output.shape[-2]
        passes = length.bit_length() if isinstance(length, int) else 10  # a size expression has no logarithm
        return 3 * passes * node.output.type.size
