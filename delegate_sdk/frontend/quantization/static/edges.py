"""For `integer_io`: the program takes and gives codes, where it took and gave floats."""

from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.quantization.draft import CASTS, Draft, drop_checks, dtype_of


def _floats(nodes: Any) -> list[Any]:
    return [node for node in nodes if dtype_of(node) and dtype_of(node).is_floating_point]


def _outputs(draft: Draft) -> dict[int, Any]:
    """The float ones, by place. A constant stays float: lowering would fold it, and lose its scale."""
    varying = {*draft.user_inputs, *draft.updates()}
    for node in draft.graph.nodes:
        varying.update([node] * (not varying.isdisjoint(node.all_input_nodes)))
    return {place: node for place, node in draft.user_outputs.items() if _floats([node]) and node in varying}


def widen_edges(draft: Draft) -> dict[Any, Any]:
    """Has every float input and output pass through float32. Gives the casts back from it, each with its operand."""
    if any(spec.kind == OutputKind.USER_INPUT_MUTATION for spec in draft.outputs):
        raise UnsupportedError("the model changes an input in place, which integer_io cannot keep; return a new tensor")
    casts = {}
    for node in _floats(draft.user_inputs):
        drop_checks(node)
        if dtype_of(node) != torch.float32 and (users := list(node.users)):
            wide = draft.call_after(node, CASTS[0], dtype=torch.float32)
            casts[narrow := draft.call_after(wide, CASTS[0], dtype=dtype_of(node))] = wide
            for user in users:
                user.replace_input_with(node, narrow)
    for place, node in _outputs(draft).items():
        if dtype_of(node) != torch.float32:
            draft.set_output(place, draft.call_after(node, CASTS[0], dtype=torch.float32))
    return casts


def _inputs(draft: Draft) -> dict[Any, Any]:
    """Each float input that is used, with its float32 form."""
    used = [node for node in _floats(draft.user_inputs) if node.users]
    return {node: node if dtype_of(node) == torch.float32 else next(iter(node.users)) for node in used}


def edge_values(draft: Draft) -> list[Any]:
    return [*_inputs(draft).values(), *_outputs(draft).values()]


def expose_codes(draft: Draft) -> None:
    """Removes the quantize of each input and the dequantize of each output."""
    for place, node in _outputs(draft).items():
        draft.set_output(place, node.args[0])
    parameters = {}
    for node, wide in _inputs(draft).items():
        (codes,) = wide.users
        parameters[node], node.meta["val"] = codes.args[1:], codes.meta["val"]
        node.meta.pop("tensor_meta", None)
        codes.replace_all_uses_with(node)
    if draft.example_inputs is not None:
        leaves = tree_flatten_spec(draft.example_inputs, draft.source.call_spec.in_spec)
        for index, node in enumerate(draft.user_inputs):
            if node in parameters:
                leaves[index] = torch.ops.quantized_decomposed.quantize_per_tensor(
                    leaves[index].float(), *parameters[node]
                )
        draft.example_inputs = pytree.tree_unflatten(leaves, draft.source.call_spec.in_spec)
