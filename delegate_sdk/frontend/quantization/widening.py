"""Makes the layers of a 16-bit model compute in float32, as quantized ones do."""

from collections.abc import Callable, Container
from typing import Any

import torch

from delegate_sdk.frontend.quantization.draft import CASTS, HALVES, Draft, drop_checks, dtype_of


def widen(draft: Draft, layers: Container[Any], follows: Callable[[Any], bool]) -> set[str]:
    """layer(x) -> layer(x.float()).to(x.dtype). Gives the names of the casts back to 16 bits.

    A node that `follows` is widened too if its operands are. Nothing is rounded to 16 bits only to be widened again.
    """
    wide: dict[Any, Any] = {}  # a 16-bit value's float32 form
    casts = []
    for node in list(draft.graph.nodes):
        operands = [x for x in node.all_input_nodes if dtype_of(x) is not None]
        if node.target in CASTS and dtype_of(node) == torch.float32 and node.args[0] in casts:
            node.replace_all_uses_with(wide[node.args[0]])
            draft.graph.erase_node(node)
        if dtype_of(node) not in HALVES:
            continue
        if node in layers or (follows(node) and "dtype" not in node.kwargs and all(x in wide for x in operands)):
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
    return {cast.name for cast in casts}
