"""Branches and loops that change a tensor from outside, such as a buffer. PyTorch cannot remove those writes.

So the body writes to a copy, and returns it. A loop carries that copy, and afterwards it is written to the tensor.
"""

import itertools
import operator
from typing import Any

import torch

from delegate_sdk.frontend.aliases import body_operands, modules_of
from delegate_sdk.frontend.tensors import Refusal

WRITTEN = "delegate_sdk.written"  # in the metadata of a body's input


def hoist_writes(module: Any) -> None:
    """For the module's own nodes, once its bodies are done."""
    for node in list(module.graph.nodes):
        bodies = modules_of(node) if body_operands(node) else []
        inputs = [body.graph.find_nodes(op="placeholder") for body in bodies]
        if written := sorted({i for own in inputs for i, x in enumerate(own) if x.meta.get(WRITTEN)}):
            targets = [body_operands(node)[index] for index in written]
            is_branch = node.target.name() == "cond"
            first = len(node.meta["val"]) if is_branch else _carry(node, inputs, written)
            for body, own in list(zip(bodies, inputs, strict=True))[0 if is_branch else -1 :]:
                _return_copies(body.graph, [own[index] for index in written])
            _write_back(node, targets, first)
            for body in (*bodies, module):
                body.recompile()


def _carry(node: Any, inputs: list[list[Any]], written: list[int]) -> int:
    """Has a while loop carry those operands after its own. Returns the position of the first."""
    count, operands = len(node.args[2]), body_operands(node)
    if node.target.name() != "while_loop" or written[0] < count or any(x.meta.get(WRITTEN) for x in inputs[0]):
        raise Refusal(f"{node.name} changes what it carries, scans or tests in place; clone that first")
    rest = [index for index in range(count, len(operands)) if index not in written]
    carried = (*node.args[2], *(operands[index] for index in written))
    node.args, node.kwargs = (*node.args[:2], carried, tuple(operands[index] for index in rest)), {}
    for own in inputs:
        order = [*own[:count], *(own[index] for index in (*written, *rest))]
        for before, after in itertools.pairwise([own[0].prev, *order]):
            before.append(after)
    return count


def _return_copies(graph: Any, written: list[Any]) -> None:
    copies = []
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for original in written:
            copies.append(graph.call_function(torch.ops.aten.clone.default, (original,)))
            original.replace_all_uses_with(copies[-1], lambda user: user is not copies[-1])
    graph.output_node().args = ((*graph.output_node().args[0], *copies),)


def _write_back(node: Any, targets: list[Any], position: int) -> None:
    with node.graph.inserting_before(node.next):
        for index, target in enumerate(targets, position):
            result = node.graph.call_function(operator.getitem, (node, index))
            node.graph.call_function(torch.ops.aten.copy_.default, (target, result))
