"""Between torch's tensors and arrays. It imports no torch: whoever has or wants a tensor has done that."""

import sys
from typing import Any

import numpy as np

from delegate_sdk.ir.types import Array


def from_torch(tensor: Any) -> Array:
    """A dense CPU tensor as an array, bfloat16 too. It shares the memory, unless torch negates or conjugates lazily.

    For any other tensor, it raises torch's TypeError or RuntimeError.
    """
    torch, plain = sys.modules["torch"], tensor.detach().resolve_neg().resolve_conj()
    if plain.dtype != torch.bfloat16:
        return np.asarray(plain.numpy())
    from delegate_sdk.ir.dtypes import BFLOAT16

    return np.asarray(plain.view(torch.int16).numpy().view(BFLOAT16))


def to_torch(array: Array) -> Any:
    """Shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.type.__name__ == "bfloat16":  # which torch's own conversion and numpy's DLPack refuse
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
