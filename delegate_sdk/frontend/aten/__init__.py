"""Converters from ATen overloads to core ops. An overload with none is decomposed by PyTorch."""

from delegate_sdk.frontend.aten import indexing, layers, pointwise, quantized, reductions, rowwise, shapes  # noqa: F401
