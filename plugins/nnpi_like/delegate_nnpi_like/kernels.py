"""Turns a task's nodes into steps. Each kernel covers the first few nodes that it is given, or passes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from delegate_nnpi_like.epilogue import finish, has_byte_codes, tabulate
from delegate_nnpi_like.products import float_rows, product
from delegate_nnpi_like.workspace import Step, Workspace
from delegate_sdk.ir import Node

_Covered = tuple[list[Step], int]


def _quantize(nodes: Sequence[Node], space: Workspace) -> _Covered | None:
    node, quant = nodes[0], nodes[0].output.quant
    if node.op.name != "quantize" or quant is None or node.inputs[0].quant or not has_byte_codes(node.output):
        return None
    rows, steps = float_rows(node.inputs[0], 0, space, contiguous=True)
    parameters = np.zeros((3, rows.shape[1]))
    parameters[1] = quant.inverse_scale
    last, covered = finish(rows[None], parameters, nodes, space)
    return steps + last, covered


def _look_up(nodes: Sequence[Node], space: Workspace) -> _Covered | None:
    x = nodes[0].inputs[0] if nodes[0].inputs else None
    if x is None or not has_byte_codes(x) or not x.shape:
        return None
    table, result, covered = tabulate(x, nodes)
    if not covered:
        return None
    return [partial(table.take, space.memory[x].view(np.uint8), None, space.memory[result], "clip")], covered


def _by_definition(nodes: Sequence[Node], space: Workspace) -> _Covered:
    """The op's own numpy meaning."""
    node = nodes[0]
    kernel = node.op.kernel(node)
    operands, outputs = ([space.memory[value] for value in group] for group in (node.inputs, node.outputs))

    def step() -> None:
        for out, result in zip(outputs, kernel(*operands), strict=True):
            np.copyto(out, result)

    return [step], 1


def task_steps(nodes: Sequence[Node], space: Workspace) -> list[Step]:
    steps: list[Step] = []
    while nodes:
        more, covered = (
            product(nodes, space) or _quantize(nodes, space) or _look_up(nodes, space) or _by_definition(nodes, space)
        )
        steps, nodes = steps + more, nodes[covered:]
    return steps
