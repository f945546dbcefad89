"""A list of TOSA operators, and its serialized form."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tosa_tools.tosa_serializer as ts

from delegate_sdk.ir import Array, Value
from delegate_sdk.toolkit import FixedScale

INT8, INT16, INT32, INT48 = ts.DType.INT8, ts.DType.INT16, ts.DType.INT32, ts.DType.INT48
DTYPES = {"int8": INT8, "int16": INT16, "int32": INT32, "int64": INT48}
SUMS = {INT8: INT32, INT16: INT48}  # the dtype of sums of products
PROPAGATE = ts.NanPropagationMode.PROPAGATE


class Refusal(Exception):
    """A node that TOSA cannot express."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    shape: tuple[int, ...]
    dtype: Any
    zero_point: int = 0
    data: Array | None = None  # of a constant

    @classmethod
    def of(cls, value: Value) -> "Tensor":
        zero_point = int(value.quant.zero_point.flat[0]) if value.quant else 0
        data = value.data if value.is_constant else None
        return cls(value.type.static_shape, DTYPES[value.dtype.name], zero_point, data)

    def shaped(self, shape: Sequence[int]) -> "Tensor":
        return Tensor(tuple(shape), self.dtype, self.zero_point)

    @property
    def zero(self) -> "Tensor":
        return constant([self.zero_point], self.dtype)


def constant(data: Any, dtype: Any) -> Tensor:
    return Tensor(np.shape(data), dtype, data=np.asarray(data))


def sizes(*numbers: int) -> Tensor:
    return constant(np.array(numbers, np.int64), ts.DType.SHAPE)


def edge_names(inputs: int, outputs: int) -> tuple[list[str], list[str]]:
    return [f"input_{i}" for i in range(inputs)], [f"output_{i}" for i in range(outputs)]


class Builder:
    def __init__(self) -> None:
        self._operators: list[tuple[str, Sequence[Tensor], Tensor, Sequence[Any]]] = []

    def add(self, op: str, inputs: Sequence[Tensor], result: Tensor, *attributes: Any) -> Tensor:
        self._operators.append((op, inputs, result, attributes))
        return result

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.data is not None:
            return Tensor(tuple(shape), x.dtype, x.zero_point, x.data.reshape(shape))
        return x if x.shape == tuple(shape) else self.add("RESHAPE", [x, sizes(*shape)], x.shaped(shape))

    def ranked(self, x: Tensor, rank: int) -> Tensor:
        """TOSA broadcasts only between equal ranks."""
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)

    def tile(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        x = self.ranked(x, len(shape))
        counts = [size // own for size, own in zip(shape, x.shape, strict=True)]
        return x if math.prod(counts) == 1 else self.add("TILE", [x, sizes(*counts)], x.shaped(shape))

    def slice(self, x: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
        return x if x.shape == tuple(shape) else self.add("SLICE", [x, sizes(*starts), sizes(*shape)], x.shaped(shape))

    def rescale(self, x: Tensor, scale: FixedScale, dtype: Any, zero_point: int = 0) -> Tensor:
        """(x - its zero point) * scale + zero_point, saturated. Several scales are for the last axis."""
        result, wide = Tensor(x.shape, dtype, zero_point), scale.bits == 32
        multiplier = constant(scale.multiplier.reshape(-1), INT32 if wide else INT16)
        operands = x, multiplier, constant(scale.shift.reshape(-1), INT8), x.zero, result.zero
        return self.add(
            "RESCALE", operands, result, wide, ts.RoundingMode.SINGLE_ROUND, scale.shift.size > 1, False, False
        )

    def widen(self, x: Tensor) -> Tensor:
        """Codes less their zero point, in 32 bits."""
        return self.rescale(x, FixedScale.of(1), INT32)

    def finish(self, x: Tensor, scale: FixedScale, result: Value) -> Tensor:
        """Rescales to the codes of `result`."""
        assert result.quant is not None
        codes = Tensor.of(result)
        is_same = (x.dtype, x.zero_point) == (codes.dtype, codes.zero_point)
        if not is_same or np.any(scale.multiplier != 2.0**scale.shift):
            x = self.rescale(x, scale, codes.dtype, codes.zero_point)
        return self.clamp(x, result.quant.qmin, result.quant.qmax)

    def clamp(self, x: Tensor, low: int, high: int) -> Tensor:
        limits = np.iinfo(np.int8 if x.dtype == INT8 else np.int16)
        if (low, high) == (limits.min, limits.max):
            return x
        bounds = (list(np.array(bound, limits.dtype).tobytes()) for bound in (low, high))
        return self.add("CLAMP", [x], x.shaped(x.shape), *bounds, PROPAGATE)

    def serialize(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bytes:
        serializer = ts.TosaSerializer(targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
        block, names = serializer.currRegion.currBasicBlock, dict[Tensor, str]()
        given, wanted = edge_names(len(inputs), len(outputs))
        edges = dict(zip((*inputs, *outputs), given + wanted, strict=True))

        def name(tensor: Tensor) -> str:
            if tensor not in names:
                names[tensor] = edges.get(tensor, f"t{len(names)}")
                if tensor.data is None:
                    block.addTensor(names[tensor], tensor.shape, tensor.dtype)
                else:
                    serializer.addConst(tensor.shape, tensor.dtype, np.ascontiguousarray(tensor.data), names[tensor])
            return names[tensor]

        for tensor in inputs:
            block.addInput(name(tensor))
        for op, operands, result, values in self._operators:
            (attributes := ts.TosaSerializerAttribute()).setAttribute(getattr(ts.Op, op), *values)
            serializer.addOperator(getattr(ts.Op, op), list(map(name, operands)), [name(result)], attributes)
        for tensor in outputs:
            block.addOutput(name(tensor))
        return bytes(serializer.serialize())
