"""The numbers by which the payload, the C codec and the kernel know each format."""

from pathlib import Path

import ml_dtypes
import numpy as np

from delegate_sdk.hooks import Schema
from delegate_sdk.ir import DType
from delegate_sdk.ops import rowwise

SCHEMA = Schema(Path(__file__).with_name("transfer.fbs").read_text(encoding="utf-8"))
_ELEMENT, _CODES = SCHEMA.enums["Element"], SCHEMA.enums["Codes"]

ELEMENTS: dict[DType, int] = {
    np.dtype(np.float32): _ELEMENT["Float32"],
    np.dtype(np.float16): _ELEMENT["Float16"],
    np.dtype(ml_dtypes.bfloat16): _ELEMENT["BFloat16"],
}
LAYOUTS: dict[rowwise.Layout, int] = {
    rowwise.Layout(8, "float32"): _CODES["Rows8Float32"],
    rowwise.Layout(8, "float16"): _CODES["Rows8Float16"],
    rowwise.Layout(4, "float16"): _CODES["Rows4"],
    rowwise.Layout(2, "float16"): _CODES["Rows2"],
}
INTEGERS: dict[DType, int] = {
    np.dtype(name.lower()): _CODES[name] for name in ("Int8", "UInt8", "Int16", "UInt16", "Int32")
}
