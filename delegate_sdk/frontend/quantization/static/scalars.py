"""Makes tensors of the numbers in arithmetic, so that a chip with no floats gets them as codes too."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.quantization.draft import Draft, dtype_of

# ATen op: for x and the number c, the core ops that can stand for it, with their operands; the first is preferred.
_SPELLINGS: dict[str, Callable[[Any, float], dict[str, tuple[Any, Any]]]] = {
    "add": lambda x, c: {"add": (x, c), "sub": (x, -c)},
    "sub": lambda x, c: {"sub": (x, c), "add": (x, -c)},
    "rsub": lambda x, c: {"sub": (c, x)},
    "mul": lambda x, c: {"mul": (x, c)},
    "div": lambda x, c: {"mul": (x, 1 / c), "div": (x, c)} if c else {},
}


def spell_numbers_as_tensors(draft: Draft, listed: Collection[str]) -> None:
    """x / 6 -> mul(x, tensor(1 / 6)), and the like."""
    for node in list(draft.graph.nodes):
        if op_name(node) not in _SPELLINGS or node.kwargs or len(node.args) != 2:
            continue
        x, number = node.args
        if type(number) not in (int, float) or not dtype_of(x) == dtype_of(node) == torch.float32:
            continue
        for op, operands in _SPELLINGS[op_name(node)](x, number).items():
            if op in listed:
                node.target = getattr(torch.ops.aten, op).Tensor
                node.args = tuple(
                    y if y is x else draft.add_buffer("number", torch.tensor(y, dtype=torch.float32)) for y in operands
                )
                break
