"""Arrays as torch tensors. Importing this imports torch."""

from typing import Any

import numpy as np
import torch

from delegate_sdk.ir import Array
from delegate_sdk.ir.dtypes import BFLOAT16


def to_tensor(array: Array) -> Any:
    """Shares the array's memory."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
