"""The quantization schemes, and the steps that apply one."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.caches import narrow_caches
from delegate_sdk.frontend.quantization.calibration import quantize_activations
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.dynamic import quantize_inputs
from delegate_sdk.frontend.quantization.included import IncludedLayers, checked_kinds, optional_layers
from delegate_sdk.frontend.quantization.layers import (
    fold_batch_norms,
    fold_computed_weights,
    layer_kind,
    skipper,
    spell_products_as_linear,
)
from delegate_sdk.frontend.quantization.quantizer import BETWEEN_LAYERS, StaticQuantizer
from delegate_sdk.frontend.quantization.text_weights import quantize_text_weights
from delegate_sdk.frontend.quantization.weights import Weights
from delegate_sdk.frontend.quantization.widening import widen
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.progress import stage


@dataclasses.dataclass(frozen=True)
class Scheme:
    activations: Literal["static", "dynamic", "grouped", "float"]  # grouped: the text schemes
    bits: int  # of a weight
    layers: tuple[str, ...]  # core ops
    dtype: str | None = None  # of static activations; None for the backend's favourite
    per_channel: bool = True
    group_size: int = 32
    needs: QuantizationNeeds = dataclasses.field(default_factory=QuantizationNeeds)
    include: tuple[str, ...] = ()  # more kinds of layer


_WEIGHTED = ("linear", "conv", "conv_transpose")
SCHEMES = {
    "static": Scheme("static", 8, _WEIGHTED),
    "static_uint8": Scheme("static", 8, _WEIGHTED, "uint8"),
    "dynamic": Scheme("dynamic", 8, ("linear",)),
    "8da4w": Scheme("dynamic", 4, ("linear",)),
    "weight_int8": Scheme("float", 8, ("linear", "take")),
    "weight_int4": Scheme("float", 4, ("linear", "take")),
    "text_int8": Scheme("grouped", 8, ("linear", "take"), include=("experts",)),
    "text_int4": Scheme("grouped", 4, ("linear", "take"), include=("experts",)),
}


def choose_scheme(
    name: str, needs: QuantizationNeeds, per_channel: bool | None, group_size: int, include: Sequence[str] = ()
) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise DelegateError(f"there is no scheme {name!r}; the schemes are {', '.join(SCHEMES)}")
    scheme = SCHEMES[name]
    if type(group_size) is not int or group_size < 1:
        raise DelegateError(f"group_size must be a positive integer, not {group_size!r}")
    if scheme.dtype and scheme.dtype not in needs.activation_dtypes:
        raise UnsupportedError(f"the backend takes no {scheme.dtype} activations; use scheme='static'")
    in_groups = scheme.bits == 4 or scheme.activations == "grouped"
    if in_groups and per_channel is False:
        raise DelegateError(
            f"the weights of {name} always have a scale for each group; use group_size, not per_channel"
        )
    if (per_channel or in_groups) and not needs.per_channel_weights:
        raise UnsupportedError(
            "the backend takes one scale for each weight; use static, dynamic or weight_int8, without per_channel"
        )
    return dataclasses.replace(
        scheme,
        dtype=scheme.dtype or needs.activation_dtypes[0],
        per_channel=needs.per_channel_weights if per_channel is None else per_channel,
        group_size=group_size,
        needs=needs,
        include=(*scheme.include, *checked_kinds(include)),
    )


def quantize_program(exported: Any, scheme: Scheme, calibration: Iterable[Any] | None, skip: Sequence[str]) -> Any:
    if not isinstance(exported, torch.export.ExportedProgram):
        raise DelegateError(
            f"quantize takes the result of torch.export.export(model, example_inputs), not {type(exported).__name__}"
        )
    static, text = scheme.activations == "static", scheme.activations == "grouped"
    is_calls = isinstance(calibration, Iterable) and not isinstance(calibration, torch.Tensor | str)
    if text and calibration is not None and not is_calls:
        raise DelegateError(
            f"calibration is a list of calls, as in [(input_ids, cache_position)], not {type(calibration).__name__}"
        )
    if static and not is_calls:
        raise DelegateError(
            "static quantization needs a list of typical calls, as in calibration=[(x1,), (x2,)]; "
            "scheme='dynamic' needs none"
        )
    with warnings.catch_warnings(), stage("Quantizing"):
        warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated tree types
        draft = Draft(exported)
        skipped = skipper(draft, skip)

        def wanted(node: Any, kind: str | None) -> bool:
            suits = not static or kind is None or scheme.needs.ops is None or kind in scheme.needs.ops
            return suits and not skipped(node)

        fold_computed_weights(draft)
        spell_products_as_linear(draft)
        if static:
            fold_batch_norms(draft)
        kinds = ((node, layer_kind(draft, node)) for node in draft.graph.nodes)
        layers = {node: kind for node, kind in kinds if kind and kind in scheme.layers and wanted(node, kind)}
        optional = optional_layers(draft, scheme.include)
        optional = {node: kind for node, kind in optional.items() if node not in layers and not skipped(node)}
        included = {node: kind for node, kind in optional.items() if kind in scheme.include}
        if not layers and not included:
            raise UnsupportedError(_why_nothing(scheme, sorted({*optional.values()})))
        tables = dict.fromkeys((node for node, kind in included.items() if kind == "embedding"), "take")
        weights = Weights(draft, scheme.bits, scheme.per_channel, scheme.group_size)
        others = IncludedLayers(draft, weights, rounds_inputs=scheme.activations in ("dynamic", "grouped"))
        for node in [node for node in included if node not in tables]:
            others.quantize(node, included[node])
        casts = widen(
            draft, layers | tables, lambda node: static and op_name(node) in BETWEEN_LAYERS and not skipped(node)
        )
        if text:
            quantize_text_weights(draft, layers, scheme.bits, scheme.group_size, calibration)
            quantize_inputs(draft, [layer for layer, kind in layers.items() if kind == "linear"], scheme.group_size)
            narrow_caches(draft, skipped)
            return draft.finish()
        for layer, kind in (layers | tables).items():
            weights.quantize(layer, kind)
        if scheme.activations == "dynamic":
            quantize_inputs(draft, layers, None)
        elif static and layers:
            assert calibration is not None and scheme.dtype is not None
            names = {layer.name for layer in layers}
            quantizer = StaticQuantizer(names, casts, wanted, scheme.dtype, scheme.needs.symmetric_activations)
            quantize_activations(draft, quantizer, calibration)
        return draft.finish()


def _why_nothing(scheme: Scheme, optional: list[str]) -> str:
    taken = ", ".join(dict.fromkeys((*(kind.replace("take", "embedding") for kind in scheme.layers), *scheme.include)))
    way_out = f"give include={optional}" if optional else "choose another scheme"
    return (
        f"there is nothing to quantize: this scheme takes {taken} layers with float32, float16 or bfloat16 "
        f"weights, unless they are skipped; {way_out}, or lower the model as it is"
    )
