"""What the chip has, and why it declines the rest."""

from delegate_sdk import ops
from delegate_sdk.ir import Decline, Node, Value

MAX_RANK = 6
_FLOATS, _CODES = ("float32", "float16"), ("int8", "uint8")
_MOVES = "reshape permute slice concat expand"
# op: the dtypes that it takes unquantized
_KERNELS = {
    name: dtypes
    for names, dtypes in {
        "linear conv matmul quantize dequantize rescale convert": _FLOATS,
        "add sub mul div maximum minimum neg abs exp log sqrt rsqrt reciprocal erf": _FLOATS,
        "relu clamp leaky_relu elu sigmoid tanh silu hardsigmoid hardswish gelu gelu_tanh": _FLOATS,
        "softmax layer_norm rms_norm batch_norm sum mean max min max_pool avg_pool adaptive_avg_pool pad": _FLOATS,
        "where eq ne lt le gt ge": (*_FLOATS, "bool"),
        "reinterpret": _CODES,
        _MOVES: (*_FLOATS, *_CODES, "bool"),
    }.items()
    for name in names.split()
}


def weight_problem(node: Node) -> Decline | None:
    """Why a quantized weight is not for this chip. Dequantized it would be, but many times the size."""
    if not isinstance(node.op, ops.Weighted) or (weight := node.inputs[1]).quant is None:
        return None
    if not weight.quant.per_channel(weight.shape, node.op.weight_axis):
        return Decline(f"the weight is quantized {weight.quant}; the chip has one scale for each output channel")
    return None


def check(node: Node) -> Decline | None:
    name = node.op.name
    if name not in _KERNELS:
        return Decline(f"no kernel for {name}")
    if (problem := weight_problem(node)) is not None:
        return problem
    for index, value in enumerate((*node.inputs, *node.outputs)):
        is_parameter = isinstance(node.op, ops.Weighted) and index in (1, 2) and value.is_constant
        if (reason := _value_problem(value, _KERNELS[name], is_parameter)) is not None:
            return Decline(reason)
    return None


def _value_problem(value: Value, plain_dtypes: tuple[str, ...], is_parameter: bool) -> str | None:
    if value.type.rank > MAX_RANK:
        return f"{value.name} has {value.type.rank} axes, and the chip addresses {MAX_RANK}"
    if value.type.size == 0:
        return f"{value.name} is empty"
    if value.dtype.name not in (_CODES if value.quant else plain_dtypes):
        return f"{value.name} is {value.dtype}; the chip computes in quantized int8, float16 and float32"
    if value.quant and not value.quant.per_tensor and not is_parameter:
        return f"{value.name} is quantized {value.quant}; the chip has one scale for each activation"
    if value.quant and abs(value.quant.zero_point).max() > 255:
        return f"{value.name} has a zero point that does not fit 8 bits"
    return None
