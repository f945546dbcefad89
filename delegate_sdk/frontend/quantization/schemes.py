"""The quantization schemes, and the steps that apply one."""

import dataclasses
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from delegate_sdk.errors import DelegateError, UnsupportedError
from delegate_sdk.frontend.quantization.calibration import quantize_activations
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.layers import (
    fold_batch_norms,
    fold_computed_weights,
    layer_kind,
    skipper,
    spell_products_as_linear,
)
from delegate_sdk.frontend.quantization.quantizer import StaticQuantizer
from delegate_sdk.frontend.quantization.weights import Weights
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.progress import stage


@dataclasses.dataclass(frozen=True)
class Scheme:
    activations: Literal["static", "dynamic", "float"]
    bits: int  # of a weight
    layers: tuple[str, ...]  # core ops
    dtype: str | None = None  # of static activations; None for the backend's favourite
    per_channel: bool = True
    group_size: int = 32
    needs: QuantizationNeeds = dataclasses.field(default_factory=QuantizationNeeds)


_WEIGHTED = ("linear", "conv", "conv_transpose")
SCHEMES = {
    "static": Scheme("static", 8, _WEIGHTED),
    "static_uint8": Scheme("static", 8, _WEIGHTED, "uint8"),
    "dynamic": Scheme("dynamic", 8, ("linear",)),
    "8da4w": Scheme("dynamic", 4, ("linear",)),
    "weight_int8": Scheme("float", 8, ("linear", "take")),
    "weight_int4": Scheme("float", 4, ("linear", "take")),
}


def choose_scheme(name: str, needs: QuantizationNeeds, per_channel: bool | None, group_size: int) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise DelegateError(f"there is no scheme {name!r}; the schemes are {', '.join(SCHEMES)}")
    scheme = SCHEMES[name]
    if type(group_size) is not int or group_size < 1:
        raise DelegateError(f"group_size must be a positive integer, not {group_size!r}")
    if scheme.dtype and scheme.dtype not in needs.activation_dtypes:
        raise UnsupportedError(f"the backend takes no {scheme.dtype} activations; use scheme='static'")
    if scheme.bits == 4 and per_channel is False:
        raise DelegateError("4-bit weights always have a scale for each group; use group_size, not per_channel")
    if (per_channel or scheme.bits == 4) and not needs.per_channel_weights:
        raise UnsupportedError("the backend takes one scale for each weight; use an 8-bit scheme, without per_channel")
    return dataclasses.replace(
        scheme,
        dtype=scheme.dtype or needs.activation_dtypes[0],
        per_channel=needs.per_channel_weights if per_channel is None else per_channel,
        group_size=group_size,
        needs=needs,
    )


def quantize_program(exported: Any, scheme: Scheme, calibration: Iterable[Any] | None, skip: Sequence[str]) -> Any:
    if not isinstance(exported, torch.export.ExportedProgram):
        raise DelegateError(
            f"quantize takes the result of torch.export.export(model, example_inputs), not {type(exported).__name__}"
        )
    static = scheme.activations == "static"
    if static and (not isinstance(calibration, Iterable) or isinstance(calibration, torch.Tensor)):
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
        if not layers:
            taken = ", ".join(scheme.layers).replace("take", "embedding")
            raise UnsupportedError(
                f"there is nothing to quantize: this scheme takes {taken} layers with float32 weights, "
                "unless they are skipped; choose another scheme, or lower the model as it is"
            )
        weights = Weights(draft, scheme.bits, scheme.per_channel, scheme.group_size)
        for layer, kind in layers.items():
            weights.quantize(layer, kind)
        if scheme.activations == "dynamic":
            _quantize_each_token(draft, layers)
        elif static:
            assert calibration is not None and scheme.dtype is not None
            names = {layer.name for layer in layers}
            quantizer = StaticQuantizer(names, wanted, scheme.dtype, scheme.needs.symmetric_activations)
            quantize_activations(draft, quantizer, calibration)
        return draft.finish()


def _quantize_each_token(draft: Draft, layers: Iterable[Any]) -> None:
    """One scale for each row, so that a row's result does not depend on the others in its batch."""
    torchao, rounded = torch.ops.torchao, {}
    for layer in layers:
        x = layer.args[0]
        if any(isinstance(size, int) and size == 0 for size in x.meta["val"].shape):
            continue  # nothing to round, and torchao fails on it
        if (width := int(layer.args[1].meta["val"].shape[1])) == 1:
            continue  # a scale for each number would lose nothing, and torchao takes such a block for the whole tensor
        if x not in rounded:
            block = [*[1] * (x.meta["val"].ndim - 1), width]
            limits = (torch.int8, -128, 127)
            chosen = draft.call(layer, torchao.choose_qparams_affine.default, x, "ASYMMETRIC", block, *limits)
            parameters = [draft.call(layer, operator.getitem, chosen, index) for index in (0, 1)]
            codes = draft.call(layer, torchao.quantize_affine.default, x, block, *parameters, *limits)
            rounded[x] = draft.call(layer, torchao.dequantize_affine.default, codes, block, *parameters, *limits)
        layer.update_arg(0, rounded[x])
