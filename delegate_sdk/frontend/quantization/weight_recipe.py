"""The schemes whose activations are float, or get their scales at run time."""

from collections.abc import Mapping

from delegate_sdk.frontend.quantization.caches import narrow_caches
from delegate_sdk.frontend.quantization.calibration import Calls
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.dynamic import quantize_inputs
from delegate_sdk.frontend.quantization.included import IncludedLayers
from delegate_sdk.frontend.quantization.schemes import BITS, FLOAT, Scheme
from delegate_sdk.frontend.quantization.selection import Selection
from delegate_sdk.frontend.quantization.text_weights import quantize_text_weights
from delegate_sdk.frontend.quantization.weights import Weights
from delegate_sdk.frontend.quantization.widening import widen


class WeightRecipe:
    def __init__(self, draft: Draft, scheme: Scheme, selection: Selection, calls: Calls | None) -> None:
        self._draft, self._scheme, self._selection, self._calls = draft, scheme, selection, calls
        self.layers = [*selection.layers, *selection.others]

    def build(self, raised: Mapping[str, str], quick: bool = False) -> Draft:
        """`raised` overrides the precision of layers. A `quick` result has plain rounding."""
        draft, scheme, selection = self._draft.copy(), self._scheme, self._selection
        nodes = [node for node in draft.graph.nodes if node.name in selection.layers or node.name in selection.others]
        precisions = {node: raised.get(node.name) or selection.precision(node) or scheme.precision for node in nodes}
        bits = {node: BITS[precision] for node, precision in precisions.items() if precision != FLOAT}
        weights = {n: Weights(draft, n, scheme.per_channel, scheme.group_size) for n in set(bits.values())}
        layers = {node: selection.layers[node.name] for node in bits if node.name in selection.layers}
        for node in [node for node in bits if node not in layers]:
            others = IncludedLayers(draft, weights[bits[node]], rounds_inputs=scheme.activations != "float")
            others.quantize(node, selection.others[node.name])
        widen(draft, {node.name for node in layers})
        is_text = scheme.activations == "grouped"
        if is_text:
            quantize_text_weights(draft, layers, bits, scheme.group_size, None if quick else self._calls)
        else:
            for layer, kind in layers.items():
                weights[bits[layer]].quantize(layer, kind)
        if scheme.activations != "float":
            linear = [layer for layer, kind in layers.items() if kind == "linear"]
            quantize_inputs(draft, linear, scheme.group_size if is_text else None)
        if is_text:
            narrow_caches(draft, selection.skipped)
        return draft
