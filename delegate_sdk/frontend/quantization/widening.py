"""Makes the layers of a 16-bit model compute in float32, as quantized ones do."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import CASTS, HALVES, Draft, drop_checks, dtype_of


def widen(
    draft: Draft,
    layers: Container[str],
    follows: Callable[[Any, bool], bool] = lambda node, after_wide: False,
    given: Mapping[Any, Any] | None = None,
) -> None:
    """layer(x) -> layer(x.float()).to(x.dtype). Nothing is rounded to 16 bits only to be widened again.

    A node that `follows`, told whether its operands are widened, is widened too. `given` are casts from float32.
    """
    wide = dict(given or {})  # a 16-bit value's float32 form
    casts = list(wide)
    for node in list(draft.graph.nodes):
        operands = [x for x in node.all_input_nodes if dtype_of(x) is not None]
        if node.target in CASTS and dtype_of(node) == torch.float32 and node.args[0] in casts:
            node.replace_all_uses_with(wide[node.args[0]])
            draft.graph.erase_node(node)
        if dtype_of(node) not in HALVES:
            continue
        if node.name in layers or (
            op_name(node) and follows(node, all(x in wide for x in operands)) and _is_plain(node)
        ):
            for x in operands:
                if dtype_of(x) in HALVES:
                    wide[x] = wide.get(x) or draft.cast(node, x, torch.float32)
                    node.replace_input_with(x, wide[x])
            casts.append(draft.retype(node))
            wide[casts[-1]] = node
    for cast in casts:
        drop_checks(cast)
        if not cast.users:
            draft.graph.erase_node(cast)


def _is_plain(node: Any) -> bool:
    """Whether its result's dtype is that of its operands."""
    return (
        node.target not in CASTS
        and "dtype" not in node.kwargs
        and any(dtype_of(x) in HALVES for x in node.all_input_nodes)
    )
