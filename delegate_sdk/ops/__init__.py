"""The core ops. Each is defined once: attributes, type rule, numpy meaning and, if it is big, expansion.

`OPS` maps every op's name to its class, including those that are rows of a table, such as "relu" and "sum".
"""

import importlib
from typing import TYPE_CHECKING, Any

from delegate_sdk.ops import registry as _registry
from delegate_sdk.ops.elementwise import Clamp, Convert, Elu, LeakyRelu, Where, elementwise
from delegate_sdk.ops.fused import Fused, fuse, interpreter

if TYPE_CHECKING:
    from delegate_sdk.ops import rowwise
    from delegate_sdk.ops.attention import Attention
    from delegate_sdk.ops.bags import EmbeddingBag
    from delegate_sdk.ops.conv import Conv, ConvTranspose
    from delegate_sdk.ops.creation import Arange, Size
    from delegate_sdk.ops.experts import ExpertLinear, SegmentMatMul
    from delegate_sdk.ops.fourier import Fft
    from delegate_sdk.ops.grouped_attention import GroupedAttention
    from delegate_sdk.ops.indexing import Gather, Index, IndexPut, Put, Scatter, Take
    from delegate_sdk.ops.linear import DynamicLinear, GroupedLinear, Linear, MatMul, MixedLinear, Weighted
    from delegate_sdk.ops.movement import Bitcast, Concat, Expand, Pad, Permute, Reshape, Slice, SliceUpdate
    from delegate_sdk.ops.norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
    from delegate_sdk.ops.ordering import Sort
    from delegate_sdk.ops.pooling import AdaptiveAvgPool, AvgPool, MaxPool, Resize
    from delegate_sdk.ops.quantization import (
        ChooseQParams,
        Dequantize,
        DequantizeDynamic,
        Quantize,
        QuantizeDynamic,
        Reinterpret,
        Rescale,
    )
    from delegate_sdk.ops.random import Random
    from delegate_sdk.ops.recurrent import Gru, Lstm, Recurrent, Rnn
    from delegate_sdk.ops.reduction import CumSum, LogSoftmax, Softmax, reduce
    from delegate_sdk.ops.registry import OPS
    from delegate_sdk.ops.routine import Routine
else:

    def __getattr__(name: str) -> Any:
        """Imports an op's module when it is first named, since a session pays for each before its first result."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "rowwise":
            return importlib.import_module(f"{__name__}.rowwise")
        if name == "OPS":
            found = _registry.every_op()
        else:
            found = next(getattr(module, name) for module in _registry.modules() if hasattr(module, name))
        return globals().setdefault(name, found)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "OPS",
    "AdaptiveAvgPool",
    "Arange",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Bitcast",
    "ChooseQParams",
    "Clamp",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Convert",
    "CumSum",
    "Dequantize",
    "DequantizeDynamic",
    "DynamicLinear",
    "Elu",
    "EmbeddingBag",
    "Expand",
    "ExpertLinear",
    "Fft",
    "Fused",
    "Gather",
    "GroupNorm",
    "GroupedAttention",
    "GroupedLinear",
    "Gru",
    "Index",
    "IndexPut",
    "LayerNorm",
    "LeakyRelu",
    "Linear",
    "LogSoftmax",
    "Lstm",
    "MatMul",
    "MaxPool",
    "MixedLinear",
    "Pad",
    "Permute",
    "Put",
    "Quantize",
    "QuantizeDynamic",
    "Random",
    "Recurrent",
    "Reinterpret",
    "Rescale",
    "Reshape",
    "Resize",
    "RmsNorm",
    "Rnn",
    "Routine",
    "Scatter",
    "SegmentMatMul",
    "Size",
    "Slice",
    "SliceUpdate",
    "Softmax",
    "Sort",
    "Take",
    "Weighted",
    "Where",
    "elementwise",
    "fuse",
    "interpreter",
    "reduce",
    "rowwise",
]
