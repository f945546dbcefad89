"""Overloads that read a tensor's bytes as another dtype, or multiply bytes."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, converts
from delegate_sdk.ir import Value, dims
from delegate_sdk.ir.types import BOOL, INT32, UINT8


@converts("view.dtype", "view_copy.dtype", "prims::view_of_dtype")
def view_as_dtype(b: Builder, x: Value, _: Any) -> Value:
    """Also right for complex and float8 tensors, whose bytes the graph holds in PyTorch's order."""
    lead = max(b.examples[0].dim() - 1, 0)
    rows = b.reshape(b.cast(x, UINT8) if x.dtype == BOOL else x, (*x.shape[:lead], dims.product(x.shape[lead:])))
    dtype = UINT8 if b.result.dtype == BOOL else b.result.dtype
    return b.reshape(rows if rows.dtype == dtype else b.add(ops.Bitcast(dtype), rows), b.result.shape)


converts("_int_mm")(lambda b, x, y: b.add(ops.MatMul(), b.cast(x, INT32), b.cast(y, INT32)))
converts("_neg_view", "_neg_view_copy")(lambda b, x: b.apply("neg", x))
