"""Breaks up one node that has no converter. Retracing only that node keeps importing fast and linear."""

import functools
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from delegate_sdk.frontend.tensors import Refusal

_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    import torch._decomp

    return {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}


def decompose(op: Any, args: Any, kwargs: Any) -> tuple[Any, list[int]]:
    """A functional FX module for `op` on these fake arguments, and which of their leaves it takes."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    taken = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _SYMBOLIC)]
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        meaning = op.decompose
    elif (meaning := _decompositions().get(op)) is None:
        advice = "" if op.namespace in ("aten", "prims") else "; list a backend that defines it, or use standard ops"
        raise Refusal(f"it has no implementation and no decomposition{advice}")

    def call(*operands: Any) -> Any:
        filled = list(leaves)
        for index, operand in zip(taken, operands, strict=True):
            filled[index] = operand
        call_args, call_kwargs = pytree.tree_unflatten(filled, structure)
        return meaning(*call_args, **call_kwargs)

    # Tracing tells tensors apart by identity, and one may be passed twice.
    examples = [leaves[i].detach() if isinstance(leaves[i], torch.Tensor) else leaves[i] for i in taken]
    trace = functools.partial(
        make_fx, tracing_mode="symbolic" if _is_symbolic(examples) else "fake", _allow_non_fake_inputs=True
    )
    try:
        with torch.no_grad():
            module = trace(call)(*examples)
            if any(map(mutates, module.graph.nodes)):
                module = trace(torch.func.functionalize(module))(*examples)
    except Exception as error:
        raise Refusal(f"PyTorch cannot decompose it: {str(error).strip().partition(chr(10))[0]}") from error
    return module, taken


def _is_symbolic(examples: list[Any]) -> bool:
    return any(not isinstance(x, torch.Tensor) or x._has_symbolic_sizes_strides for x in examples)


def mutates(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)
