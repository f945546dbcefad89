"""torch's dtypes and tensors, in our terms."""

from collections.abc import Callable
from typing import Any

import torch

from delegate_sdk.ir import Array, Dim, DType, TensorType
from delegate_sdk.ir.dtypes import BFLOAT16, DTYPES


class Refusal(Exception):
    """Why one node cannot be imported. The importer collects these into one UnsupportedError."""


def to_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Refusal(f"the dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def to_array(tensor: Any) -> Array:
    """Shares the tensor's memory if it is on the CPU."""
    dtype = to_dtype(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Refusal("the tensor is sparse, or has no data; export the model with dense, loaded weights")
    plain = tensor.detach().cpu().resolve_neg()
    array: Array = plain.view(torch.int16).numpy().view(BFLOAT16) if dtype == BFLOAT16 else plain.numpy()
    return array


def type_of(tensor: Any, dim: Callable[[Any], Dim]) -> TensorType:
    """`dim` translates one of its sizes."""
    if tensor.layout != torch.strided:
        raise Refusal("sparse tensors are not supported")
    return TensorType(to_dtype(tensor.dtype), tuple(map(dim, tensor.shape)))
