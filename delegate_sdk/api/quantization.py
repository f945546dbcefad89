"""`quantize`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from delegate_sdk.api import require_torch
from delegate_sdk.hooks import QuantizationNeeds

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def quantize(
    exported: ExportedProgram,
    scheme: str = "static",
    calibration: Iterable[Any] | None = None,
    *,
    backend: object = None,
    skip: Sequence[str] = (),
    per_channel: bool | None = None,
    group_size: int = 32,
    include: Sequence[str] = (),
) -> ExportedProgram:
    """A quantized copy of `exported`, with the same inputs, dynamic shapes and state.

    `scheme` is "static", "static_uint8", "dynamic", "8da4w", "weight_int8", "weight_int4", or for language models
    "text_int8" or "text_int4". The static ones need `calibration`, and the text ones are more accurate with it:
    typical calls, each a tuple of arguments, a dict of keywords, or an (args, kwargs) pair.
    `backend`, given as to `lower`, makes the result suit its integer kernels. `skip` names layers that stay in
    float, as `named_modules()` does; `*` matches anything. `per_channel=False` gives 8-bit weights one scale
    each. 4-bit weights, and the text schemes' weights and activations, have a scale for every `group_size` columns,
    or for each row that it does not divide. In a 16-bit model, the quantized layers compute in float32.
    `include` adds kinds of layer to those that the scheme takes: "embedding", "embedding_bag", "recurrent" (LSTM, GRU
    and RNN, and their cells) and "experts" (grouped matrix products). Their weights get the scheme's bits.
    """
    require_torch("quantizing", "torchao")
    from delegate_sdk.frontend.quantization.registration import register_ops
    from delegate_sdk.hooks.plugins import find_plugin

    register_ops()
    from delegate_sdk.frontend.quantization.schemes import choose_scheme, quantize_program

    needs = QuantizationNeeds() if backend is None else find_plugin(backend).backend.quantization
    chosen = choose_scheme(scheme, needs, per_channel, group_size, include)
    return quantize_program(exported, chosen, calibration, skip)
