"""Which core op each node of a draft will become. The importer is asked, so that the two cannot disagree."""

import copy
import operator
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from delegate_sdk.frontend.aliases import op_name
from delegate_sdk.frontend.importer import FAILED, Importer
from delegate_sdk.frontend.methods import user_input
from delegate_sdk.frontend.quantization.draft import CASTS, HALVES, Draft, dtype_of
from delegate_sdk.frontend.scope import Scope
from delegate_sdk.frontend.sizes import Sizes
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Graph, Node, Value
from delegate_sdk.ir.types import is_float

NOTHING = "alias"  # for a node that becomes no op, such as a dropout that is off
VIEWS = (NOTHING, "reshape", "permute", "slice")


def maker(node: Any) -> Any:
    """The node with the op and the operands: the one that gives several results, if `node` picks one."""
    return node.args[0] if node.target is operator.getitem else node


def core_ops(draft: Draft) -> dict[str, tuple[str, ...]]:
    """For each float node, by name: the ops between its operands and its result. Views count only if they are all."""
    values, found = _imported(draft), {}
    for node in draft.graph.nodes:
        if node.op != "call_function" or not _is_float(result := values[node.name]):
            continue
        operands = maker(node).all_input_nodes
        edge = {value for x in operands if isinstance(value := values[x.name], Value)}
        data = {value for x in operands if _is_float(value := values[x.name]) and draft.stored(x) is None}
        names = [part.op.name for part in _parts(result, edge, data or edge, {})]
        if op_name(node) and node.target not in CASTS and dtype_of(node) in HALVES:  # widening it drops its casts
            names = [name for name in names if name != "convert"]
        if names or result in edge:
            found[node.name] = (*(name for name in names if name not in VIEWS),) or (*names[-1:],) or (NOTHING,)
    return found


def _is_float(value: Any) -> bool:
    return isinstance(value, Value) and is_float(value.dtype)


def _parts(value: Value, edge: set[Value], data: set[Value], seen: dict[Value, list[Node]]) -> list[Node]:
    """The nodes that compute `value` from `data`, less those that only prepare a constant."""
    if value not in seen:
        node = None if value in edge else value.producer
        before = [part for x in (node.inputs if node else ()) for part in _parts(x, edge, data, seen)]
        seen[value] = [*dict.fromkeys(before), node] if node and (before or data.intersection(node.inputs)) else []
    return seen[value]


def _imported(draft: Draft) -> dict[str, Any]:
    """Each node's value. What the importer refuses has one with no producer."""
    module = torch.fx.GraphModule(draft.module, copy.deepcopy(draft.graph))
    *nodes, output = module.graph.nodes
    output.args = (nodes,)
    graph = Graph()
    sizes, inputs = Sizes(draft.source, graph), {}
    for node in sorted(draft.placeholders, key=lambda node: draft.inputs[node.name].kind != InputKind.USER_INPUT):
        spec = draft.inputs[node.name]
        try:
            is_given = spec.kind == InputKind.USER_INPUT
            inputs[node] = user_input(graph, sizes, node, spec.arg)[0] if is_given else _held(graph, sizes, node)
        except Refusal:
            inputs[node] = FAILED
    values = Importer(Scope(graph, sizes), {}).walk(module, [inputs[node] for node in draft.placeholders])
    return {node.name: value for node, value in zip(draft.graph.nodes, values, strict=False)}


def _held(graph: Graph, sizes: Sizes, node: Any) -> Any:
    example = node.meta.get("val")
    return graph.input(node.name, sizes.type(example)) if isinstance(example, torch.Tensor) else FAILED
