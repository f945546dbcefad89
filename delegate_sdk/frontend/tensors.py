"""torch's dtypes and tensors, in our terms."""

from collections.abc import Callable
from typing import Any

import torch

from delegate_sdk.ir import Array, Dim, DType, TensorType, from_torch
from delegate_sdk.ir.dtypes import DTYPES

FLOAT8 = {getattr(torch, name) for name in dir(torch) if name.startswith("float8_")}
# The graph holds these as others; see encodings.py.
_HELD_AS = {torch.complex64: torch.float32, torch.complex128: torch.float64, **dict.fromkeys(FLOAT8, torch.uint8)}


class Refusal(Exception):
    """Why one node cannot be imported. The importer collects these into one UnsupportedError."""


def to_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Refusal(f"the dtype {name} is not supported; use one of {', '.join(DTYPES)}, complex64 or complex128")
    return DTYPES[name]


def to_array(tensor: Any) -> Array:
    """Shares the tensor's memory if it is on the CPU."""
    to_dtype(_HELD_AS.get(tensor.dtype, tensor.dtype))  # refuses those that we lack
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Refusal("the tensor is sparse, or has no data; export the model with dense, loaded weights")
    plain = tensor.detach().cpu().resolve_neg().resolve_conj()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain.view(_HELD_AS.get(plain.dtype, plain.dtype))
    return from_torch(plain)


def type_of(tensor: Any, dim: Callable[[Any], Dim]) -> TensorType:
    """`dim` translates one of its sizes."""
    if tensor.layout != torch.strided:
        raise Refusal("sparse tensors are not supported")
    shape = (*map(dim, tensor.shape), *[2] * tensor.is_complex())
    return TensorType(to_dtype(_HELD_AS.get(tensor.dtype, tensor.dtype)), shape)


def is_encoded(dtype: Any) -> bool:
    return dtype in _HELD_AS
