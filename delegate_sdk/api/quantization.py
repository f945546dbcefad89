"""`quantize`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from delegate_sdk.api import require_torch
from delegate_sdk.errors import DelegateError
from delegate_sdk.quantization_report import QuantizationReport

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
    precision: Mapping[str, str] | None = None,
    min_snr: float | None = None,
    integer_io: bool = False,
    report: Callable[[QuantizationReport], object] | None = None,
) -> ExportedProgram:
    """A quantized copy of `exported`, with the same inputs, dynamic shapes and state.

    `scheme` is "static", "static_uint8", "static_int16", "dynamic", "8da4w", "weight_int8", "weight_int4", or for
    language models "text_int8" or "text_int4". The static ones need `calibration`, and the text ones are more accurate
    with it: typical calls, each a tuple of arguments, a dict of keywords, or an (args, kwargs) pair.
    `backend`, given as to `lower`, makes the result suit its integer kernels. `skip` names layers that stay in
    float, as `named_modules()` does; `*` matches anything. `per_channel=False` gives 8-bit weights one scale
    each. 4-bit weights, and the text schemes' weights and activations, have a scale for every `group_size` columns,
    or for each row that it does not divide. In a 16-bit model, the quantized layers compute in float32.
    `include` adds kinds of layer to those that the scheme takes: "embedding", "embedding_bag", "recurrent" (LSTM, GRU
    and RNN, and their cells) and "experts" (grouped matrix products). Their weights get the scheme's bits.

    `precision` maps layer names to "float", or to a dtype: that of activations in a static scheme ("int16"), and else
    that of weights ("int8"). `min_snr` raises the precision of as few layers as it can, until each float output has
    that many decibels of signal to noise on the calibration; it warns if it falls short. With `integer_io`, a static
    scheme's program takes and returns codes in place of floats. `report` is called with a QuantizationReport, as in
    `report=print`; without it, only a terminal is told.
    """
    require_torch("quantizing", "torchao")
    if report is not None and not callable(report):
        raise DelegateError(f"report must be a function, as in report=print, not {report!r}")
    from delegate_sdk.frontend.quantization.registration import register_ops
    from delegate_sdk.hooks.plugins import find_plugin

    register_ops()
    from delegate_sdk.frontend.quantization.program import quantize_program
    from delegate_sdk.frontend.quantization.schemes import ANY_BACKEND, choose_scheme

    needs = ANY_BACKEND if backend is None else find_plugin(backend).backend.quantization
    chosen = choose_scheme(scheme, needs, per_channel, group_size, include, precision, integer_io)
    return quantize_program(exported, chosen, calibration, skip, min_snr, report)
