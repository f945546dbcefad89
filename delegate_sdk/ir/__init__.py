"""The typed graph. Backends see this, and never torch."""

from delegate_sdk.ir.decline import Decline
from delegate_sdk.ir.dims import Dim, Expr, Shape, symbol
from delegate_sdk.ir.graph import Graph, Node, Source, Value
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.torch_tensors import from_torch
from delegate_sdk.ir.types import Array, DType, Quantization, TensorType

__all__ = [
    "Array",
    "DType",
    "Decline",
    "Dim",
    "Expr",
    "Graph",
    "Node",
    "Op",
    "Quantization",
    "Shape",
    "Source",
    "TensorType",
    "Value",
    "from_torch",
    "symbol",
]
