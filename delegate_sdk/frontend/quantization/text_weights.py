"""The weights of the text schemes: how many bits each gets, and which inputs guide its rounding."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.calibration import Calls
from delegate_sdk.frontend.quantization.compensation import round_compensating
from delegate_sdk.frontend.quantization.draft import CASTS, Draft
from delegate_sdk.frontend.quantization.layers import arguments, layer_kind
from delegate_sdk.frontend.quantization.moments import second_moments
from delegate_sdk.frontend.quantization.rounding import group_width, nearest_codes, search_scales
from delegate_sdk.frontend.quantization.weights import check_finite, replace_weight, stored_in_groups, weight_of


@dataclasses.dataclass(eq=False)
class _Weight:
    tensor: Any
    bits: int
    group: int
    layers: list[Any] = dataclasses.field(default_factory=list)
    inputs: set[Any] = dataclasses.field(default_factory=set)  # of its linear layers


def quantize_text_weights(
    draft: Draft, layers: Mapping[Any, str], bits: Mapping[Any, int], group_size: int, calibration: Calls | None
) -> None:
    heads, other_tables = _sensitive_layers(draft)
    weights: dict[Any, _Weight] = {}
    for layer, kind in layers.items():
        tensor, key = weight_of(draft, layer)
        if key not in weights:
            check_finite(tensor, layer)
            weights[key] = _Weight(tensor, bits[layer], group_width(tensor.shape[1], group_size))
        weight = weights[key]
        weight.layers.append(layer)
        if layer in heads or layer in other_tables or bits[layer] == 8:
            weight.bits = 8
        if kind == "linear":
            weight.inputs.add(_all_tokens(layer.args[0]) if layer in heads else layer.args[0])
    rounded = {} if calibration is None else _compensated(draft, weights.values(), calibration)
    for weight in weights.values():
        if weight not in rounded:
            scales = search_scales(weight.tensor, weight.bits, weight.group)
            rounded[weight] = nearest_codes(weight.tensor, scales, weight.bits), scales
        codes, scales = rounded[weight]
        dequantize = stored_in_groups(draft, codes, scales, weight.bits)
        for layer in weight.layers:
            replace_weight(draft, layer, dequantize)


def _sensitive_layers(draft: Draft) -> tuple[set[Any], set[Any]]:
    """The heads, whose errors go straight into the logits; and the tables, as of positions, that are no vocabulary.

    A head is a linear layer that feeds no other, with an output for each row of some embedding.
    """
    tables, last, feeding = {}, {}, set()
    for node in reversed(draft.graph.nodes):
        kind = layer_kind(draft, node)
        if kind == "take":
            tables[node] = len(weight_of(draft, node)[0])
        elif kind == "linear" and node not in feeding:
            last[node] = len(weight_of(draft, node)[0])
        if kind == "linear" or node in feeding:
            feeding.update(node.all_input_nodes)
    heads = {node for node, rows in last.items() if rows in tables.values()}
    return heads, {node for node, rows in tables.items() if rows not in last.values()}


def _all_tokens(x: Any) -> Any:
    """A head often gets the last token only. The others, from which that was cut, are as typical."""
    while x.target in CASTS or op_name(x) in ("slice", "select", "alias"):
        rank = x.args[0].meta["val"].ndim
        if arguments(x).get("dim") in (-1, rank - 1):
            break
        x = x.args[0]
    return x


def _compensated(draft: Draft, weights: Iterable[_Weight], calibration: Calls) -> dict[_Weight, Any]:
    """Codes and scales of the weights whose layers get anything but zeros."""
    readers: dict[Any, list[_Weight]] = {}
    for weight in weights:
        for x in weight.inputs:
            readers.setdefault(x, []).append(weight)
    rounded, seen = {}, set()
    partial: dict[_Weight, tuple[Any, int]] = {}  # of weights that several layers share
    for x, moments, count in second_moments(draft, readers, calibration):
        seen.add(x)
        for weight in readers[x]:
            earlier, rows = partial.pop(weight, (0, 0))
            total, rows = earlier + moments, rows + count
            if not weight.inputs <= seen:
                partial[weight] = total, rows
            elif total.any():
                rounded[weight] = round_compensating(weight.tensor, weight.bits, weight.group, total, rows)
    return rounded
