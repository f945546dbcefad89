"""Ops along axes: reductions, softmax, norms, attention, and the choice of quantization parameters."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value
from delegate_xnnpack_like.builder import Builder, Table, Tensor
from delegate_xnnpack_like.fusion import FLOAT32, Chain
from delegate_xnnpack_like.lowerings.elementwise import floats, stored
from delegate_xnnpack_like.lowerings.rules import MAX_RANK, Lowering, lowers, not_real, unless

_REDUCTIONS = {"sum": "add", "mean": "mean", "max": "maximum", "min": "minimum"}
# The ops that are one operator on float operands: its kind, and its options.
_KINDS: dict[str, tuple[str, Callable[[Any], Table]]] = {
    **dict.fromkeys(_REDUCTIONS, ("Reduce", lambda op: {"op": _REDUCTIONS[op.name], "axes": op.axes})),
    **dict.fromkeys(("layer_norm", "rms_norm"), ("Normalize", lambda op: {"eps": op.eps})),
    "softmax": ("Softmax", lambda op: {"axis": op.axis}),
    "attention": ("Attention", lambda op: {"scale": op.scale, "causal": op.causal}),
    "matmul": ("MatMul", lambda op: {}),
}


def _with_last(value: Value, axes: Collection[int]) -> list[int]:
    return sorted(range(value.type.rank), key=lambda axis: axis in axes)


@lowers(*_KINDS)
def lower_on_floats(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        (kind, make_options), (x, *rest) = _KINDS[node.op.name], node.inputs
        options = make_options(node.op)
        order = _with_last(x, [options.get("axis", -1)]) if kind in ("Softmax", "Normalize") else None
        operands = floats(b, x, order), *(floats(b, value) for value in rest)
        return stored(b, b.add(kind, operands, FLOAT32, node.output.shape, **options), node.output.type)

    if node.op.name == "matmul" and node.output.type.rank == MAX_RANK:
        return Decline(f"the kernel takes ranks below {MAX_RANK}")
    masks = [value for value in node.inputs[3:] if value.dtype.kind == "b"]
    return unless(not_real(*(value for value in (*node.inputs, node.output) if value not in masks)), lower)


@lowers("grouped_attention")
def lower_grouped_attention(node: Node) -> Lowering | Decline:
    def lower(b: Builder, chain: Chain) -> Tensor:
        operands = [b.tensor(x) if at in (1, 2) else floats(b, x) for at, x in enumerate(node.inputs)]
        result = b.add("GroupedAttention", operands, FLOAT32, node.output.shape, **node.op.attributes)
        return stored(b, result, node.output.type)

    quantized = any(value.quant for value in (*node.inputs, node.output))
    return unless(Decline("its operands are quantized") if quantized else None, lower)


@lowers("choose_qparams")
def lower_choose_qparams(node: Node) -> Lowering | Decline:
    op, x = node.op, node.inputs[0]
    assert isinstance(op, ops.ChooseQParams)

    def lower(b: Builder, chain: Chain) -> dict[Value, Tensor]:
        values = (*node.outputs, *(member.output for member in chain.nodes[1:]))
        types = [(value.dtype, value.shape) for value in values]
        results = b.add_several("ChooseScales", [floats(b, x, _with_last(x, op.axes))], types, **op.attributes)
        results[1] = results[1]._replace(bounds=(op.qmin, op.qmax))
        return dict(zip(values, results, strict=True))

    if node.output.quant or max(-op.qmin, op.qmax) > np.iinfo(np.uint16).max:
        return Decline("the kernel chooses float32 scales for codes of up to 16 bits")
    return unless(not_real(x), lower)
