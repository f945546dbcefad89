"""Rules that remove work without changing a bit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.errors import InputError
from delegate_sdk.ir import Decline, Graph, Node, Quantization, TensorType, Value
from delegate_sdk.ir.types import is_float
from delegate_sdk.passes.engine import Replacement, Rule, rule

# How much one folded constant may add to the file. Larger masks and tables are computed at run time.
FOLDING_ALLOWANCE_BYTES = 1 << 16

# Given that the result's type is the operand's, whether the op does nothing.
_IS_IDENTITY: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("reshape", "expand", "convert", "concat", "pad", "rescale", "reinterpret"), lambda op: True),
    "permute": lambda op: list(op.axes) == sorted(op.axes),
    "slice": lambda op: op.start == 0 and op.step == 1,
}


@rule(*_IS_IDENTITY)
def drop_identity(graph: Graph, node: Node) -> Replacement:
    """op(x) -> x, where the op changes nothing."""
    x = node.inputs[0]
    return x if x.type == node.output.type and _IS_IDENTITY[node.op.name](node.op) else None


def keeps_codes(node: Node) -> bool:
    """Whether a view only moves what is stored. With the same per-axis scales on both sides it requantizes."""
    quant = node.output.quant
    return (
        quant == node.inputs[0].quant and node.output.dtype == node.inputs[0].dtype and (not quant or quant.per_tensor)
    )


def moves_exactly(type_: TensorType) -> bool:
    """Whether a view that takes the scales along keeps each code, which it may dequantize and quantize again."""
    if type_.quant is None or type_.quant.per_tensor:
        return True
    scale, zero_point = np.abs(type_.quant.scale), np.abs(type_.quant.zero_point)
    return bool(type_.dtype.itemsize <= 2 and ((scale > 1e-30) & (scale < 1e30) & (zero_point < 1 << 16)).all())


@rule("reshape")
def merge_reshapes(graph: Graph, node: Node) -> Replacement:
    """reshape(reshape(x)) -> reshape(x)"""
    inner = node.inputs[0].made_by("reshape")
    if inner is None or not keeps_codes(inner):
        return None
    return graph.add(node.op, inner.inputs[0], like=node.output.type)


@rule("permute")
def merge_permutes(graph: Graph, node: Node) -> Replacement:
    """permute(permute(x)) -> permute(x)"""
    inner = node.inputs[0].made_by("permute")
    if inner is None or not keeps_codes(inner):
        return None
    assert isinstance(node.op, ops.Permute) and isinstance(inner.op, ops.Permute)
    axes = tuple(inner.op.axes[axis] for axis in node.op.axes)
    return graph.add(ops.Permute(axes), inner.inputs[0], like=node.output.type)


@rule("convert")
def drop_round_trip(graph: Graph, node: Node) -> Replacement:
    """convert(convert(x)) -> convert(x), where the first cast loses nothing."""
    inner = node.inputs[0].made_by("convert")
    if inner is None or inner.output.quant:
        return None
    x, middle = inner.inputs[0], inner.output.dtype
    source = x.type.real.dtype
    # numpy calls int64 -> float64 safe, and float -> integer casts differ from integer ones when out of range.
    if is_float(source) != is_float(middle) or not np.can_cast(source, middle, "safe"):
        return Decline(f"the cast from {source} to {middle} may change values")
    return graph.add(node.op, x, like=node.output.type)


def permuted_quantization(quant: Quantization, axes: tuple[int, ...]) -> Quantization:
    return (
        quant
        if quant.per_tensor
        else quant.with_parameters(quant.scale.transpose(axes), quant.zero_point.transpose(axes))
    )


def constant_folder(allowance_bytes: float) -> Rule:
    """op(constants) -> constant, unless the graph's constants would grow by more than `allowance_bytes`."""

    @rule()
    def fold_constants(graph: Graph, node: Node) -> Replacement:
        if not all(v.is_constant for v in node.inputs) or not all(v.type.is_static for v in node.outputs):
            return None
        if not node.op.is_static:
            return Decline("it depends on a size that is known only at run time")
        # A reshape's bytes are its operand's, which the file stores once.
        if node.op.name not in ("reshape", "reinterpret") or node.output.dtype != node.inputs[0].dtype:
            freed = sum(stored_bytes(v) for v in set(node.inputs) if graph.sole_user(v))
            # Whoever stored a weight in four bits wants it small, and as floats it is eight times the size.
            unpacks = not node.output.quant and any(v.quant and v.quant.qmax - v.quant.qmin < 16 for v in node.inputs)
            if sum(map(stored_bytes, node.outputs)) - freed > allowance_bytes / (64 if unpacks else 1):
                return Decline("the result is much larger than its operands")
        try:
            with np.errstate(all="ignore"):
                results = node.op.kernel(node)(*(value.data for value in node.inputs))
        except InputError as error:
            return Decline(f"it fails, as it will at run time: {error}")
        return [graph.constant(data, quant=old.quant) for data, old in zip(results, node.outputs, strict=True)]

    return fold_constants


def stored_bytes(value: Value) -> int:
    return int(np.prod(value.type.static_shape)) * value.dtype.itemsize


def merge_duplicates(graph: Graph) -> bool:
    """Common subexpressions: keeps one of the nodes that compute the same thing. Returns whether any went."""
    seen: dict[object, Node] = {}
    changed = False
    for node in graph.nodes:
        key = (node.op, tuple(map(_identity, node.inputs)), tuple(value.type for value in node.outputs))
        first = seen.setdefault(key, node)
        if first is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                graph.replace(old, new)
            graph.remove(node)
            changed = True
    return changed


def _identity(value: Value) -> object:
    if not value.is_constant:
        return value
    return value.type, value.data.tobytes() if stored_bytes(value) <= 64 else id(value.storage)


CLEANUP_RULES = (drop_identity, merge_reshapes, merge_permutes, drop_round_trip)
