"""How each op splits: which axis of each operand goes with an axis of its result."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from delegate_sdk import ops
from delegate_sdk.ir import Node, Op, TensorType

Kind: TypeAlias = Literal["data", "model"]


class Way(NamedTuple):
    axis: int  # of the result
    operand_axes: tuple[int | None, ...]  # None: every chunk reads all of it
    unit: int = 1  # chunks hold a multiple of this many indices

    def chunk_op(self, node: Node, size: int) -> Op:
        return node.op.replace(groups=size // self.unit) if self.splits_groups(node) else node.op

    def splits_groups(self, node: Node) -> bool:
        return isinstance(node.op, ops.Conv) and node.op.groups > 1 and self.axis == 1


def _broadcast_axes(node: Node, axis: int) -> list[int | None]:
    result = node.output.type
    own = [axis - result.rank + value.type.rank for value in node.inputs]
    return [a if a >= 0 and v.shape[a] == result.shape[axis] else None for a, v in zip(own, node.inputs, strict=True)]


def elementwise_way(node: Node, axis: int) -> Way | None:
    return Way(axis, tuple(_broadcast_axes(node, axis))) if axis < node.output.type.rank else None


def _linear(node: Node, kind: Kind) -> Way | None:
    last = node.output.type.rank - 1
    if kind == "model":
        return Way(last, (None, 0, 0))
    return Way(0, (0, None, None)) if last else None


def _conv(node: Node, kind: Kind) -> Way | None:
    assert isinstance(node.op, ops.Conv)
    if kind == "data":
        return Way(0, (0, None, None))
    groups = node.op.groups
    return Way(1, (None, 0, 0)) if groups == 1 else Way(1, (1, 0, 0), node.output.type.static_shape[1] // groups)


def _matmul(node: Node, kind: Kind) -> Way | None:
    axis, rank = int(kind == "model"), node.output.type.rank
    left, right = _broadcast_axes(node, axis)
    return Way(axis, (None if axis == rank - 1 else left, None if axis == rank - 2 else right))


_WAYS: dict[str, Callable[[Node, Kind], Way | None]] = {"linear": _linear, "conv": _conv, "matmul": _matmul}


def way_to_split(node: Node, kind: Kind) -> Way | None:
    if node.op.elementwise:
        return elementwise_way(node, int(kind == "model"))
    return _WAYS[node.op.name](node, kind) if node.op.name in _WAYS else None


def block_size(type_: TensorType, axis: int) -> int:
    """How many indices of `axis` share their scales and so must stay together; 1 if all of them do."""
    blocks = 1 if type_.quant is None or type_.quant.per_tensor else type_.quant.scale.shape[axis]
    return 1 if blocks == 1 else type_.static_shape[axis] // blocks


def sliced_type(type_: TensorType, axis: int, start: int, size: int) -> TensorType:
    """The type of a slice, with its share of the scales."""
    quant = type_.quant
    if quant and not quant.per_tensor and quant.scale.shape[axis] > 1:
        block = block_size(type_, axis)
        index = (*[slice(None)] * axis, slice(start // block, (start + size) // block))
        quant = quant.with_parameters(quant.scale[index], quant.zero_point[index])
    return TensorType(type_.dtype, (*type_.shape[:axis], size, *type_.shape[axis + 1 :]), quant)


def chunk_sizes(size: int, count: int, unit: int = 1) -> list[int] | None:
    """`count` near-equal multiples of `unit`, the larger first and the last cut short; None if there are too few."""
    each, larger = divmod(-(-size // unit), count)
    if not each:
        return None
    sizes = [(each + (index < larger)) * unit for index in range(count)]
    sizes[-1] -= sum(sizes) - size
    return sizes
