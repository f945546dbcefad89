"""Converters from ATen overloads to core ops. An overload with none is decomposed by PyTorch."""

from delegate_sdk.frontend.aten import (  # noqa: F401
    bits,
    creation,
    draws,
    experts,
    fourier,
    indexing,
    layers,
    norms,
    ordering,
    pointwise,
    quantized,
    recurrent,
    reductions,
    routines,
    rowwise,
    scatters,
    selections,
    shapes,
    slices,
)
