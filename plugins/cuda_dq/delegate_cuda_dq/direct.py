"""The codec as two functions, for use with no model."""

import functools
import sys
from typing import Any

import numpy as np

from delegate_cuda_dq import cpu
from delegate_cuda_dq.formats import ELEMENTS, LAYOUTS
from delegate_cuda_dq.gpu.array import DeviceArray
from delegate_cuda_dq.gpu.choice import find_gpu, stream_handle
from delegate_cuda_dq.gpu.slabs import Job
from delegate_sdk import GraphError, InputError
from delegate_sdk.ir import Array, DType, from_torch
from delegate_sdk.ops import rowwise

_INTEGERS = (int, np.integer)
_BY_NAME = {dtype.name: dtype for dtype in ELEMENTS}


def quantize_rowwise(x: Any, bits: int = 8, *, trailer: str | None = None) -> Array:
    """Packs each row (the last axis) of a float32, float16 or bfloat16 array or CPU tensor as FBGEMM does.

    `bits` is 8, 4 or 2. `trailer` is the dtype of a row's scale and bias: "float16", or for 8 bits only,
    and by default, "float32". A row that holds NaN or infinity, or overflows its trailer, decodes to NaN.
    """
    x = _rows(x, "x")
    if x.dtype not in ELEMENTS:
        raise InputError(f"x must be float32, float16 or bfloat16, and is {x.dtype}; convert it first")
    codes, width = _format(bits, trailer, x.shape[-1], True)
    packed = np.empty((*x.shape[:-1], width), np.uint8)
    cpu.quantize(codes, x, packed)
    return packed


def dequantize_rowwise(
    packed: Any,
    bits: int = 8,
    dtype: Any = "bfloat16",
    device: Any = "auto",
    *,
    trailer: str | None = None,
    stream: Any = None,
) -> Array | DeviceArray:
    """Decodes rows in host memory, which were packed with the same `bits` and `trailer`.

    `device` is "cpu", which gives a numpy array; "cuda" or "cuda:N", which give a DeviceArray; or "auto", the
    first GPU if there is one. A torch.device serves too. The GPU's work is queued on `stream`, a handle or a
    torch.cuda.Stream, and is not waited for; `packed` may be reused at once.
    """
    packed = _rows(packed, "packed")
    if packed.dtype != np.uint8:
        raise InputError(f"packed must be uint8, as quantize_rowwise gives it, and is {packed.dtype}")
    codes, columns = _format(bits, trailer, packed.shape[-1], False)
    shape, element, handle = (*packed.shape[:-1], columns), _element(dtype), stream_handle(stream)
    if (gpu := find_gpu(device)) is None:
        x = np.empty(shape, element)
        cpu.dequantize(codes, packed, x)
        return x
    result = DeviceArray(gpu.driver, shape, element)
    gpu.dequantize([Job(codes, packed, result)], handle)
    return result


def _rows(value: Any, name: str) -> Array:
    if not isinstance(value, np.ndarray):
        torch = sys.modules.get("torch")  # a caller who has a tensor has imported it
        if not torch or not isinstance(value, torch.Tensor):
            raise InputError(f"{name} must be a numpy array or a CPU tensor, and is {type(value).__name__}")
        try:
            value = from_torch(value)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{name} must be a dense tensor on the CPU: {error}") from None
    if value.ndim == 0:
        raise InputError(f"{name} has no axis to be its row; reshape it to rank 1 or more")
    return np.ascontiguousarray(value, None if value.dtype.isnative else value.dtype.newbyteorder())


def _format(bits: int, trailer: str | None, length: int, packing: bool) -> tuple[int, int]:
    """The layout's number, and the length of a row once it is converted."""
    if not isinstance(bits, _INTEGERS) or not (trailer is None or isinstance(trailer, str)):
        raise InputError(f"bits must be 8, 4 or 2 and trailer 'float32' or 'float16', not {bits!r} and {trailer!r}")
    return _checked_format(bits, trailer, length, packing)


@functools.lru_cache(256)
def _checked_format(bits: int, trailer: str | None, length: int, packing: bool) -> tuple[int, int]:
    try:
        layout = rowwise.Layout.of(bits, trailer)
        converted = layout.row_bytes(length) if packing else layout.columns(length)
    except GraphError as error:
        raise InputError(str(error)) from None
    assert isinstance(converted, int)
    return LAYOUTS[layout], converted


def _element(dtype: Any) -> DType:
    if isinstance(dtype, str) and dtype in _BY_NAME:
        return _BY_NAME[dtype]
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except (TypeError, ValueError):
        found = None
    if found not in ELEMENTS:
        raise InputError(f"dtype must be 'float32', 'float16' or 'bfloat16', not {dtype!r}")
    return found
