"""Turns some nodes of ExecuTorch's program into an exported program that `delegate_sdk.lower` takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymIntArgument,
    TensorArgument,
)
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges

from delegate_sdk import DelegateError

# A region has no dim order within it, so these are the ops that they stand for.
_DIM_ORDER_OPS = {
    "dim_order_ops::_to_dim_order_copy": (torch.ops.aten._to_copy.default, ("dtype",)),
    "dim_order_ops::_empty_dim_order": (torch.ops.aten.empty.memory_format, ("dtype",)),
    "dim_order_ops::_clone_dim_order": (torch.ops.aten.clone.default, ()),
}


class Region(NamedTuple):
    """Each field holds nodes of one FX graph."""

    nodes: Sequence[Any]  # in running order
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    weights: Mapping[Any, Any]  # the placeholders that move into the region, with their tensors
    writes: Mapping[Any, Any]  # those of them that are state, each with the node that is its new value


def torch_op(node: Any) -> Any:
    """The operator that a node calls, in either dialect; None for any other node."""
    op = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "_op", None)
    return op if isinstance(op, torch._ops.OpOverload) else None


def op_name(node: Any) -> str:
    return str(op._opname) if (op := torch_op(node)) else ""


def weights_of(program: Any) -> dict[Any, Any]:
    """The tensor of each placeholder that is a parameter, a buffer or a constant."""
    held = {**program.state_dict, **program.constants}
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    weights = {node: held[spec.target] for node, spec in pairs if isinstance(held.get(spec.target), torch.Tensor)}
    real = _faked_tensors({tensor.fake_mode for tensor in weights.values() if isinstance(tensor, FakeTensor)})
    for node, tensor in weights.items():
        if isinstance(tensor, FakeTensor) and id(tensor) not in real:
            raise DelegateError(f"the weight {node.name} has no values; export the model with its real weights")
    return {node: real.get(id(tensor), tensor) for node, tensor in weights.items()}


def _faked_tensors(modes: set[Any]) -> dict[int, Any]:
    """Real tensors, by the id of their fakes.

    ExecuTorch gives a partitioner fake weights, but backends decide by values too, such as zero points.
    """
    return {
        id(fake): tensor
        for converter in (mode.fake_tensor_converter.meta_converter for mode in modes)
        for tensor, key in converter.describer.lookup_tensor.items()
        if not isinstance(tensor, FakeTensor) and (fake := converter.tensor_memo.get(key)) is not None
    }


def writes_of(program: Any) -> dict[Any, Any]:
    """The placeholder of each buffer or parameter that the program changes, with the node that is its new value."""
    specs = program.graph_signature
    inputs = zip(program.graph.find_nodes(op="placeholder"), specs.input_specs, strict=True)
    held = {spec.target: node for node, spec in inputs if spec.target}
    results = zip(program.graph.output_node().args[0], specs.output_specs, strict=True)
    kinds = OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION
    return {held[spec.target]: node for node, spec in results if spec.kind in kinds}


def whole(program: Any) -> Region:
    """A program that ExecuTorch has cut out, with its inputs and outputs in the order of a call."""
    graph, weights, writes = program.graph, weights_of(program), writes_of(program)
    results = zip(graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return Region(
        [node for node in graph.nodes if node.op == "call_function"],
        [node for node in graph.find_nodes(op="placeholder") if node not in weights],
        [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT],
        weights,
        writes,
    )


def as_aten(region: Region, ranges: Mapping[Any, Any]) -> Any:
    """The nodes keep their names. `ranges` are the bounds on the sizes."""
    graph, twins = torch.fx.Graph(), {}
    for node in (*region.weights, *region.inputs):
        twins[node] = graph.placeholder(node.name)
        twins[node].meta["val"] = node.meta["val"]
    for node in region.nodes:
        twin = twins[node] = graph.node_copy(node, twins.__getitem__)
        twin.meta = {key: value for key, value in node.meta.items() if key in ("val", "stack_trace", "custom")}
        if op := torch_op(node):
            twin.target, keywords = _DIM_ORDER_OPS.get(op.name(), (op, node.kwargs))
            twin.kwargs = {key: value for key, value in twin.kwargs.items() if key in keywords}
    for node, twin in twins.items():
        twin.name = node.name  # copying renames one that shadows a builtin
    graph.output(tuple(twins[node] for node in (*region.writes.values(), *region.outputs)))

    inputs = [InputSpec(InputKind.BUFFER, _argument(node), node.name, persistent=True) for node in region.weights]
    inputs += [InputSpec(InputKind.USER_INPUT, _argument(node), None) for node in region.inputs]
    outputs = [OutputSpec(OutputKind.BUFFER_MUTATION, _argument(new), old.name) for old, new in region.writes.items()]
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(node), None) for node in region.outputs]
    names = [node.name for node in region.inputs]
    nesting = pytree.tree_structure((tuple(names), {})), pytree.tree_structure((0,) * len(region.outputs))
    return ExportedProgram(
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={node.name: tensor for node, tensor in region.weights.items()},
        range_constraints={size: _from_one(bounds) for size, bounds in ranges.items()},
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], *nesting, forward_arg_names=names))],
    )


def _from_one(bounds: Any) -> Any:
    """ExecuTorch's passes raise a lower bound of 0 or 1 to 2, yet it runs a size of 1. `lower` checks that it may."""
    return ValueRanges(1, bounds.upper) if bounds.lower == 2 < bounds.upper else bounds


def _argument(node: Any) -> Any:
    return (SymIntArgument if isinstance(node.meta["val"], torch.SymInt) else TensorArgument)(node.name)
