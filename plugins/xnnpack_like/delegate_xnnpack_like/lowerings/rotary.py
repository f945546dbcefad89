"""Recognizes a rotary position embedding, which is seven nodes and one pass over memory."""

from delegate_sdk import ops
from delegate_sdk.ir import Node, Value
from delegate_xnnpack_like.fusion import FLOAT32


def _operands(value: Value, name: str) -> tuple[Value, ...]:
    node = value.made_by(name)
    return node.inputs if node and all(x.dtype == FLOAT32 for x in (value, *node.inputs)) else ()


def _turned(value: Value) -> Value | None:
    """x, for concat(-x[..., half:], x[..., :half])."""
    parts, last = _operands(value, "concat"), value.type.rank - 1
    if len(parts) != 2 or not (negated := _operands(parts[0], "neg")) or not (whole := _operands(parts[1], "slice")):
        return None
    half = parts[1].shape[-1]
    for part, start in ((negated[0], half), (parts[1], 0)):
        if (
            _operands(part, "slice") != whole
            or not part.producer
            or part.producer.op != ops.Slice(last, start, half, 1)
        ):
            return None
    return whole[0] if whole[0].shape == value.shape and value.shape[-1] == 2 * half else None


def rotation(node: Node) -> tuple[Value, Value, Value] | None:
    """(x, cos, sin), if the node is x * cos + concat(-x[..., half:], x[..., :half]) * sin."""
    products = [_operands(term, "mul") for term in _operands(node.output, "add")]
    for straight, crossed in (products, products[::-1]) if products and all(products) else ():
        for turned, sin in (crossed, crossed[::-1]):
            if (x := _turned(turned)) and x in straight and x.shape == node.output.shape:
                return x, straight[straight[0] is x], sin
    return None
