"""PT2E's and torchao's quantization ops.

Imported integers stay plain, as they are to PyTorch; `reinterpret` nodes join them to quantized types,
and vanish when q/dq is folded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, Operand, axis_of, converts, known
from delegate_sdk.frontend.tensors import Refusal, to_dtype
from delegate_sdk.ir import Dim, DType, Quantization, Value
from delegate_sdk.ir.types import FLOAT32, INT32

Blocks = Sequence[Dim]  # the parameters' shape: for each axis, how many blocks it has


def _overloads(name: str, *overloads: str) -> list[str]:
    return [f"quantized_decomposed::{name}{overload}" for overload in ("", *overloads)]


def _static(scale: Operand, zero_point: Operand | None, blocks: Blocks, qmin: int, qmax: int) -> Quantization | None:
    parameters = []
    for given in (scale, zero_point or 0):
        data = known(given) if isinstance(given, Value) else np.asarray(given)
        if data is None:
            return None
        parameters.append(data.reshape(blocks if data.size > 1 else ()))  # type: ignore[arg-type]
    if (parameters[1] != np.rint(parameters[1])).any():
        raise Refusal("a zero point is not an integer; quantize with integer zero points")
    return Quantization(parameters[0], parameters[1], qmin, qmax)


def _blockwise(b: Builder, op: Any, x: Value, scale: Operand, zero_point: Operand | None, blocks: Blocks) -> Value:
    """A dynamic op, with each axis that has several elements per block split so that the parameters broadcast."""
    shape: list[Dim] = []
    spread: list[Dim] = []
    for size, count in zip(x.shape, blocks, strict=True):
        split = count not in (1, size)
        shape += [count, size // count] if split else [size]
        spread += [count, 1] if split else [count]
    parameters = [b.cast(scale, FLOAT32), b.cast(zero_point or 0, INT32)]
    parameters = [b.reshape(p, [1] * len(spread) if p.type.size == 1 else spread) for p in parameters]
    return b.reshape(b.add(op, b.reshape(x, shape), *parameters), x.shape)


def quantize(
    b: Builder, x: Value, scale: Operand, zero_point: Operand | None, blocks: Blocks, qmin: int, qmax: int
) -> Value:
    quant = _static(scale, zero_point, blocks, qmin, qmax)
    if quant is None:
        return _blockwise(b, ops.QuantizeDynamic(b.result.dtype, qmin, qmax), x, scale, zero_point, blocks)
    codes = b.graph.add(ops.Quantize(), x, like=x.type.with_dtype(b.result.dtype, quant))
    return b.add(ops.Reinterpret(quantized=False), codes)


def dequantize(
    b: Builder, x: Value, scale: Operand, zero_point: Operand | None, blocks: Blocks, qmin: int, qmax: int
) -> Value:
    quant = _static(scale, zero_point, blocks, qmin, qmax)
    if quant is None:
        return _blockwise(b, ops.DequantizeDynamic(b.result.dtype), x, scale, zero_point, blocks)
    if x.is_constant:
        return b.add(ops.Dequantize(b.result.dtype), Value(x.name, x.type.with_dtype(x.dtype, quant), x.storage))
    plain = x.made_by("reinterpret")
    if plain and plain.inputs[0].quant and plain.inputs[0].quant.same_values(quant):
        return b.add(ops.Dequantize(b.result.dtype), plain.inputs[0])
    codes = b.graph.add(ops.Reinterpret(quantized=True), x, like=x.type.with_dtype(x.dtype, quant))
    return b.add(ops.Dequantize(b.result.dtype), codes)


def _channels(x: Value, axis: int) -> Blocks:
    return [size if index == axis_of(x, axis) else 1 for index, size in enumerate(x.shape)]


def _blocks(x: Value, block: Sequence[Dim]) -> Blocks:
    return [1 if length == size else size // length for size, length in zip(x.shape, block, strict=True)]


def _range(dtype: DType, qmin: int | None, qmax: int | None) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min if qmin is None else qmin), int(limits.max if qmax is None else qmax)


for _name, _convert in (("quantize", quantize), ("dequantize", dequantize)):

    @converts(*_overloads(f"{_name}_per_tensor", ".tensor", ".tensor2"))
    def _per_tensor(
        b: Builder, x: Value, s: Any, z: Any, qmin: Any, qmax: Any, _: Any, *, convert: Any = _convert, **__: Any
    ) -> Any:
        bounds = [known(bound) if isinstance(bound, Value) else bound for bound in (qmin, qmax)]
        if any(bound is None for bound in bounds):
            raise Refusal("the quantized range is computed at run time; make it a constant")
        return convert(b, x, s, z, [1] * x.type.rank, *(np.asarray(bound).item() for bound in bounds))

    @converts(*_overloads(f"{_name}_per_channel"))
    def _per_channel(
        b: Builder,
        x: Value,
        s: Any,
        z: Any,
        axis: int,
        qmin: int,
        qmax: int,
        _: Any,
        *,
        convert: Any = _convert,
        **__: Any,
    ) -> Any:
        return convert(b, x, s, z, _channels(x, axis), qmin, qmax)

    @converts(f"torchao::{_name}_affine")
    def _affine(
        b: Builder,
        x: Value,
        block: Any,
        s: Any,
        z: Any,
        dtype: Any,
        qmin: Any,
        qmax: Any,
        *_: Any,
        convert: Any = _convert,
        **__: Any,
    ) -> Any:
        return convert(b, x, s, z, _blocks(x, block), *_range(to_dtype(dtype), qmin, qmax))


def _choose(b: Builder, x: Value, op: ops.ChooseQParams) -> list[Value]:
    outputs = b.graph.add_node(op, [x]).outputs
    return [b.reshape(value, result.shape) for value, result in zip(outputs, b.results, strict=True)]


@converts("quantized_decomposed::choose_qparams.tensor")
def _choose_qparams(b: Builder, x: Value, qmin: int, qmax: int, eps: float, _: Any) -> list[Value]:
    return _choose(b, x, ops.ChooseQParams(tuple(range(x.type.rank)), qmin, qmax, float(eps)))


@converts("torchao::choose_qparams_affine")
def _choose_qparams_affine(
    b: Builder,
    x: Value,
    mapping: str,
    block: Sequence[Dim],
    dtype: Any,
    qmin: Any,
    qmax: Any,
    eps: float | None,
    *_: Any,
) -> list[Value]:
    if mapping not in ("ASYMMETRIC", "SYMMETRIC") or x.dtype != FLOAT32:
        raise Refusal(f"dynamic {mapping} quantization of {x.dtype} is not supported; use ASYMMETRIC on float32")
    if any(length not in (1, size) for size, length in zip(x.shape, block, strict=True)):
        raise Refusal("activations are quantized in groups; use one scale for each token")
    axes = tuple(axis for axis, length in enumerate(block) if length != 1)
    bounds = _range(to_dtype(dtype), qmin, qmax)
    return _choose(
        b, x, ops.ChooseQParams(axes, *bounds, 2.0**-126 if eps is None else float(eps), mapping == "SYMMETRIC")
    )
