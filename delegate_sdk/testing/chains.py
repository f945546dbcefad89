"""Recipes for short chains: what backends fuse, and regions with several inputs and outputs."""

from delegate_sdk import ops
from delegate_sdk.ir import Op, Value
from delegate_sdk.ir.types import FLOAT16, FLOAT32
from delegate_sdk.testing import layers, recipes, tables
from delegate_sdk.testing.recipes import Recipe
from delegate_sdk.testing.sketch import WIDTHS, Sketch

_ACTIVATIONS: tuple[Op, ...] = (
    *[ops.OPS["relu"]()] * 4,
    ops.Clamp(0.0, 6.0),
    ops.Clamp(-0.5, 0.75),
    ops.LeakyRelu(0.125),
    *(ops.OPS[name]() for name in ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish")),
)
_VIEWS = (recipes.reshape, recipes.permute, recipes.slice_, recipes.concat, recipes.pad)


def _activation(s: Sketch, x: Value) -> Value:
    return s.add(s.pick(_ACTIVATIONS), x)


def _binary(s: Sketch, a: Value, b: Value) -> Value:
    return s.add(ops.OPS[s.pick(("add", "add", "mul", "sub"))](), *s.pick(((a, b), (b, a))))


def _tapped(s: Sketch, result: Value, inner: Value) -> list[Value]:
    """Sometimes an inner value is an output too, which forbids fusing it away."""
    return [result, inner] if s.pick((False, False, True)) else [result]


def _layer_activation(s: Sketch, convolve: bool) -> list[Value]:
    inner = layers.conv(s, layers.image(s)) if convolve else layers.linear(s, layers.rows(s))
    if convolve and s.flag():
        inner = layers.batch_norm(s, inner)
    return _tapped(s, _activation(s, inner), inner)


def _residual(s: Sketch, convolve: bool) -> list[Value]:
    x = layers.image(s) if convolve else layers.rows(s)
    inner = layers.conv(s, x, same=True) if convolve else layers.linear(s, x, s.least(x.shape[-1]))
    total = _binary(s, inner, x if s.flag() else s.tensor(s.broadcastable(x.shape), s.flag()))
    return _tapped(
        s, layers.norm(s, total, ops.LayerNorm) if s.pick((False, False, True)) else _activation(s, total), inner
    )


def _bounded(s: Sketch, convolve: bool) -> Value:
    """A layer whose results often pass 6, so that a relu6's upper bound matters."""
    inner = layers.conv(s, layers.image(s, 2), gain=8) if convolve else layers.linear(s, layers.rows(s), gain=8)
    return s.add(s.pick((ops.Clamp(0.0, 6.0), ops.Clamp(0.0, 6.0), ops.Clamp(-1.0, 1.0))), inner)


def _beside_conv(s: Sketch) -> Value:
    """A convolution's result may be in the chip's layout, and the other operand is in PyTorch's."""
    inner = layers.conv(s, layers.image(s, 2), same=True)
    other = s.tensor(inner.shape, s.pick((False, False, True)), like=inner if s.flag() else None)
    op = s.pick((*(ops.OPS[name]() for name in ("add", "add", "mul", "sub", "maximum")), ops.Concat(1)))
    return s.add(op, *s.pick(((inner, other), (other, inner))))


def _gated(s: Sketch, convolve: bool) -> Value:
    """A batch of images times a factor for each channel, as in squeeze-and-excite, or for each position."""
    x = layers.conv(s, layers.image(s, 2), same=True) if convolve else layers.image(s, 2)
    kept = s.pick(((0, 1), (0, 1), (1,), (0, 2, 3), (1, 3)))
    gate = s.tensor([size if axis in kept else 1 for axis, size in enumerate(x.shape)], s.pick((False, False, True)))
    return s.add(ops.OPS["mul"](), *s.pick(((x, gate), (gate, x))))


def _mlp(s: Sketch) -> list[Value]:
    hidden = _activation(s, layers.linear(s, layers.rows(s)))
    # Few backends take a cumsum, so this puts a host step between two regions.
    crossed = s.add(ops.CumSum(0), hidden) if s.pick((False, False, True)) else hidden
    return _tapped(s, layers.linear(s, crossed), hidden)


def _gate(s: Sketch) -> list[Value]:
    x, width = layers.rows(s), s.pick(WIDTHS)
    left, right = layers.linear(s, x, width), layers.linear(s, x if s.flag() else s.tensor(x.shape), width)
    return [_binary(s, _activation(s, left), right)] if s.flag() else [left, right]


def _classifier(s: Sketch) -> list[Value]:
    x = _activation(s, layers.conv(s, layers.image(s, 2), same=True))
    pooled = layers.pool(s, x, s.flag()) if s.flag() else layers.conv(s, x)
    mean = s.add(s.pick((ops.AdaptiveAvgPool((1, 1)), ops.OPS["mean"]((2, 3)))), pooled)
    return _tapped(s, layers.linear(s, s.add(ops.Reshape(mean.shape[:2]), mean)), pooled)


def _conv_view(s: Sketch) -> Value:
    """A layout pass must carry its layout through the view, or undo it."""
    x = layers.conv(s, layers.image(s, 2), same=True)
    return _activation(s, s.pick((*_VIEWS, layers.resize))(s, x))


def _softmax_product(s: Sketch) -> list[Value]:
    scores = layers.matmul(s)
    weights = s.add(ops.Softmax(scores.type.rank - 1), scores)
    values = s.tensor((*scores.shape[:-2], scores.shape[-1], s.pick(WIDTHS)))
    return _tapped(s, s.add(ops.MatMul(), weights, values), weights)


def _pointwise(s: Sketch) -> list[Value]:
    shape = s.shape()
    values = [s.tensor(shape), s.tensor(shape)]
    values.append(s.add(ops.OPS["sub"](), *values))
    for _ in range(s.pick((1, 2, 3))):
        values.append(_binary(s, values[-1], s.pick(values)) if s.flag() else _activation(s, values[-1]))
    return [values[-1], s.pick(values[2:])]


def _views(s: Sketch) -> list[Value]:
    inner = _activation(s, s.pick(_VIEWS)(s, s.tensor(s.shape((2, 3, 4)))))
    return _tapped(s, s.pick(_VIEWS)(s, s.pick(_VIEWS)(s, inner)), inner)


def _recodes(s: Sketch) -> list[Value]:
    graph, x = s.graph, s.tensor(s.shape())
    x = graph.add(ops.Convert(FLOAT32), x) if x.dtype != FLOAT32 else x
    inner = codes = graph.add(ops.Quantize(), x, like=recipes.coded_type(s, x.shape))
    if s.flag():
        codes = graph.add(ops.Rescale(), codes, like=recipes.coded_type(s, x.shape))
    real = graph.add(ops.Dequantize(), codes)
    real = recipes.reshape(s, real) if s.flag() else real
    return _tapped(s, graph.add(ops.Convert(FLOAT16), real) if s.flag() else real, inner)


LINEAR_CHAINS: dict[str, Recipe] = {
    "linear+activation": lambda s: _layer_activation(s, convolve=False),
    "linear+residual": lambda s: _residual(s, convolve=False),
    "linear+linear": _mlp,
    "linear+gate": _gate,
}
CHAINS: dict[str, Recipe] = {
    **LINEAR_CHAINS,
    "conv+activation": lambda s: _layer_activation(s, convolve=True),
    "conv+residual": lambda s: _residual(s, convolve=True),
    "linear+clamp": lambda s: _bounded(s, convolve=False),
    "conv+clamp": lambda s: _bounded(s, convolve=True),
    "conv+operand": _beside_conv,
    "conv+gate": lambda s: _gated(s, convolve=True),
    "mul+broadcast": lambda s: _gated(s, convolve=False),
    "conv+view": _conv_view,
    "conv+pool+linear": _classifier,
    "matmul+softmax": _softmax_product,
    "sub+pointwise": _pointwise,
    "view+view": _views,
    "quantize+dequantize": _recodes,
    "dequantize_rowwise+lookup": tables.lookup,
}
