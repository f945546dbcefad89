"""Decides whether a program must be retraced to remove mutation, which costs milliseconds a node."""

import warnings
from typing import Any

import torch

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.decompose import mutates

# Ops whose result never shares memory with an operand, and that are commonly changed in place.
_FRESH = {
    "conv1d",
    "conv2d",
    "conv3d",
    "convolution",
    "linear",
    "addmm",
    "batch_norm",
    "layer_norm",
    "add",
    "mul",
    "relu",
}
# Their schemas hide that they update running statistics: (the statistics' position, the training flag's).
_HIDDEN_WRITERS = {"batch_norm": (3, 5), "native_batch_norm": (3, 5), "instance_norm": (3, 5)}


def functional_twin(node: Any) -> Any:
    """For an in-place op on a tensor that nothing else can see, such as relu_ after a conv: its pure overload."""
    name, target = node.target._opname, node.args[0] if node.args else None
    if (
        node.target.namespace != "aten"
        or name.removesuffix("_") not in _PURE_TWINS
        or not isinstance(target, torch.fx.Node)
    ):
        return None
    source = getattr(target.target, "_opname", "")
    fresh = target.op == "call_function" and (source in _FRESH or source.removesuffix("_") in _PURE_TWINS)
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_")), node.target._overloadname, None)
    same_dtype = all(
        operand.meta["val"].dtype == target.meta["val"].dtype for operand in node.all_input_nodes if _is_tensor(operand)
    )
    return twin if fresh and same_dtype and name.endswith("_") and len(target.users) == 1 else None


_PURE_TWINS = {
    "add",
    "sub",
    "mul",
    "div",
    "relu",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "silu",
    "leaky_relu",
    "sigmoid",
}


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _needs_retracing(node: Any) -> bool:
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return getattr(node.target, "__name__", "").startswith("wrap_with")
    if node.target._opname in _HIDDEN_WRITERS:
        statistics, training = _HIDDEN_WRITERS[node.target._opname]
        return len(node.args) <= training or (node.args[statistics] is not None and bool(node.args[training]))
    return node.target.namespace == "export" or (mutates(node) and functional_twin(node) is None)


def make_functional(exported: Any) -> Any:
    """A program with no mutation, autocast regions or tensor subclasses; composite ops stay whole."""
    subclassed = any(hasattr(weight, "__tensor_flatten__") for weight in exported.state_dict.values())
    if not subclassed and not any(map(_needs_retracing, exported.graph.nodes)):
        return exported
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated tree types
            return exported.run_decompositions({})
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot remove the model's in-place operations: {error}") from error
