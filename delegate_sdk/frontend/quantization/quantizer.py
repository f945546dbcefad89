"""Our PT2E quantizer: which activations get a fixed scale."""

from collections.abc import Callable
from typing import Any

import torch
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import dtype_of

# ATen ops by the core op that they become. These get a scale of their own ...
_COMPUTES = {
    **{name: name for name in ("add", "sub", "mul", "mean")},
    **dict.fromkeys(("cat", "concat"), "concat"),
    **{f"avg_pool{n}d": "avg_pool" for n in (1, 2, 3)},
    **{f"{prefix}adaptive_avg_pool{n}d": "adaptive_avg_pool" for n in (1, 2, 3) for prefix in ("", "_")},
}
# ... and these only choose among their operand's codes. None: no op at all.
_SELECTS = {
    **{f"max_pool{n}d": "max_pool" for n in (1, 2, 3)},
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), "reshape"),
    **dict.fromkeys(("permute", "transpose", "t"), "permute"),
    **dict.fromkeys(("slice", "select"), "slice"),
    **dict.fromkeys(("clone", "contiguous", "dropout", "alias", "detach")),
    "relu": "relu",
}
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")
BETWEEN_LAYERS = (*_COMPUTES, *_SELECTS, *_CLAMPS)
_LEAST_SCALE = 2.0**-20  # not zero in float16, in which some chips hold scales


class StaticQuantizer(Quantizer):  # type: ignore[misc]
    """Quantizes the given layers' operands and results, then each op whose operands are all codes already.

    So integer work runs on from layer to layer, while masks, indices and the like are never rounded.
    """

    def __init__(
        self, layers: set[str], casts: set[str], wanted: Callable[[Any, str | None], bool], dtype: str, symmetric: bool
    ) -> None:
        super().__init__()
        self._casts = casts  # back to a 16-bit model's dtype
        self._layers, self._wanted, self._dtype, self._symmetric = layers, wanted, getattr(torch, dtype), symmetric

    def _spec(self, value: Any) -> Any:
        # A histogram clips rare extremes, but in a model's result the extreme is often the answer.
        forms = [value, *(user for user in value.users if user.name in self._casts)]
        is_result = any(user.op == "output" for form in forms for user in form.users)
        return QuantizationSpec(
            dtype=self._dtype,
            observer_or_fake_quant_ctr=(MinMaxObserver if is_result else HistogramObserver).with_args(eps=_LEAST_SCALE),
            qscheme=torch.per_tensor_symmetric if self._symmetric else torch.per_tensor_affine,
        )

    def annotate(self, model: Any) -> Any:
        read = {node.args[0] for node in model.graph.nodes if node.name in self._layers}
        made: set[Any] = set()
        for node in model.graph.nodes:
            if node in made or not _is_float32(node):
                continue
            name, operands = op_name(node), _tensor_operands(node)
            if node.name in self._layers or (
                self._computes(node, name) and all(x in made or x in read for x in operands)
            ):
                operands = node.args[:1] if node.name in self._layers else operands
                last = self._last_of_group(node)
                _annotation(node).input_qspec_map = {x: self._spec(x) for x in operands}
                _annotation(last).output_qspec = self._spec(last)
                made.add(last)
            elif name in _SELECTS and node.args[0] in made and self._wanted(node, _SELECTS[name]):
                _annotation(node).input_qspec_map = {node.args[0]: self._spec(node.args[0])}
                _annotation(node).output_qspec = SharedQuantizationSpec((node.args[0], node))
                made.add(node)
        return model

    def _computes(self, node: Any, name: str) -> bool:
        if name in ("add", "sub", "mul") and (node.kwargs or not all(map(_is_float32, node.args))):
            return False
        kind = _COMPUTES.get(name)
        if kind == "adaptive_avg_pool" and all(isinstance(size, int) and size == 1 for size in node.args[1]):
            kind = "mean"
        return kind is not None and self._wanted(node, kind)

    def _last_of_group(self, node: Any) -> Any:
        """A clamp after an op is rounded with it, so that no codes are spent on values that it removes."""
        user = next(iter(node.users)) if len(node.users) == 1 else None
        fits = user and op_name(user) in _CLAMPS and user.all_input_nodes == [node] and self._wanted(user, None)
        return user if fits else node

    def validate(self, model: Any) -> None:
        pass


def _annotation(node: Any) -> Any:
    return node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))


def _is_float32(node: Any) -> bool:
    return bool(dtype_of(node) == torch.float32)


def _tensor_operands(node: Any) -> list[Any]:
    return [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
