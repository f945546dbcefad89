"""The part of `delegate lower` that quantizes."""

import argparse
import math
from collections.abc import Collection, Iterable
from typing import Any

import delegate_sdk
from delegate_sdk.cli import flags
from delegate_sdk.errors import DelegateError
from delegate_sdk.quantization_report import QuantizationReport
from delegate_sdk.tools.files import split_name

_SCHEMES = (
    *("static", "static_uint8", "static_int16", "dynamic", "8da4w"),
    *("weight_int8", "weight_int4", "text_int8", "text_int4"),
)
_KINDS = ("embedding", "embedding_bag", "recurrent", "experts")
_FLAGS = (
    *("calibration", "calibration_text", "skip", "include", "group_size", "per_tensor"),
    *("precision", "min_snr", "integer_io"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("quantization").add_argument
    add("--quantize", choices=_SCHEMES, metavar="SCHEME", help=f"one of {', '.join(_SCHEMES)}")
    add("--calibration", nargs="+", action="extend", metavar="[METHOD=]FILE", help=".npy or .npz files of samples")
    add("--skip", action="append", metavar="LAYER", help="a layer to keep in float; * matches anything; repeatable")
    kinds = f"a kind of layer to quantize besides the scheme's own: {', '.join(_KINDS)}; repeatable"
    add("--include", action="append", choices=_KINDS, metavar="KIND", help=kinds)
    add("--group-size", type=flags.positive, metavar="N", help="columns for each scale, in the 4-bit and text schemes")
    add("--per-tensor", action="store_true", default=None, help="one scale for each 8-bit weight")
    precision = "a layer's own precision, as head=int16 or head=float; repeatable"
    add("--precision", type=_precision, action="append", metavar="LAYER=DTYPE", help=precision)
    snr = "raise layers' precision until the outputs have this signal-to-noise ratio on the calibration"
    add("--min-snr", type=_decibels, metavar="DECIBELS", help=snr)
    add("--integer-io", action="store_true", default=None, help="take and give quantized values in place of floats")


def _precision(given: str) -> tuple[str, str]:
    layer, _, dtype = given.rpartition("=")
    if not layer or not dtype:
        raise argparse.ArgumentTypeError(f"{given!r} is not LAYER=DTYPE, as in head=int16")
    return layer, dtype


def _decibels(given: str) -> float:
    try:
        if math.isfinite(float(given)):
            return float(given)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{given!r} is not a number of decibels, such as 30")


def check(arguments: argparse.Namespace) -> None:
    given = [flag for flag in _FLAGS if getattr(arguments, flag) is not None]
    if given and not arguments.quantize:
        raise DelegateError(f"--{given[0].replace('_', '-')} has no effect without --quantize; add it")
    if arguments.integer_io and not arguments.quantize.startswith("static"):
        raise DelegateError(f"--integer-io needs fixed scales, which {arguments.quantize} lacks; use a static scheme")


def needs_calibration(arguments: argparse.Namespace) -> str | None:
    """What does, if anything."""
    if (arguments.quantize or "").startswith("static"):
        return "static quantization"
    return None if arguments.min_snr is None else "--min-snr"


def calibration_files(arguments: argparse.Namespace, methods: Collection[str]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {name: [] for name in methods}
    for name, path in map(split_name, arguments.calibration or ()):
        if name and name not in methods:
            raise DelegateError(f"there is calibration for {name}, but the methods are {', '.join(methods)}")
        for method in [name] if name else methods:
            files[method].append(path)
    if (what := needs_calibration(arguments)) and (lacking := [name for name in methods if not files[name]]):
        raise DelegateError(f"{what} needs typical inputs of {lacking[0]}; give them with --calibration")
    return files


def quantize(
    arguments: argparse.Namespace, exported: Any, calls: Iterable[Any] | None
) -> tuple[Any, QuantizationReport]:
    reports: list[QuantizationReport] = []
    quantized = delegate_sdk.quantize(
        exported,
        arguments.quantize,
        calls,
        backend=next(iter(arguments.backend), None),
        skip=arguments.skip or (),
        include=arguments.include or (),
        per_channel=False if arguments.per_tensor else None,
        precision=dict(arguments.precision or ()),
        min_snr=arguments.min_snr,
        integer_io=bool(arguments.integer_io),
        report=reports.append,
        **({"group_size": arguments.group_size} if arguments.group_size else {}),
    )
    return quantized, reports[0]


def as_data(report: QuantizationReport) -> dict[str, Any]:
    return report._asdict() | {"left": [layer._asdict() for layer in report.left]}
