"""Decides whether a program must be retraced to remove mutation, which costs milliseconds a node."""

import copy
import warnings
from typing import Any

import torch

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.decompose import mutates

# In-place ops that are common in models, and whose pure overload takes the same arguments.
_PURE_TWINS = {
    "add", "sub", "mul", "div", "relu", "relu6", "hardtanh",
    "hardswish", "hardsigmoid", "silu", "leaky_relu", "sigmoid",
}  # fmt: skip
# Ops whose result never shares memory with an operand, and that are commonly changed in place.
_FRESH = {"conv1d", "conv2d", "conv3d", "convolution", "linear", "addmm", "batch_norm", "layer_norm", *_PURE_TWINS}
# Their schemas hide that they update running statistics: (the statistics' position, the training flag's).
_HIDDEN_WRITERS = dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm", "_batch_norm_impl_index"), (3, 5))
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def functional_twin(node: Any) -> Any:
    """For an in-place op on a tensor that nothing else can see, such as relu_ after a conv: its pure overload.

    The tensor may come from another in-place op: if that has no twin, the whole program is retraced anyway.
    """
    name, target = op_name(node), node.args[0] if node.args else None
    if not name.endswith("_") or name[:-1] not in _PURE_TWINS or not isinstance(target, torch.fx.Node):
        return None
    if op_name(target).removesuffix("_") not in _FRESH or len(target.users) != 1:
        return None
    if any(x.meta["val"].dtype != target.meta["val"].dtype for x in node.all_input_nodes if _is_tensor(x)):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1]), node.target._overloadname, None)


def op_name(node: Any) -> str:
    """An ATen node's op without its overload; "" for other nodes."""
    return str(node.target._opname) if getattr(node.target, "namespace", "") == "aten" else ""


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


def _is_idle_dropout(node: Any) -> bool:
    return op_name(node) in _DROPOUTS and len(node.args) == 3 and not (node.args[1] and node.args[2])


def _with_dropouts_as_aliases(exported: Any) -> Any:
    """Outside training a dropout returns its very operand. Retracing would make it a copy, and lose later writes."""
    if not any(map(_is_idle_dropout, exported.graph.nodes)):
        return exported
    graph = copy.deepcopy(exported.graph)
    for node, original in zip(graph.nodes, exported.graph.nodes, strict=True):
        node.name = original.name  # the signature's; copying renames those that shadow builtins
        if _is_idle_dropout(node):
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    edited = copy.copy(exported)
    edited._graph_module = torch.fx.GraphModule(exported.graph_module, graph)
    edited._graph_module.meta.update(exported.graph_module.meta)
    return edited


def make_functional(exported: Any) -> Any:
    """A program with no mutation, autocast regions or tensor subclasses; composite ops stay whole."""
    subclassed = any(
        hasattr(weight, "__tensor_flatten__")
        for weight in (*exported.state_dict.values(), *exported.constants.values())
    )
    if not subclassed and not any(map(_needs_retracing, exported.graph.nodes)):
        return exported
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated tree types
            functional = _with_dropouts_as_aliases(exported).run_decompositions({})
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot remove the model's in-place operations: {error}") from error
    # A program that was loaded from a file holds its guards only as text, which retracing drops.
    functional._guards_code = list(dict.fromkeys((*exported._guards_code, *functional._guards_code)))
    return functional
