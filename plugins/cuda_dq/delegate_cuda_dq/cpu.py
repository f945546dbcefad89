"""Calls the C codec, on C-contiguous arrays."""

import functools
import math
import os

from delegate_cuda_dq import _native
from delegate_cuda_dq.formats import ELEMENTS
from delegate_sdk import DelegateError
from delegate_sdk.ir import Array

ISA_VARIABLE = "DELEGATE_CUDA_DQ_ISA"
ISAS = _native.isas()


@functools.cache
def _isa() -> int:
    name = os.environ.get(ISA_VARIABLE) or ISAS[0]
    if name not in ISAS:
        raise DelegateError(f"{ISA_VARIABLE} is {name!r}, and this CPU runs {' or '.join(ISAS)}; unset it")
    return ISAS.index(name)


def quantize(codes: int, x: Array, packed: Array) -> None:
    _native.quantize(_isa(), codes, ELEMENTS[x.dtype], x, packed, math.prod(x.shape[:-1]), x.shape[-1])


def dequantize(codes: int, packed: Array, x: Array) -> None:
    _native.dequantize(_isa(), codes, ELEMENTS[x.dtype], packed, x, math.prod(x.shape[:-1]), x.shape[-1])
