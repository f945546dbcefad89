"""What a recipe builds a case with: a graph, its inputs for each call, and the choices that led to them."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from delegate_sdk import ops
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.hooks.scales import spanning
from delegate_sdk.ir import Array, Dim, DType, Graph, Op, Quantization, Shape, TensorType, Value, dims, symbol
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.ir.types import FLOAT32, INT8, UINT8, is_float

T = TypeVar("T")
Domain = Literal["any", "positive", "nonzero"]
CALLS = 3
# On each side of the vector widths 4 to 64, and past a kernel's unrolled loop.
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 131)
SMALL = (1, 2, 3, 4, 5, 7)


class Scheme(NamedTuple):
    """How a case stores its numbers."""

    name: str
    dtype: DType  # of real numbers
    codes: DType | None = None  # of statically quantized activations
    weight_bits: int | None = None
    dynamic: bool = False


PLAIN = tuple(
    Scheme(name, DTYPES[name])
    for name in ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")
)
STATIC = (Scheme("static int8", FLOAT32, INT8, 8), Scheme("static uint8", FLOAT32, UINT8, 8))
STATIC_INT16 = Scheme("static int16", FLOAT32, DTYPES["int16"], 8)  # only for a backend that asks for it
WEIGHT_ONLY = tuple(Scheme(f"{bits}-bit weights", FLOAT32, None, bits) for bits in (8, 4))
DYNAMIC = tuple(Scheme(f"dynamic with {bits}-bit weights", FLOAT32, None, bits, True) for bits in (8, 4))


class Sketch:
    """Every decision goes through `pick`, simplest option first, so replaying lower `choices` gives a smaller case."""

    def __init__(
        self,
        scheme: Scheme,
        seed: int,
        replay: Sequence[int] | None,
        finite: bool,
        static: bool,
        needs: QuantizationNeeds | None = None,
        family: str = "",
        ties: bool = False,
    ) -> None:
        self.scheme, self.graph = scheme, Graph()
        self.choices: list[int] = []
        self.calls: list[list[Array]] = [[] for _ in range(CALLS)]
        self.sizes: list[dict[str, int]] = [{} for _ in range(CALLS)]
        self._replay, self._chooser, self.random = replay, random.Random(seed), np.random.default_rng(seed)
        self._finite, self._extremes = finite, ""
        self._symbolic = not static and self.pick((False, False, True))
        # Most cases are as `quantize` would make them for the backend. It must get the others right too, or decline.
        self._needs = needs if needs and self.pick((True,) * 5 + (False,)) else None
        if self._needs and ties and self.pick((False, False, True)):
            self._needs = dataclasses.replace(self._needs, power_of_two_scales=True)
        self._integer_only = bool(self._needs and self._needs.ops is not None and not self._needs.float_kernels)
        self._float_inputs = scheme.codes is not None and not self._integer_only and self.pick((False, False, True))
        self._shared: list[Quantization] | None = [] if self._needs and family in self._needs.shared_scales else None

    def pick(self, options: Sequence[T]) -> T:
        at = len(self.choices)
        if self._replay is None:
            index = self._chooser.randrange(len(options))
        else:
            index = min(self._replay[at], len(options) - 1) if at < len(self._replay) else 0
        self.choices.append(index)
        return options[index]

    def flag(self) -> bool:
        return self.pick((False, True))

    def allow_extremes(self, large: bool = False) -> None:
        """From here on, float inputs may hold NaN and infinity, and with `large`, ties and big magnitudes."""
        self._extremes = self.pick(("", "large" if large else "", "" if self._finite else "nonfinite"))

    def size(self, options: Sequence[int] = SMALL) -> Dim:
        """A size that may be a named dimension; the last call then returns to the first one's size."""
        first = self.pick(options)
        if not self._symbolic or self.pick((False, False, True)):
            return first
        name = f"n{len(self.sizes[0])}"
        for sizes, size in zip(self.sizes, (first, self.pick(options), first), strict=True):
            sizes[name] = size
        return symbol(name, min(options), max(options))

    def batch(self) -> Dim:
        return self.size((1, 2, 3) * 4 + (0,) * (not self._needs))

    def shape(self, ranks: Sequence[int] = (1, 2, 3, 4)) -> Shape:
        """One axis is wide, and the first and last may be named dimensions."""
        rank = self.pick(ranks)
        if rank == 0:
            return ()
        wide = rank - 1 - self.pick((0, 0, *range(rank)))
        return tuple(
            (self.size if axis in (0, rank - 1) else self.pick)(WIDTHS if axis == wide else SMALL[: 8 - rank])
            for axis in range(rank)
        )

    def broadcastable(self, shape: Shape) -> Shape:
        if not self.flag():
            return shape
        return tuple(1 if self.flag() else size for size in shape[self.pick(range(len(shape) + 1)) :])

    def least(self, size: Dim) -> int:
        return int(dims.bounds(size)[0])

    def quantization(self, low: float, high: float, dtype: DType | None = None) -> Quantization:
        """Per-tensor parameters that cover [low, high]: asymmetric, symmetric, or with a reduced range."""
        limits = np.iinfo(dtype or self.scheme.codes or INT8)
        if self._needs:
            return self._suited(min(low, 0), max(high, 1e-2), np.dtype(limits.dtype))
        low, high, kind = min(low, 0), max(high, 1e-2), self.pick(("full", "full", "full", "symmetric", "reduced"))
        qmin, qmax = (limits.min // 2, limits.max // 2) if kind == "reduced" else (limits.min, limits.max)
        if kind == "symmetric":
            half = (qmax - qmin) // 2
            return Quantization(np.float32(max(-low, high) / half), qmax - half, qmin, qmax)
        scale = np.float32((high - low) / (qmax - qmin))
        return Quantization(scale, int(np.clip(qmin - np.rint(low / scale), qmin, qmax)), qmin, qmax)

    def _suited(self, low: float, high: float, dtype: DType, fixed: bool = False) -> Quantization:
        assert self._needs is not None
        scale, zero_point = spanning(low, high, dtype.name, self._needs, past=fixed)
        return Quantization(np.float32(scale), int(zero_point), np.iinfo(dtype).min, np.iinfo(dtype).max)

    def other_codes(self) -> DType | None:
        """The dtype that a rescale gives: the scheme's, or any that the backend takes."""
        return DTYPES[self.pick(self._needs.activation_dtypes)] if self._needs else self.scheme.codes

    def tensor(
        self, shape: Sequence[Dim], constant: bool = False, domain: Domain = "any", like: Value | None = None
    ) -> Value:
        """An operand in the case's scheme; one that is quantized has `like`'s parameters, if that is given."""
        if self.scheme.codes is None:
            return self.plain(shape, self.scheme.dtype, constant, domain)
        quant = (like and like.quant) or self.quantization(0 if domain == "positive" else self.pick((-2, -4, 0)), 3)
        if self._shared is not None:
            self._shared = self._shared or [quant]
            quant = self._shared[0]
        type_ = TensorType(self.scheme.codes, tuple(shape), quant)
        if self._float_inputs and not constant and domain == "any":
            return self.graph.add(ops.Quantize(), self.plain(shape, FLOAT32), like=type_)
        return self.codes(type_, constant, domain)

    def codes(self, type_: TensorType, constant: bool = False, domain: Domain = "any") -> Value:
        quant, saturated = type_.quant, self.pick((False, False, False, True))
        assert quant is not None
        low = int(quant.zero_point) + 1 if domain == "positive" else quant.qmin

        def make(shape: tuple[int, ...]) -> Array:
            data = self.random.integers(low, quant.qmax + 1, shape)
            data = np.where(data % 2, quant.qmax, low) if saturated else data
            return np.where(data == quant.zero_point, quant.qmax, data) if domain == "nonzero" else data

        return self.operand(type_, make, constant)

    def plain(
        self, shape: Sequence[Dim], dtype: DType, constant: bool = False, domain: Domain = "any", spread: float = 1
    ) -> Value:
        """An operand that is not quantized."""

        def integers(shape: tuple[int, ...]) -> Array:
            low = 1 if domain == "positive" else -9 * (dtype.kind == "i")
            data = self.random.integers(low, 2 if dtype.kind == "b" else 10, shape)
            return np.where(data == 0, 1, data) if domain == "nonzero" else data

        def floats(shape: tuple[int, ...]) -> Array:
            data = np.round(self.random.standard_normal(shape) * spread, 4)
            if self._extremes == "large":
                data = np.where(self.random.random(shape) < 0.5, np.rint(data * 8) / 2, data * 30)
            if domain != "any":
                data = np.copysign(np.abs(data) + 0.125, 1 if domain == "positive" else data)
            if self._extremes == "nonfinite" and not constant:
                odd = self.random.choice([math.nan, math.inf, -math.inf, -0.0], shape)
                data = np.where(self.random.random(shape) < 3 / (np.size(data) + 5), odd, data)
            return np.asarray(data)

        return self.operand(TensorType(dtype, tuple(shape)), floats if is_float(dtype) else integers, constant)

    def indices(self, shape: Sequence[Dim], size: Dim, negative: bool = False) -> Value:
        """Integers that index an axis of `size`."""
        limit, type_ = max(self.least(size), 1), TensorType(DTYPES[self.pick(("int64", "int32"))], tuple(shape))
        return self.operand(type_, lambda shape: self.random.integers(-limit * negative, limit, shape), self.flag())

    def weight(
        self, shape: tuple[int, ...], axis: int = 0, groups: bool = False, spread: float | None = None, gain: float = 1
    ) -> Value:
        """A weight with output channels on `axis`, scaled so that sums over the other axes stay near `gain`."""
        bits, spread = self.scheme.weight_bits, spread or gain * (math.prod(shape) / shape[axis]) ** -0.5
        if bits is None:
            return self.plain(shape, self.scheme.dtype, self.pick((True,) * 5 + (False,)), spread=spread)
        blocks, top = [1] * len(shape), 2 ** (bits - 1)
        if self.pick((False, True, True, True)) and (not self._needs or self._needs.per_channel_weights):
            blocks[axis] = shape[axis]
            if groups:
                blocks[-1] = shape[-1] // self.pick([shape[-1], *(n for n in (32, 16, 64, 8) if shape[-1] % n == 0)])
        scale = (self.random.uniform(1, 2, blocks) * spread / top).astype(FLOAT32)
        scale = np.exp2(np.rint(np.log2(scale))) if self._needs and self._needs.power_of_two_scales else scale
        kind = self.pick(("symmetric",) * 3 + ("full", "full", "asymmetric", "unsigned") * (not self._needs))
        shift = top * (kind == "unsigned")
        zero_point = shift + (self.random.integers(-3, 4, blocks) if kind in ("asymmetric", "unsigned") else 0)
        quant = Quantization(scale, zero_point, shift - top + (kind == "symmetric"), shift + top - 1)
        saturated, dtype = self.pick((False, False, False, True)), UINT8 if shift else INT8
        data = self.random.integers(quant.qmin, quant.qmax + 1, shape)
        return self.graph.constant(np.where(data % 2, quant.qmax, quant.qmin) if saturated else data, dtype, quant)

    def parameter(self, *shape: Dim) -> Value:
        """A bias, or a norm's weight, which no scheme quantizes."""
        return self.plain(shape, self.scheme.dtype, self.pick((True,) * 7 + (False,) * (not self._needs)))

    def operand(self, type_: TensorType, make: Any, constant: bool) -> Value:
        """A constant or an input, filled by `make(shape)`."""
        if constant and type_.is_static:
            return self.graph.constant(np.asarray(make(type_.shape)).astype(type_.dtype), quant=type_.quant)
        for arrays, sizes in zip(self.calls, self.sizes, strict=True):
            arrays.append(np.asarray(make(type_.substitute(sizes).shape)).astype(type_.dtype))
        return self.graph.input(f"x{len(self.graph.inputs)}", type_)

    def add(self, op: Op, *inputs: Value) -> Value:
        """Adds a node. In a static scheme its result is quantized to fit the first call's values, or to saturate."""
        value = self.graph.add(op, *inputs)
        codes = self.scheme.codes
        if codes is None or value.dtype != FLOAT32 or op.sees_quantization or not any(v.quant for v in inputs):
            return value
        assert value.producer is not None
        keeps = op.moves or op.updates or op.name in ("relu", "clamp", "max_pool", "pad")
        if self._needs and op.name in self._needs.output_ranges:
            value.type = value.type.with_dtype(codes, self._suited(*self._needs.output_ranges[op.name], codes, True))
        elif inputs[0].quant and (
            (self._needs and op.name in self._needs.shared_scales) or (keeps and self.pick((True, True, True, False)))
        ):
            value.type = value.type.with_dtype(codes, inputs[0].quant)
        elif len(value.producer.outputs) == 1 and self.pick((True,) * 5 + (False,) * (not self._integer_only)):
            self.graph.outputs = [value]
            (sample,) = ops.interpreter(self.graph.copy(self.sizes[0]))(*self.calls[0])
            sample = sample[np.isfinite(sample)] * self.pick((1, 1, 0.5))
            quant = self.quantization(float(sample.min(initial=0)), float(sample.max(initial=0)))
            value.type = value.type.with_dtype(codes, quant)
        return value

    def finish(self, results: Sequence[Value]) -> None:
        """Makes `results` the outputs: a quantized one as codes, dequantized, both, or rescaled."""
        outputs = []
        for value in results:
            edges = ("codes",) * 3 + ("float", "float", "both") * (not self._integer_only) + ("rescaled",)
            edge = self.pick(edges) if value.quant else "codes"
            if edge in ("codes", "both") or self.scheme.codes is None:
                outputs.append(value)
            if edge in ("float", "both"):
                outputs.append(self.graph.add(ops.Dequantize(), value))
            elif edge == "rescaled" and (dtype := self.other_codes()):
                like = value.type.with_dtype(dtype, self.quantization(-3, 2, dtype))
                outputs.append(self.graph.add(ops.Rescale(), value, like=like))
        self.graph.outputs = outputs
