"""Matrix products in groups whose sizes are data, as in a mixture of experts.

Group i runs from ends[i - 1], or from 0, to ends[i]. Neither op has an expansion, which would do every group's work
for all the data.
"""

from itertools import pairwise

import numpy as np

from delegate_sdk.errors import InputError
from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Kernel, Op, to_real, to_stored
from delegate_sdk.ir.types import Array, TensorType, require, shapes_may_match
from delegate_sdk.ops.indexing import real_rows
from delegate_sdk.ops.registry import common_dtype, register, suits_as_weight


def _groups(ends: Array, size: int) -> list[tuple[int, slice]]:
    """Those that are not empty, with their numbers."""
    edges = [0, *ends.tolist()]
    if edges[-1] > size or edges != sorted(edges):
        shown = np.array2string(ends, threshold=12, separator=", ")
        raise InputError(f"offsets must never fall, and stay between 0 and {size}; got {shown}")
    return [(number, slice(*pair)) for number, pair in enumerate(pairwise(edges)) if pair[0] < pair[1]]


def _check_ends(ends: TensorType) -> None:
    require(ends.rank == 1 and ends.dtype.kind == "i", "the ends are a vector of signed integers")


@register
class ExpertLinear(Op):
    """Each group of the rows of x[M, K] times its own weight[E, N, K] transposed, by ends[E]. Later rows give zeros.

    Beside a float32 x, the weight may have 16 bits. That of an empty group is never read.
    """

    name = "expert_linear"

    def infer(self, x: TensorType, weight: TensorType, ends: TensorType) -> TensorType:
        _check_ends(ends)
        require(x.rank == 2 and weight.rank == 3, "it takes a matrix, and a stack of them")
        require(shapes_may_match(weight.shape[::2], (*ends.shape, x.shape[1])), "the weight's sizes do not fit")
        require(suits_as_weight(weight, common_dtype(x, kinds="f")), "the weight has another dtype")
        return TensorType(x.dtype, (x.shape[0], weight.shape[1]))

    def kernel(self, node: Node) -> Kernel:
        x_type, type_, _ = (value.type for value in node.inputs)

        def run(x: Array, weight: Array, ends: Array) -> list[Array]:
            x = to_real(x, x_type)
            result = np.zeros((len(x), weight.shape[1]), x.dtype)
            for expert, rows in _groups(ends, len(x)):
                real = real_rows(weight, type_, np.array(expert)) if type_.quant else to_real(weight[expert], type_)
                np.matmul(x[rows], real.T, out=result[rows])
            return [to_stored(result, node.output.type)]

        return run

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.output.type.size * node.inputs[0].shape[1]


@register
class SegmentMatMul(Op):
    """a[M, K] times b[K, N], summed over each group of the K apart, by ends[G]: [G, M, N]."""

    name = "segment_matmul"

    def infer(self, a: TensorType, b: TensorType, ends: TensorType) -> TensorType:
        _check_ends(ends)
        require(a.rank == b.rank == 2, "the operands are matrices")
        require(shapes_may_match(a.shape[1:], b.shape[:1]), "the inner sizes differ")
        return TensorType(common_dtype(a, b, kinds="f"), (*ends.shape, a.shape[0], b.shape[1]))

    def evaluate(self, a: Array, b: Array, ends: Array) -> Array:
        result = np.zeros((len(ends), len(a), b.shape[1]), a.dtype)
        for number, part in _groups(ends, len(b)):
            np.matmul(a[:, part], b[part], out=result[number])
        return result

    def arithmetic(self, node: Node) -> Dim:
        return 2 * node.inputs[0].type.size * node.inputs[1].shape[1]
