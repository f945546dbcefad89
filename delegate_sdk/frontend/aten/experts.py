"""Grouped matrix products."""

from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Value


# While it is traced, transformers calls the second in place of the first for any dtype but bfloat16.
@converts("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(b: Builder, left: Value, right: Value, ends: Value | None, bias: Any = None, *_: Any) -> Value:
    if bias is not None:
        raise Refusal("PyTorch gives a grouped product's bias no meaning yet; add it to the result instead")
    left, right = (b.cast(x, b.result.dtype) for x in (left, right))
    if ends is None:
        return b.add(ops.MatMul(), left, right)
    if left.type.rank == 3:  # the groups are of the columns
        return b.permute(b.add(ops.ExpertLinear(), b.permute(right, (1, 0)), left, ends), (1, 0))
    if right.type.rank == 3:
        return b.add(ops.ExpertLinear(), left, b.permute(right, (0, 2, 1)), ends)
    return b.add(ops.SegmentMatMul(), left, right, ends)
