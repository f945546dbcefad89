"""Finds what each value of one program should be, from another lowering of the same model.

Layers are linked by the exported nodes that they came from. A value with no sure counterpart gets none.
"""

from collections.abc import Collection

import numpy as np

from delegate_sdk.ir import Array, Node, Value
from delegate_sdk.ir.equalized import equalized_axis
from delegate_sdk.passes.qdq import CLAMPS
from delegate_sdk.tools.compare.flat import Flat
from delegate_sdk.tools.compare.measures import error, real

# They change how numbers are stored, so their counterpart is their first operand's.
_RECODES = ("quantize", "dequantize", "rescale", "convert", "quantize_dynamic", "dequantize_dynamic")
_FEWEST_TO_FIT = 8  # numbers in a channel; a scale fitted to fewer would explain their errors away


def counterparts(ours: Flat, seen: dict[Value, Array], theirs: Flat) -> dict[Value, Array]:
    """Real numbers, in our layout. `seen` holds our values, which settle a layout that shapes leave open."""
    baseline = {value: real(array, value.type) for value, array in theirs.evaluate().items()}
    shared = _source_names(ours) & _source_names(theirs)
    layers = _layers(theirs, shared)
    partners = {node: layers[key] for key, node in _layers(ours, shared).items() if key in layers}
    by_name = {value.name: value for value in baseline}
    expected: dict[Value, Array] = {}

    def link(value: Value, other: Value | None, axis: int | None = None) -> None:
        """Along `axis`, one side's channels are equalized."""
        if other is None:
            return
        got, array = real(seen[value], value.type), baseline[other]
        options = [
            array.transpose(turn) if axis is None else _fitted(array.transpose(turn), got, turn.index(axis % got.ndim))
            for turn in _layouts(array, value.type.static_shape)
            if axis is None or (-axis <= got.ndim and array.size >= _FEWEST_TO_FIT * array.shape[axis] > 0)
        ]
        if options:
            expected[value] = max(options, key=lambda want: error(got, want).snr_db) if options[1:] else options[0]

    for value in ours.graph.inputs:
        link(value, theirs.arguments.get(value.name) or by_name.get(value.name))
    for node in ours.graph.nodes:
        if node in partners:
            for value, other in zip(node.outputs, partners[node].outputs, strict=False):
                link(value, other, equalized_axis(node) or equalized_axis(partners[node]))
        elif node.op.name in _RECODES and node.inputs[0] in expected:
            if node.op.name != "convert" or node.output.type.real.dtype.kind in "fV":
                expected[node.output] = expected[node.inputs[0]]
        elif node.op.moves and node.inputs and all(value in expected for value in node.inputs):
            expected[node.output] = node.op.evaluate(*(expected[value] for value in node.inputs))
    return {value: want for value, want in expected.items() if _is_comparable(value)}


def is_layer(node: Node) -> bool:
    """Views are not. A concat is, since it gives the result of a layer that was split into chunks."""
    return not node.op.moves or node.op.name == "concat"


def _source_names(flat: Flat) -> set[str]:
    return {source.name for node in flat.graph.nodes for source in node.sources}


def _layers(flat: Flat, shared: Collection[str]) -> dict[frozenset[str], Node]:
    """The last node that computes something for each set of sources; a big op may have become several."""
    computing = (node for node in flat.graph.nodes if is_layer(node) and node.op.name not in _RECODES)
    layers = {frozenset(s.name for s in node.sources if s.name in shared): node for node in computing}
    return {key: node for key, node in layers.items() if key and node.op.name not in ("choose_qparams", "reinterpret")}


def _layouts(array: Array, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The orders of its axes that give that shape: as it is, or with the channels moved either way."""
    rest = range(2, array.ndim)
    turns = [(0, *rest, 1), (0, array.ndim - 1, *(axis - 1 for axis in rest))] if rest else []
    return [turn for turn in (tuple(range(array.ndim)), *turns) if array.transpose(turn).shape == shape]


def _fitted(want: Array, got: Array, axis: int) -> Array:
    """With each channel scaled to the size that it has in `got`. One that is lost there keeps its size, and counts."""
    others = tuple(other for other in range(got.ndim) if other != axis)
    with np.errstate(all="ignore"):
        power, shared = (np.sum(got * x.astype(np.float64), others, keepdims=True) for x in (got, want))
        return np.asarray(want * np.where(shared > 0, power / shared, 1))


def _is_comparable(value: Value) -> bool:
    """Not codes with a run-time scale, nor a result already cut to the range of the relu that follows it."""
    if value.made_by("quantize_dynamic"):
        return False
    while value.quant and len(value.users) == 1:
        (user,) = value.users
        if user.op.name in CLAMPS and user.output.quant == value.quant:
            return False
        if not user.op.moves:
            break
        value = user.output
    return True
