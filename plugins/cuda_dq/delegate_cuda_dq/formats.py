"""The numbers by which the payload, the C codec and the kernel know each format."""

import ml_dtypes
import numpy as np

from delegate_cuda_dq.transfer_generated import Codes, Element
from delegate_sdk.ir import DType
from delegate_sdk.ops import rowwise

ELEMENTS: dict[DType, int] = {
    np.dtype(np.float32): Element.Float32,
    np.dtype(np.float16): Element.Float16,
    np.dtype(ml_dtypes.bfloat16): Element.BFloat16,
}
LAYOUTS: dict[rowwise.Layout, int] = {
    rowwise.Layout(8, "float32"): Codes.Rows8Float32,
    rowwise.Layout(8, "float16"): Codes.Rows8Float16,
    rowwise.Layout(4, "float16"): Codes.Rows4,
    rowwise.Layout(2, "float16"): Codes.Rows2,
}
INTEGERS: dict[DType, int] = {
    np.dtype(name.lower()): getattr(Codes, name) for name in ("Int8", "UInt8", "Int16", "UInt16", "Int32")
}
