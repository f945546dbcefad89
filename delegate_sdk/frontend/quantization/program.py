"""The steps from an exported program to a quantized one."""

import contextlib
import itertools
import math
import numbers
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from delegate_sdk.errors import DelegateError
from delegate_sdk.frontend.quantization.calibration import Calls
from delegate_sdk.frontend.quantization.census import NO_WEIGHTS, Census, large
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.fidelity import Attempt, Recipe, reach, signal_to_noise
from delegate_sdk.frontend.quantization.layers import fold_batch_norms, fold_computed_weights, spell_products_as_linear
from delegate_sdk.frontend.quantization.names import layer_name
from delegate_sdk.frontend.quantization.schemes import Scheme
from delegate_sdk.frontend.quantization.selection import SKIPPED, Selection
from delegate_sdk.frontend.quantization.static.edges import expose_codes
from delegate_sdk.frontend.quantization.static.recipe import StaticRecipe
from delegate_sdk.frontend.quantization.weight_recipe import WeightRecipe
from delegate_sdk.progress import is_watched, stage
from delegate_sdk.quantization_report import FloatLayer, QuantizationReport

_RAISED = "min_snr raised it"
_CHECKED, _RUINED_DB = 4, 10  # the calls on which a result is always measured, and the least that passes unremarked
_USER = 4  # the stack level of `quantize`'s caller


def quantize_program(
    exported: Any,
    scheme: Scheme,
    calibration: Iterable[Any] | None,
    skip: Sequence[str],
    min_snr: float | None,
    report: Callable[[QuantizationReport], object] | None,
) -> Any:
    if not isinstance(exported, torch.export.ExportedProgram):
        raise DelegateError(
            f"quantize takes the result of torch.export.export(model, example_inputs), not {type(exported).__name__}"
        )
    calibration = _checked_calibration(scheme, calibration, min_snr, report is not None)
    report = report or (_show if is_watched() else None)
    with warnings.catch_warnings(), contextlib.ExitStack() as files, torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated tree types
        with stage("Finding the layers"):
            draft = Draft(exported)
            fold_computed_weights(draft)
            spell_products_as_linear(draft)
            if scheme.activations == "static":
                fold_batch_norms(draft)
        calls = None
        if calibration is not None:
            calls = Calls(draft, calibration, files.enter_context(tempfile.TemporaryFile()))
        selection = Selection(draft, scheme, skip)
        recipe: Recipe = WeightRecipe(draft, scheme, selection, calls)
        if calls and scheme.activations == "static":
            recipe = StaticRecipe(draft.copy(), scheme, selection, calls)
        if calls and min_snr is not None:
            result = reach(draft, recipe, calls, scheme.ladder, min_snr)
        else:
            with stage("Quantizing") if scheme.activations != "static" else contextlib.nullcontext():
                built = recipe.build({})
            checked = calls and (calls.shown("Measuring the error") if report else itertools.islice(calls, _CHECKED))
            is_measured = report or scheme.activations == "static"
            result = Attempt(built, {}, signal_to_noise(draft, built, checked) if checked and is_measured else [])
        names = {node.name: layer_name(node) for node in draft.graph.nodes if node.name in result.raised}
        census = Census(result.draft)
        left = census.left(selection.left | dict.fromkeys(result.raised, _RAISED))
        if scheme.integer_io:
            expose_codes(result.draft)
        program = result.draft.finish()
    raised = {names[name]: level for name, level in result.raised.items()}
    if report:
        report(QuantizationReport(scheme.name, census.weights, census.arithmetic, large(left), raised, (*result.snr,)))
    _warn_if_most_is_left(left)
    if min_snr is not None and result.worst < min_snr:
        _warn_of_shortfall(scheme, min_snr, result, set(selection.others.values()))
    elif min_snr is None and result.snr and result.worst < _RUINED_DB:
        text = f"an output has only {result.worst:.1f} dB of signal to noise on the calibration"
        warnings.warn(f"{text}; min_snr= raises the precision of the layers at fault", stacklevel=_USER - 1)
    return program


def _checked_calibration(scheme: Scheme, calibration: Any, min_snr: float | None, reports: bool) -> Any:
    """None if it is of no use."""
    if min_snr is not None and (not isinstance(min_snr, numbers.Real) or not math.isfinite(min_snr)):
        raise DelegateError(f"min_snr is a number of decibels, as in min_snr=30, not {min_snr!r}")
    is_calls = isinstance(calibration, Iterable) and not isinstance(calibration, torch.Tensor | str)
    if scheme.activations == "static" and not is_calls:
        raise DelegateError(
            "static quantization needs a list of typical calls, as in calibration=[(x1,), (x2,)]; "
            "scheme='dynamic' needs none"
        )
    if min_snr is not None and not is_calls:
        raise DelegateError("min_snr is measured on a list of typical calls; give it as in calibration=[(x1,), (x2,)]")
    if scheme.activations == "grouped" and calibration is not None and not is_calls:
        raise DelegateError(
            f"calibration is a list of calls, as in [(input_ids, cache_position)], not {type(calibration).__name__}"
        )
    is_used = scheme.activations in ("static", "grouped") or min_snr is not None or reports
    return calibration if is_calls and is_used else None


def _show(report: QuantizationReport) -> None:
    print(report, file=sys.stderr)


def _warn_if_most_is_left(left: Sequence[FloatLayer]) -> None:
    """What the user asked for does not count, nor does attention."""
    unasked = [layer for layer in left if layer.reason not in (SKIPPED, NO_WEIGHTS)]
    for what in ("weights", "arithmetic"):
        if (share := sum(getattr(layer, what) for layer in unasked)) > 0.5:
            largest = max(unasked, key=lambda layer: getattr(layer, what))
            text = f"quantize left {share:.0%} of the {what} in float, above all in {largest.name}: {largest.reason}"
            return warnings.warn(text, stacklevel=_USER)


def _warn_of_shortfall(scheme: Scheme, wanted: float, result: Attempt, included: set[str]) -> None:
    tried = f"with every layer in {scheme.ladder[-1]}" if result.raised else f"in {scheme.precision}"
    way_out = (
        "ask for less" if scheme.has_floats else "the backend takes nothing wider, but `skip` leaves layers in float"
    )
    if included and scheme.activations == "static":
        way_out += f". It does not raise {' or '.join(sorted(included))} layers; `skip` leaves those in float"
    warnings.warn(
        f"min_snr={wanted:g} was not reached: the outputs have {result.worst:.1f} dB {tried}; {way_out}",
        stacklevel=_USER,
    )
