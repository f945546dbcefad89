"""Every dtype that a graph can have. Importing ml_dtypes is slow, so a session does that only to meet bfloat16."""

import ml_dtypes
import numpy as np

from delegate_sdk.ir.types import NUMPY_DTYPES, DType

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
DTYPES = {**NUMPY_DTYPES, "bfloat16": BFLOAT16}
