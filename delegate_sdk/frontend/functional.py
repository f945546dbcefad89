"""Decides whether a program must be retraced to remove mutation, which costs milliseconds a node."""

import copy
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from delegate_sdk.errors import UnsupportedError
from delegate_sdk.frontend.aliases import Aliases, body_operands, is_region, modules_of, op_name, written_by
from delegate_sdk.frontend.body_writes import WRITTEN, hoist_writes
from delegate_sdk.frontend.guards import add_exclusions
from delegate_sdk.frontend.lost_copies import lost_copies
from delegate_sdk.frontend.overlaps import redirect_writes

# In-place ops that are common in models, and whose pure overload takes the same arguments.
_PURE_TWINS = {
    "add", "sub", "mul", "div", "relu", "relu6", "hardtanh",
    "hardswish", "hardsigmoid", "silu", "leaky_relu", "sigmoid",
}  # fmt: skip
# Ops whose result never shares memory with an operand, and that are commonly changed in place.
_FRESH = {"conv1d", "conv2d", "conv3d", "convolution", "linear", "addmm", "batch_norm", "layer_norm", *_PURE_TWINS}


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


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _needs_retracing(node: Any) -> bool:
    if getattr(node.target, "__name__", "") == "_vmap_increment_nesting":  # retracing gives the batched ops
        return True
    if not isinstance(node.target, torch._ops.OpOverload):
        bodies = modules_of(node)
        return is_region(node) or any(_needs_retracing(inner) for body in bodies for inner in body.graph.nodes)
    return node.target.namespace == "export" or (bool(written_by(node)) and functional_twin(node) is None)


def _retargeted(module: Any, targets: Mapping[Any, Any], written: Collection[Any]) -> Any:
    graph = copy.deepcopy(module.graph)
    for node, original in zip(graph.nodes, module.graph.nodes, strict=True):
        node.name = original.name  # the signature's; copying renames those that shadow builtins
        node.target = targets.get(original, node.target)
        if original in written:
            node.meta[WRITTEN] = True
    edited = torch.fx.GraphModule(module, graph)
    edited.meta.update(module.meta)
    for name, child in list(edited.named_children()):
        setattr(edited, name, _retargeted(child, targets, written))
    hoist_writes(edited)
    return edited


def _returned_views(module: Any, aliases: Aliases) -> list[int]:
    """The positions of the results of dynamic size that view the same memory as another result.

    Retracing in torch 2.16 compares such a view's sizes with its base's, and fixes those that the example made equal,
    as for `return y, y.t()` with a square y. It leaves a copy alone.
    """
    results = enumerate(module.graph.output_node().args[0])
    chains = {i: aliases.chain(x) for i, x in results if isinstance(x, torch.fx.Node) and _is_tensor(x)}
    owners = Counter(chain[-1] for chain in chains.values())
    shared = {i: chain for i, chain in chains.items() if len(chain) > 1 and owners[chain[-1]] > 1}
    return [i for i, chain in shared.items() if any(free_symbols(x.meta["val"]) for x in chain if _is_tensor(x))]


def _copy_results(module: Any, positions: Collection[int]) -> None:
    output = module.graph.output_node()
    results = list(output.args[0])
    with module.graph.inserting_before(output):
        for position in positions:
            view = results[position]
            results[position] = module.graph.call_function(torch.ops.aten.clone.default, (view,))
            results[position].meta.update(view.meta)
    output.args = (tuple(results),)
    module.recompile()


def _with_views_declared(exported: Any, aliases: Aliases) -> Any:
    targets = aliases.declared_targets()
    redirect_writes(aliases, targets)
    written = {node for _, chain in aliases.writes for node in chain[:-1] if node.op == "placeholder"}
    views = _returned_views(exported.graph_module, aliases)
    if targets or views or (written and any(map(body_operands, aliases.nodes))):
        exported = copy.copy(exported)
        exported._graph_module = _retargeted(exported.graph_module, targets, written)
        _copy_results(exported.graph_module, views)
    return exported


def _retracing_failure(exported: Any, aliases: Aliases, error: Exception) -> str:
    constants = exported.graph_signature.inputs_to_lifted_tensor_constants
    if names := sorted(constants[node.name] for node in aliases.written if node.name in constants):
        return (
            f"the model changes {names[0]} in place, which export recorded as a constant and not as a buffer; "
            "export with strict=True, as a Hugging Face static cache needs, or hold the tensor with register_buffer"
        )
    return f"PyTorch cannot remove the model's in-place operations: {error}"


def make_functional(exported: Any) -> Any:
    """A program with no mutation, autocast regions or tensor subclasses; composite ops stay whole."""
    subclassed = any(
        hasattr(weight, "__tensor_flatten__")
        for weight in (*exported.state_dict.values(), *exported.constants.values())
    )
    if not subclassed and not any(map(_needs_retracing, exported.graph.nodes)):
        return exported
    aliases = Aliases(exported.graph_module)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of its deprecated tree types
            functional = _with_views_declared(exported, aliases).run_decompositions({})
    except Exception as error:
        raise UnsupportedError(_retracing_failure(exported, aliases, error)) from error
    # A program that was loaded from a file holds its guards only as text, which retracing drops.
    functional._guards_code = list(dict.fromkeys((*exported._guards_code, *functional._guards_code)))
    add_exclusions(functional, list(lost_copies(exported, aliases)))
    return functional
