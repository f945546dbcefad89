"""Which layers a scheme takes, and at which precision."""

from collections.abc import Sequence
from typing import Any

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.quantization.draft import Draft
from delegate_sdk.frontend.quantization.included import optional_layers
from delegate_sdk.frontend.quantization.layers import layer_kind
from delegate_sdk.frontend.quantization.names import matcher
from delegate_sdk.frontend.quantization.schemes import FLOAT, Scheme

SKIPPED = "it was skipped"


class Selection:
    """Nodes are known by name, so that it serves copies of the draft too."""

    def __init__(self, draft: Draft, scheme: Scheme, skip: Sequence[str]) -> None:
        self._named = [(matcher(draft, [name], "precision"), level) for name, level in scheme.precisions.items()]
        self._named.append((matcher(draft, skip, "skip"), FLOAT))
        draft.drop_unused()  # only now, since a layer whose result is unused may be named
        self.layers: dict[str, str] = {}  # with their core ops
        self.others: dict[str, str] = {}  # included ones that have several results or weights, with their kinds
        self.left: dict[str, str] = {}  # with the reason
        listed = scheme.needs.ops if scheme.activations == "static" else None
        optional = optional_layers(draft, scheme.include)
        for node in draft.graph.nodes:
            op, kind = layer_kind(draft, node), optional.get(node)
            if not op and not kind:
                continue
            if self.skipped(node):
                self.left[node.name] = SKIPPED
            elif op in scheme.layers and listed is not None and op not in listed:
                self.left[node.name] = f"the backend does not list {op}"
            elif op and (op in scheme.layers or kind in scheme.include):
                self.layers[node.name] = op
            elif kind in scheme.include:
                self.others[node.name] = kind
            else:
                way_out = f"give include=[{kind!r}]" if kind else "static does"
                self.left[node.name] = f"{scheme.name} takes no {kind or 'convolution'} layers; {way_out}"
        self._refusal = _why_nothing(scheme, {kind for node, kind in optional.items() if not self.skipped(node)})
        if listed is None:
            self.require_work()

    def require_work(self, other_ops: Sequence[Any] = ()) -> None:
        if not self.layers and not self.others and not other_ops:
            raise UnsupportedError(self._refusal)

    def precision(self, node: Any) -> str | None:
        """The one that the user named last."""
        return next((level for matches, level in reversed(self._named) if matches(node)), None)

    def skipped(self, node: Any) -> bool:
        return self.precision(node) == FLOAT


def _why_nothing(scheme: Scheme, optional: set[str]) -> str:
    taken = ", ".join(dict.fromkeys((*(kind.replace("take", "embedding") for kind in scheme.layers), *scheme.include)))
    way_out = f"give include={sorted(optional)}" if optional else "choose another scheme"
    return (
        f"there is nothing to quantize: this scheme takes {taken} layers with float32, float16 or bfloat16 "
        f"weights, unless they are skipped; {way_out}, or lower the model as it is"
    )
