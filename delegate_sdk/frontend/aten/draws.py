"""Overloads that draw uniform or normal numbers, and dropout. Other distributions are made of these."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Converter, Operand, converts, widened
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Dim, DType, Expr, Value, dims
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.types import BOOL, FLOAT32, FLOAT64, INT64, is_float

_INTEGERS = 1 << 63  # how many different ones a draw gives


def draws(*names: str) -> Callable[[Converter], Converter]:
    """`converts`, for overloads that may name a generator."""

    def register(converter: Converter) -> Converter:
        def convert(b: Builder, *args: Any, generator: Any = None, **_: Any) -> Any:
            if generator is not None:
                raise Refusal("it has a torch.Generator of its own; leave that out, and pass seed= to load")
            return converter(b, *args)

        return converts(*names)(convert)

    return register


def draw(b: Builder, dtype: DType, shape: Sequence[Dim] | None = None) -> Value:
    return b.add(ops.Random(b.result.shape if shape is None else tuple(shape), dtype), b.around.generator())


def _between(b: Builder, low: Operand = 0, high: Operand = 1) -> Value:
    x, dtype = draw(b, b.wide), b.result.dtype
    if (low, high, dtype) == (0, 1, b.wide):
        return x
    x = b.cast(b.apply("add", b.apply("mul", x, b.apply("sub", high, low, dtype=FLOAT64)), low), dtype)
    return b.add(ops.Where(), b.apply("lt", x, high), x, b.cast(low, dtype))  # rounding may have reached the end


def _normal(b: Builder, mean: Operand = 0, deviation: Operand = 1) -> Value:
    """By Box and Muller's method."""
    if isinstance(deviation, Value):
        b.around.assume(b.apply("ge", deviation, 0), "normal's standard deviation is not negative")
    radius = b.apply("sqrt", b.apply("mul", b.apply("log", b.apply("sub", 1, draw(b, b.wide))), -2))
    x = b.apply("mul", radius, b.apply("cos", b.apply("mul", draw(b, b.wide), 2 * math.pi)))
    x = x if deviation == 1 else b.apply("mul", x, deviation)
    return x if mean == 0 else b.apply("add", x, mean)


def _integers(b: Builder, low: Any, high: Any) -> Value:
    """With no `high`, up to the last integer that the dtype holds with all those below it."""
    dtype = b.result.dtype
    if high is None and is_float(dtype):
        high = 1 + (2 << (7 if dtype == BFLOAT16 else np.finfo(dtype).nmant))
    elif high is None:
        high = 2 if dtype == BOOL else int(np.iinfo(dtype).max) + 1
    if isinstance(low, Value) or isinstance(high, Value):
        count: Any = b.apply("sub", high, low, dtype=INT64)
        b.around.assume(b.apply("gt", count, 0), "randint's range is not empty")
    elif isinstance(count := high - low, Expr):
        b.around.assume(dims.apply("le", 1, count), f"{count} >= 1 (randint needs that)")
    elif not 0 < count <= _INTEGERS:
        raise Refusal(f"it draws from {count} integers; give it a range of 1 to 2**63")
    x = draw(b, INT64)
    x = x if count == _INTEGERS else b.apply("remainder", x, count if isinstance(count, int) else _positive(b, count))
    return x if low == 0 else b.apply("add", x, low)


def _positive(b: Builder, count: Operand) -> Value:
    """So that an empty range fails by its own check, and not as a division."""
    return b.apply("maximum", count, 1, dtype=INT64)


def _chance(b: Builder, probability: Operand) -> Value:
    dtype = FLOAT64 if getattr(probability, "dtype", None) == FLOAT64 else FLOAT32
    if isinstance(probability, Value):
        valid = b.apply("and", b.apply("ge", probability, 0), b.apply("le", probability, 1))
        b.around.assume(valid, "bernoulli's probabilities are from 0 to 1")
    return b.apply("lt", draw(b, dtype), probability)


draws("rand", "rand.generator", "rand_like", "rand_like.generator")(lambda b, _: _between(b))
draws("uniform")(lambda b, _, low, high: _between(b, low, high))
draws("randn", "randn.generator", "randn_like", "randn_like.generator")(lambda b, _: _normal(b))
draws(*(f"normal.{mean}_{deviation}" for mean in ("Tensor", "float") for deviation in ("Tensor", "float")))(
    lambda b, mean, deviation, *_: _normal(b, mean, deviation)
)
draws("normal_functional")(lambda b, _, mean, deviation: _normal(b, mean, deviation))
draws("randint", "randint.generator")(lambda b, high, _: _integers(b, 0, high))
draws("randint.low", "randint.low_generator")(lambda b, low, high, _: _integers(b, low, high))
draws("random", "random.to", *(f"randint_like{name}" for name in ("", ".generator", ".Tensor", ".Tensor_generator")))(
    lambda b, _, high=None: _integers(b, 0, high)
)
draws("random.from", "randint_like.low_dtype", "randint_like.low_generator_dtype")(
    lambda b, _, low, high: _integers(b, low, high)
)
draws("randperm", "randperm.generator")(lambda b, _: b.graph.add_node(ops.Sort(0), [draw(b, INT64)]).outputs[1])
draws("bernoulli", "bernoulli.p", "bernoulli.Tensor")(lambda b, *args: _chance(b, args[-1]))


def _dropped(b: Builder, x: Value, probability: float, shape: Sequence[Dim]) -> list[Value]:
    kept = b.apply("ge", draw(b, FLOAT32, shape), probability)
    factor = b.apply("mul", kept, 1 / (1 - probability) if probability < 1 else 0, dtype=widened(x.dtype))
    return [b.apply("mul", factor, x), kept]


@converts("native_dropout")
def _native_dropout(b: Builder, x: Value, probability: float, training: bool | None) -> list[Value]:
    if training is False or not probability:
        return [x, b.full(x.shape, True, b.results[1].dtype)]
    return _dropped(b, x, probability, x.shape)


@converts("dropout")
def _dropout(b: Builder, x: Value, probability: float, training: bool) -> Value:
    return _dropped(b, x, probability, x.shape)[0] if training and probability else x


@converts("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _other_dropout(b: Builder, x: Value, probability: float, training: bool) -> Any:
    return NotImplemented if training and probability else x


@converts("rrelu")
def _rrelu(b: Builder, x: Value, lower: float, upper: float, training: bool, *_: Any) -> Value:
    return _rrelu_with_noise(b, x, x, lower, upper, training)[0]


@converts("rrelu_with_noise_functional")
def _rrelu_with_noise(
    b: Builder, x: Value, noise: Value, lower: float, upper: float, training: bool, *_: Any
) -> list[Value]:
    if not training:
        return [b.add(ops.LeakyRelu((lower + upper) / 2), x), noise]
    slopes = b.add(ops.Where(), b.apply("le", x, 0), b.cast(_between(b, lower, upper), x.dtype), b.cast(1, x.dtype))
    return [b.apply("mul", x, slopes), slopes]
