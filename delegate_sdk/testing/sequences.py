"""Recipes for layers that walk along their rows: recurrences, and products in groups."""

from collections.abc import Sequence

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Dim, TensorType, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import FLOAT16, FLOAT32, INT32, INT64
from delegate_sdk.testing.sketch import WIDTHS, Sketch


def _weight(s: Sketch, *shape: int) -> Value:
    """Its last two axes are outputs and inputs."""
    spread = shape[-1] ** -0.5
    if s.scheme.dtype == FLOAT32 and not s.scheme.weight_bits and (half := s.pick((0, 0, 0, 0, 1, 2))):
        return s.plain(shape, (FLOAT16, BFLOAT16)[half - 1], True, spread=spread)
    return s.weight(shape, len(shape) - 2, groups=True, spread=spread)


def recurrent(s: Sketch, op: ops.Recurrent) -> Sequence[Value]:
    directions, steps, batch, hidden = s.pick((1, 2)), s.size((1, 2, 3, 5)), s.size(), s.pick(WIDTHS[:-1])
    projects = op.states == 2 and s.pick((False, False, True))
    width, columns = s.pick(WIDTHS[:-1]) if projects else hidden, op.gates * hidden
    operands = [
        s.plain((directions, batch, n), s.scheme.dtype, s.flag(), spread=0.3) for n in (width, hidden)[: op.states]
    ]
    for _ in range(directions):
        operands += [s.tensor((steps, batch, columns)), _weight(s, columns, width), s.parameter(columns)]
        operands += [_weight(s, width, hidden)] if projects else []
    return s.graph.add_node(op, operands).outputs


def _ends(s: Sketch, groups: int, size: Dim) -> Value:
    """Some groups are empty, and the last may end early."""
    type_ = TensorType(s.pick((INT32, INT64)), (groups,))
    return s.operand(type_, lambda shape: np.sort(s.random.integers(0, s.least(size) + 1, shape)), constant=False)


def expert_linear(s: Sketch) -> Value:
    experts, rows, depth = s.pick((1, 2, 3, 8)), s.size(WIDTHS[4:]), s.pick(WIDTHS)
    x, weight = s.tensor((rows, depth)), _weight(s, experts, s.pick(WIDTHS), depth)
    return s.add(ops.ExpertLinear(), x, weight, _ends(s, experts, rows))


def segment_matmul(s: Sketch) -> Value:
    depth = s.size(WIDTHS[4:])
    a, b = s.tensor((s.pick(WIDTHS), depth)), s.tensor((depth, s.pick(WIDTHS)), s.flag())
    return s.add(ops.SegmentMatMul(), a, b, _ends(s, s.pick((1, 2, 5)), depth))
