"""Recipes for single ops whose operands must fit each other in ways that guessing would rarely find."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from delegate_sdk import ops
from delegate_sdk.ir import Dim, Quantization, TensorType, Value, dims
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.types import BOOL, FLOAT32, INT8, INT64, UINT8, is_float
from delegate_sdk.ops.movement import resized
from delegate_sdk.testing import layers, sequences, tables
from delegate_sdk.testing.generic import guess
from delegate_sdk.testing.sketch import SMALL, WIDTHS, Sketch

Recipe: TypeAlias = Callable[[Sketch], Value | Sequence[Value]]


def _any(s: Sketch, ranks: Sequence[int] = (1, 2, 3, 4)) -> Value:
    s.allow_extremes()
    return s.tensor(s.shape(ranks))


def _rows(s: Sketch) -> Value:
    if not s.scheme.dynamic:  # a scale chosen from NaN has no meaning
        s.allow_extremes()
    return layers.rows(s)


def _image(s: Sketch) -> Value:
    s.allow_extremes()
    return layers.image(s)


def _axis(s: Sketch, x: Value) -> int:
    return s.pick(range(x.type.rank)[::-1])


def reshape(s: Sketch, x: Value) -> Value:
    cut = s.pick(range(x.type.rank + 1))
    shape = s.pick(((dims.product(x.shape[:cut]), dims.product(x.shape[cut:])), x.shape[::-1], (x.type.size,)))
    return s.add(ops.Reshape(shape), x)


def permute(s: Sketch, x: Value) -> Value:
    left = list(range(x.type.rank))[::-1]
    return s.add(ops.Permute(tuple(left.pop(s.pick(range(len(left)))) for _ in x.shape)), x)


def _window(s: Sketch, x: Value) -> tuple[int, Dim, Dim, int]:
    axis = _axis(s, x)
    least, step = max(s.least(x.shape[axis]), 1), s.pick((1, 1, 2, 3))
    start = s.pick(range(least))
    to_end = (x.shape[axis] - start,) * (step == 1)
    return axis, start, s.pick((*range(1, (least - start - 1) // step + 2), *to_end)), step


def slice_(s: Sketch, x: Value) -> Value:
    return s.add(ops.Slice(*_window(s, x)), x)


def concat(s: Sketch, x: Value) -> Value:
    axis, like = _axis(s, x), s.pick((x, x, x, None))
    parts = [s.tensor(resized(x.shape, axis, s.size()), s.flag(), like=like) for _ in range(s.pick((1, 2, 4)))]
    return s.add(ops.Concat(axis), x, *parts)


def pad(s: Sketch, x: Value) -> Value:
    mode, first = s.pick(("constant", "constant", "reflect", "edge", "wrap")), s.pick(range(x.type.rank)[::-1])
    most = [0 if i < first else 2 if mode == "constant" else min(s.least(n) - 1, 2) for i, n in enumerate(x.shape)]
    before, after = (tuple(s.pick(range(max(n, 0) + 1)[::-1]) for n in most) for _ in range(2))
    return s.add(ops.Pad(before, after, mode, s.pick((0.0, 1.0)) if mode == "constant" else 0.0), x)


def _expand(s: Sketch) -> Value:
    shape = s.shape()
    x = s.tensor([1 if isinstance(size, int) and s.flag() else size for size in shape])
    return s.add(ops.Expand((s.pick(SMALL),) * s.flag() + shape), x)


def _slice_update(s: Sketch, x: Value) -> Value:
    axis, start, size, step = _window(s, x)
    return s.add(ops.SliceUpdate(axis, start, size, step), x, s.tensor(resized(x.shape, axis, size), like=x))


def _take(s: Sketch) -> Value:
    if s.scheme.weight_bits and not s.scheme.codes:
        x, axis = s.weight((s.pick(WIDTHS), s.pick((*WIDTHS, 64, 96))), groups=True, spread=1), 0
    else:
        x = s.tensor(s.shape((2, 1, 3)), s.flag())
        axis = s.pick(range(x.type.rank))
    wrap = s.flag()
    return s.add(
        ops.Take(axis, wrap), x, s.indices((s.size(), s.pick(SMALL))[: s.pick((1, 2, 0))], x.shape[axis], wrap)
    )


def _put(s: Sketch, x: Value) -> Value:
    axis, count, wrap = _axis(s, x), s.pick(SMALL), s.flag()
    indices = s.indices((count,), x.shape[axis], wrap)
    return s.add(ops.Put(axis, wrap), x, indices, s.tensor(resized(x.shape, axis, count), like=x))


def _index(s: Sketch, x: Value, put: bool) -> Value:
    count, used = s.pick(SMALL), s.pick(range(1, x.type.rank + 1))
    indices = [s.indices((count,), size, negative=True) for size in x.shape[:used]]
    if not put:
        return s.add(ops.Index(), x, *indices)
    accumulate = s.scheme.codes is None and s.flag()
    return s.add(ops.IndexPut(accumulate), x, s.tensor((count, *x.shape[used:]), like=x), *indices)


def _gather(s: Sketch, x: Value) -> Value:
    axis = _axis(s, x)
    return s.add(ops.Gather(axis), x, s.indices(resized(x.shape, axis, s.pick(SMALL)), x.shape[axis]))


def _scatter(s: Sketch, x: Value) -> Value:
    axis, combine = _axis(s, x), s.pick(("last", "sum", "mean", "prod", "max", "min"))
    shape = resized(x.shape, axis, s.pick(SMALL))
    op = ops.Scatter(axis, combine, combine == "last" or s.flag())
    return s.add(op, x, s.indices(shape, x.shape[axis]), s.tensor(shape, like=x))


def _where(s: Sketch, x: Value) -> Value:
    other = s.tensor(s.broadcastable(x.shape), s.flag())
    return s.add(ops.Where(), s.plain(s.broadcastable(x.shape), BOOL, s.flag()), *s.pick(((x, other), (other, x))))


def _convert(s: Sketch) -> Value:
    dtype = s.pick([dtype for dtype in DTYPES.values() if dtype != s.scheme.dtype][::-1])
    if is_float(dtype):  # C leaves a float that does not fit an integer type undefined
        s.allow_extremes(large=True)
    return s.graph.add(ops.Convert(dtype), s.tensor(s.shape(), domain="positive" if dtype.kind == "u" else "any"))


def coded_type(s: Sketch, shape: tuple[Dim, ...]) -> TensorType:
    """int8 or uint8, per tensor or per axis."""
    dtype = s.scheme.codes or s.pick((INT8, UINT8))
    quant, axis = s.quantization(s.pick((-2, -4, 0)), s.pick((3, 1)), dtype), s.pick(range(len(shape)))
    if isinstance(size := shape[axis], int) and size and s.pick((False, False, False, True)):
        factors = [[1 + i / size for i in range(size)]]
        blocks = [size if i == axis else 1 for i in range(len(shape))]
        scale = (quant.scale * factors).astype(FLOAT32).reshape(blocks)
        quant = Quantization(scale, quant.zero_point, quant.qmin, quant.qmax)
    return TensorType(dtype, shape, quant)


def _quantize(s: Sketch) -> Value:
    s.allow_extremes(large=True)
    x = s.tensor(s.shape())
    return s.graph.add(ops.Quantize(), x, like=coded_type(s, x.shape))


def _recode(s: Sketch, name: str) -> Value:
    x = s.codes(coded_type(s, s.shape()))
    if name == "dequantize":
        return s.graph.add(ops.Dequantize(s.scheme.dtype), x)
    return s.graph.add(ops.Rescale(), x, like=coded_type(s, x.shape))


def _reinterpret(s: Sketch) -> Value:
    """Between two ops, since at an edge it only gives the input or output its type."""
    x = s.add(ops.OPS["relu"](), s.codes(coded_type(s, s.shape())))
    plain = s.graph.add(ops.Reinterpret(quantized=False), x)
    return s.graph.add(ops.Convert(FLOAT32), plain)


def _dynamic(s: Sketch, name: str) -> Value | Sequence[Value]:
    codes, scale, zero_point = layers.dynamic_codes(s, s.tensor(s.shape()))
    if name == "dequantize_dynamic":
        return s.graph.add(ops.DequantizeDynamic(s.scheme.dtype), codes, scale, zero_point)
    return (scale, zero_point) if name == "choose_qparams" else (codes, scale, zero_point)


def _from_size(s: Sketch, definition: type[ops.Arange | ops.Size]) -> Value:
    """Added to an input, whose shape is what gives a named dimension its value."""
    x = s.tensor((s.size(WIDTHS),))
    return s.add(ops.OPS["add"](), x, s.add(definition(x.shape[0])))


def _reduction(s: Sketch, name: str) -> Value:
    """Half are global pools, the only kind that many chips have."""
    if s.flag():
        return guess(s, ops.OPS[name])
    x = layers.image(s)
    return s.add(ops.OPS[name](tuple(range(2, x.type.rank))), x)


def _fft(s: Sketch) -> Value:
    """Lengths with small factors, and primes."""
    return s.add(ops.Fft(s.flag()), s.tensor((*s.shape((0, 1, 2)), s.size((8, 1, 2, 12, 7, 60, 64, 67)), 2)))


def _random(s: Sketch) -> Value:
    x = s.plain(s.shape((1, 2, 3, 0)), s.scheme.dtype)
    generator = s.operand(TensorType(INT64, (2,)), lambda shape: s.random.integers(-(2**63), 2**63, shape), False)
    return s.add(ops.OPS["add"](), x, s.add(ops.Random(x.shape, x.dtype), generator))


def _bitcast(s: Sketch) -> Value:
    x = s.plain((*s.shape((0, 1, 2)), 8 * s.size()), s.scheme.dtype)
    return s.add(ops.Bitcast(s.pick([dtype for dtype in DTYPES.values() if dtype.kind in "iu"])), x)


RECIPES: dict[str, Recipe] = {
    **{name: functools.partial(_reduction, name=name) for name in ("mean", "sum", "max")},
    "fft": _fft,
    "random": _random,
    "bitcast": _bitcast,
    "quantize_rowwise": tables.quantize_rowwise,
    "dequantize_rowwise": tables.dequantize_rowwise,
    "embedding_bag": tables.embedding_bag,
    "linear": lambda s: layers.linear(s, _rows(s)),
    "dynamic_linear": lambda s: layers.linear(s, _rows(s)),
    "conv": lambda s: layers.conv(s, _image(s)),
    "conv_transpose": lambda s: layers.conv(s, layers.image(s), transposed=True),
    "lstm": lambda s: sequences.recurrent(s, ops.Lstm()),
    "gru": lambda s: sequences.recurrent(s, ops.Gru()),
    "rnn": lambda s: sequences.recurrent(s, ops.Rnn(s.pick(("tanh", "relu")))),
    "expert_linear": sequences.expert_linear,
    "segment_matmul": sequences.segment_matmul,
    "matmul": layers.matmul,
    "attention": layers.attention,
    "grouped_attention": layers.grouped_attention,
    "grouped_linear": layers.grouped_linear,
    "mixed_linear": layers.mixed_linear,
    "max_pool": lambda s: layers.pool(s, _image(s), average=False),
    "avg_pool": lambda s: layers.pool(s, _image(s), average=True),
    "adaptive_avg_pool": lambda s: layers.adaptive_pool(s, _image(s)),
    "resize": lambda s: layers.resize(s, layers.image(s)),
    "batch_norm": lambda s: layers.batch_norm(s, _any(s, (2, 3, 4))),
    "layer_norm": lambda s: layers.norm(s, _any(s), ops.LayerNorm),
    "group_norm": lambda s: layers.group_norm(s, _image(s)),
    "scatter": lambda s: _scatter(s, s.tensor(s.shape())),
    "rms_norm": lambda s: layers.norm(s, _any(s), ops.RmsNorm),
    "reshape": lambda s: reshape(s, _any(s)),
    "permute": lambda s: permute(s, _any(s, (2, 3, 4, 5))),
    "slice": lambda s: slice_(s, _any(s)),
    "concat": lambda s: concat(s, _any(s)),
    "pad": lambda s: pad(s, _any(s)),
    "expand": _expand,
    "slice_update": lambda s: _slice_update(s, _any(s)),
    "take": _take,
    "put": lambda s: _put(s, _any(s)),
    "index": lambda s: _index(s, _any(s), put=False),
    "index_put": lambda s: _index(s, _any(s), put=True),
    "gather": lambda s: _gather(s, _any(s)),
    "where": lambda s: _where(s, _any(s)),
    "convert": _convert,
    "quantize": _quantize,
    "dequantize": lambda s: _recode(s, "dequantize"),
    "rescale": lambda s: _recode(s, "rescale"),
    "reinterpret": _reinterpret,
    "choose_qparams": lambda s: _dynamic(s, "choose_qparams"),
    "quantize_dynamic": lambda s: _dynamic(s, "quantize_dynamic"),
    "dequantize_dynamic": lambda s: _dynamic(s, "dequantize_dynamic"),
    "arange": lambda s: _from_size(s, ops.Arange),
    "size": lambda s: _from_size(s, ops.Size),
}
