"""The static schemes from start to end: place the integer ops, equalize, observe, round, and correct."""

import collections
from collections.abc import Mapping
from typing import Any

from delegate_sdk.frontend.quantization.calibration import Calls
from delegate_sdk.frontend.quantization.core_ops import core_ops
from delegate_sdk.frontend.quantization.draft import CASTS, HALVES, Draft, dtype_of
from delegate_sdk.frontend.quantization.included import IncludedLayers
from delegate_sdk.frontend.quantization.layers import arguments
from delegate_sdk.frontend.quantization.schemes import FLOAT, Scheme
from delegate_sdk.frontend.quantization.selection import Selection
from delegate_sdk.frontend.quantization.static import ranges
from delegate_sdk.frontend.quantization.static.channels import Channels
from delegate_sdk.frontend.quantization.static.edges import edge_values, widen_edges
from delegate_sdk.frontend.quantization.static.equalization import equalize
from delegate_sdk.frontend.quantization.static.grids import Grid, Grids
from delegate_sdk.frontend.quantization.static.layer_inputs import LayerInputs
from delegate_sdk.frontend.quantization.static.measuring import observe, survey
from delegate_sdk.frontend.quantization.static.scalars import spell_numbers_as_tensors
from delegate_sdk.frontend.quantization.static.steps import WEIGHTED, Placement, Step
from delegate_sdk.frontend.quantization.weights import Weights, check_finite, replace_weight, weight_of
from delegate_sdk.frontend.quantization.widening import widen
from delegate_sdk.passes.qdq import CLAMPS
from delegate_sdk.progress import counted

_BIAS_BITS = {1: 30, 2: 38}  # by the bytes of an activation: half the range of 32 and of 40 bits


class StaticRecipe:
    """Prepares the draft once. `build` then gives a quantized copy for any choice of precisions."""

    def __init__(self, draft: Draft, scheme: Scheme, selection: Selection, calls: Calls) -> None:
        self._draft, self._scheme, self._selection, self._calls = draft, scheme, selection, calls
        others = IncludedLayers(draft, self._weights(draft), rounds_inputs=False)
        for node in [node for node in draft.graph.nodes if node.name in selection.others]:
            others.quantize(node, selection.others[node.name])
        self._widen()
        if scheme.needs.ops is not None:
            spell_numbers_as_tensors(draft, scheme.needs.ops)
        self._placement = Placement(scheme.needs, core_ops(draft), selection.layers, selection.skipped)
        selection.require_work(self._placement.steps(draft))
        self.layers = list(selection.layers)
        editable = self._editable()
        self._equalize(editable)
        self._histograms, inputs = observe(
            draft, calls, self._rounded_values(), [x for x in editable if selection.layers[x.name] != "conv_transpose"]
        )
        fitted = counted("Rounding weights", sorted(inputs), len(inputs))
        self._fitted = {layer.name: self._fit(layer, inputs.pop(layer)) for layer in fitted}

    def _weights(self, draft: Draft) -> Weights:
        scheme = self._scheme
        return Weights(draft, 8, scheme.per_channel, scheme.group_size, scheme.needs.power_of_two_scales)

    def _widen(self) -> None:
        draft, selection = self._draft, self._selection
        casts = widen_edges(draft) if self._scheme.integer_io else {}
        if casts or any(dtype_of(node) in HALVES for node in draft.graph.nodes):
            placement = Placement(self._scheme.needs, core_ops(draft), selection.layers, selection.skipped)

            def follows(node: Any, after_wide: bool) -> bool:
                op, listed = placement.op(node), self._scheme.needs.ops is not None
                return (op in CLAMPS or placement.takes(op)) and not selection.skipped(node) and (after_wide or listed)

            widen(draft, selection.layers, follows, casts)

    def _editable(self) -> set[Any]:
        """The layers whose weight and bias may change. A weight that is shared would be stored twice."""
        draft, kinds = self._draft, self._selection.layers
        layers = [node for node in draft.graph.nodes if node.name in kinds]
        for layer in layers:
            check_finite(weight_of(draft, layer)[0], layer)
        uses = collections.Counter(weight_of(draft, layer)[1] for layer in layers)
        own = [layer for layer in layers if kinds[layer.name] in WEIGHTED and uses[weight_of(draft, layer)[1]] == 1]
        return {x for x in own if arguments(x)["bias"] is None or draft.stored(arguments(x)["bias"]) is not None}

    def _equalize(self, editable: set[Any]) -> None:
        draft, scheme, placement = self._draft, self._scheme, self._placement
        groups = list(Channels(draft, placement, editable.__contains__).groups())
        steps = placement.steps(draft) if scheme.needs.ops is not None or scheme.integer_io else []
        doubtful = {x for step in steps for x in (step.node, *step.operands)}
        sizes, placement.masks = survey(draft, self._calls, groups, doubtful)
        equalize(draft, groups, sizes, placement, scheme)

    def _rounded_values(self) -> list[Any]:
        steps = self._placement.steps(self._draft)
        values = [x for step in steps for x in (*step.operands, *[step.last] * step.gives_codes)]
        return values + (edge_values(self._draft) if self._scheme.integer_io else [])

    def _fit(self, layer: Any, inputs: LayerInputs) -> tuple[Any, Any, Any]:
        """The weight's codes and scales, and the bias that makes up for their mean error."""
        weight, bias = weight_of(self._draft, layer)[0], self._draft.stored(arguments(layer)["bias"])
        rows = weight.float().flatten(1)
        scale = self._weights(self._draft).scales(rows if self._scheme.per_channel else rows.reshape(1, -1))
        codes = inputs.codes(rows, scales := scale[:, None].expand(len(rows), 1))
        shift = inputs.shift(codes * scales - rows)
        return codes.view(weight.shape), scale, -shift if bias is None else bias - shift

    def build(self, raised: Mapping[str, str], quick: bool = False) -> Draft:
        """`raised` overrides the precision of layers. It is always quick, since the weights are rounded already."""
        draft, scheme = self._draft.copy(), self._scheme
        steps = self._placement.steps(draft)
        precisions = self._precisions(steps, raised)
        grids = Grids([step for step in steps if precisions[step.node] != FLOAT], precisions, scheme.needs)
        grids.round_everywhere(edge_values(draft) if scheme.integer_io else (), scheme.precision)
        results = {x.args[0] if x.target in CASTS else x for x in draft.user_outputs.values()}
        fixed = {node for node in draft.graph.nodes if draft.stored(node) is not None}

        def choose(grid: Grid) -> tuple[float, int]:
            if grid.fixed:
                return ranges.fixed(*grid.fixed, grid.dtype, scheme.needs)
            histograms = [self._histograms[x.name] for x in dict.fromkeys(grid.values)]
            # Clipping drops rare extremes, but in a model's result the extreme is often the answer.
            whole, exact = not results.isdisjoint(grid.values), fixed.issuperset(grid.values)
            return ranges.choose(histograms, grid.dtype, scheme.needs, whole=whole, exact=exact)

        for step in reversed(steps):
            results.update(step.operands if step.keeps_scale and step.last in results else ())
        layers = {n: kind for n in draft.graph.nodes if (kind := self._selection.layers.get(n.name))}
        layers = {node: kind for node, kind in layers.items() if raised.get(node.name) != FLOAT}
        grids.insert(draft, choose)
        weights = self._weights(draft)
        for layer, kind in layers.items():
            if layer.name in self._fitted:
                codes, scale, bias = self._fitted[layer.name]
                replace_weight(draft, layer, weights.stored_bytes(*self._with_room(layer, codes, scale, bias)))
                draft.set_argument(layer, "bias", draft.add_buffer("bias", bias))
            else:
                weights.quantize(layer, kind)
        return draft

    def _with_room(self, layer: Any, codes: Any, scale: Any, bias: Any) -> tuple[Any, Any]:
        """Chips hold a bias as an integer, in the scale of the sums. For tiny weights, that scale must be coarser."""
        _, input_scale, *_, dtype = layer.args[0].args
        least = bias.abs() / (input_scale * 2 ** _BIAS_BITS[dtype.itemsize])
        least = least.expand(len(codes)) if self._scheme.per_channel else least.amax().reshape(1)
        least = least.log2().ceil().exp2() if self._scheme.needs.power_of_two_scales else least
        if (least <= scale).all():
            return codes, scale
        coarser = scale.maximum(least.float())
        return (codes * (scale / coarser).view(-1, *[1] * (codes.ndim - 1))).round().to(codes.dtype), coarser

    def _precisions(self, steps: list[Step], raised: Mapping[str, str]) -> dict[Any, str]:
        """An op between layers has that of the last layer before it, unless it is named."""
        own = {step.node: step for step in steps if step.node.name in self._selection.layers}
        owners, found = dict[Any, Any](), {}
        first = next(iter(own), None)
        for node in steps[0].node.graph.nodes if steps else ():
            earlier = [owners[x] for x in node.all_input_nodes if x in owners]
            if node in own or earlier:
                owners[node] = node if node in own else max(earlier)
        for step in steps:
            owner = owners.get(step.node, first)
            named = self._selection.precision(step.node) or (owner and self._selection.precision(owner))
            found[step.node] = (owner and raised.get(owner.name)) or named or self._scheme.precision
        return found
