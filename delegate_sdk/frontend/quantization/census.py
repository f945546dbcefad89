"""Counts the weights and the arithmetic of a quantized draft, and says why large layers are still float."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from delegate_sdk.frontend.aliases import modules_of, op_name
from delegate_sdk.frontend.quantization.draft import CASTS, HALVES, Draft, dtype_of, is_dequantize
from delegate_sdk.frontend.quantization.included import kind_and_weights
from delegate_sdk.frontend.quantization.layers import KINDS, arguments, is_transposed
from delegate_sdk.frontend.quantization.names import layer_name
from delegate_sdk.quantization_report import FloatLayer

_LARGE = 0.005  # of the weights or of the arithmetic
NO_WEIGHTS = "they have no weights; a static scheme takes them if the backend lists attention or matmul"
_PASSING = ("t", "numpy_T", "transpose", "permute", "detach", "flatten")
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
_ATTENTION = ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu")


def _sizes(node: Any) -> list[int]:
    return [size if isinstance(size, int) else size.node.hint or 1 for size in node.meta["val"].shape]


def _count(node: Any) -> int:
    return math.prod(_sizes(node))


def _source(node: Any) -> Any:
    while op_name(node) in _PASSING or node.target in CASTS:
        node = node.args[0]
    return node


def _weights(node: Any) -> list[Any]:
    """The operands that a layer of a known kind has as its weights."""
    if op_name(node) in (*KINDS, "convolution"):
        return [arguments(node)["weight"]]
    return list(kind_and_weights(node)[1])


def _products(node: Any) -> int:
    name, kind = op_name(node), kind_and_weights(node)[0]
    if name in _ATTENTION:
        query, key, value = map(_sizes, node.args[:3])
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if name in _PRODUCTS:
        return _count(node) * _sizes(node.args[-2])[-1]
    if kind in ("recurrent", "experts"):
        return math.prod(_sizes(node.args[0])[:-1]) * sum(math.prod(_sizes(w)[-2:]) for w in _weights(node))
    if kind or name == "embedding" or not _weights(node):
        return 0
    return _count(node.args[0] if is_transposed(node) else node) * math.prod(_sizes(_weights(node)[0])[1:])


def _nodes_within(node: Any) -> Iterator[Any]:
    yield node
    for body in modules_of(node):
        for inner in body.graph.nodes:
            yield from _nodes_within(inner)


@dataclasses.dataclass
class _Entry:
    node: Any
    weights: int
    products: int
    has_codes: bool  # its weights do, or it has none and is on integers
    on_integers: bool


class Census:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._seen: set[Any] = set()  # weights that an earlier layer has counted
        self._entries = [entry for node in draft.graph.nodes if (entry := self._entry(node))]
        self._all_weights = max(sum(entry.weights for entry in self._entries), 1)
        self._all_products = max(sum(entry.products for entry in self._entries), 1)
        self.weights = sum(entry.weights for entry in self._entries if entry.has_codes) / self._all_weights
        self.arithmetic = sum(entry.products for entry in self._entries if entry.on_integers) / self._all_products

    def _entry(self, node: Any) -> _Entry | None:
        if node.op != "call_function" or _source(node) is not node or "quantize" in str(node.target):
            return None
        if op_name(node) == "_assert_tensor_metadata":
            return None
        weights = [*map(_source, _weights(node))] or [
            x for x in map(_source, node.all_input_nodes) if self._is_learnt(x)
        ]
        products = sum(map(_products, _nodes_within(node)))
        if not weights and not products:
            return None
        count = len(node.args) - 2 if op_name(node) in _PRODUCTS else 0
        data = node.args[count : count + (2 if op_name(node) in _PRODUCTS else 1)]
        reads_codes = all(dtype_of(x) and is_dequantize(_source(x)) for x in data)
        has_codes = all(map(is_dequantize, weights)) if weights else reads_codes
        stored = {x.args[0] if is_dequantize(x) else x for x in weights} - self._seen
        self._seen |= stored
        return _Entry(node, sum(map(_count, stored)), products, has_codes, has_codes and reads_codes)

    def _is_learnt(self, node: Any) -> bool:
        is_parameter = node.op == "placeholder" and self._draft.inputs[node.name].kind == InputKind.PARAMETER
        return bool(is_parameter and node.meta["val"].ndim > 1 and dtype_of(node).is_floating_point)

    def left(self, reasons: Mapping[str, str]) -> tuple[FloatLayer, ...]:
        """The layers in float, from the largest. Attention, which has no weights, is one entry."""
        totals: dict[tuple[str, str], Any] = collections.defaultdict(lambda: [0, 0])
        for entry in [entry for entry in self._entries if not entry.has_codes]:
            node = entry.node
            name = layer_name(node) if entry.weights or modules_of(node) else "products of activations"
            total = totals[name, reasons.get(node.name) or self._reason(entry)]
            total[:] = total[0] + entry.weights / self._all_weights, total[1] + entry.products / self._all_products
        layers = [FloatLayer(*key, *shares) for key, shares in totals.items()]
        return tuple(sorted(layers, key=lambda layer: -max(layer.weights, layer.arithmetic)))

    def _reason(self, entry: _Entry) -> str:
        node = entry.node
        if modules_of(node):
            return "layers in branches and loops are not quantized"
        if not entry.weights and not _weights(node):
            return NO_WEIGHTS
        if not _weights(node):
            return f"{op_name(node) or node.target} is not a layer that quantize knows"
        if any(dtype_of(x) not in (torch.float32, *HALVES) for x in _weights(node)):
            return "only float32, float16 and bfloat16 weights are quantized"
        return "its weight is computed at run time, or narrowed from float32"


def large(layers: tuple[FloatLayer, ...]) -> tuple[FloatLayer, ...]:
    return tuple(layer for layer in layers if max(layer.weights, layer.arithmetic) >= _LARGE)
