"""Whether a backend's results are within its tolerance of the reference's.

The tolerance is for one op. In a chain, an output may also move by as much as it does on the reference runtime
when each inner value is off by that tolerance.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.op import Kernel
from delegate_sdk.ir.types import FLOAT16, FLOAT64, is_float
from delegate_sdk.ops import interpreter

_SAMPLES = 8
_EPSILON = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}


def _allowance(value: Value, want: Array, tolerance: Tolerance) -> Any:
    if is_float(value.dtype):
        # Two float32 results that agree can still round to neighbouring 16-bit floats.
        rounding = tolerance.steps * _EPSILON.get(value.dtype, 0)
        return tolerance.atol + (tolerance.rtol + rounding) * np.abs(np.where(np.isfinite(want), want, 0))
    return tolerance.steps if value.quant or value.made_by("quantize_dynamic", "choose_qparams") else 0


class Expectation:
    """The reference's results for one call of a static graph."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], tolerance: Tolerance) -> None:
        self._graph, self._inputs, self._tolerance = graph, inputs, tolerance
        self._wanted = [np.asarray(result) for result in interpreter(graph)(*inputs)]

    def mismatch(self, results: Sequence[Any]) -> str | None:
        if not isinstance(results, tuple | list) or len(results) != len(self._wanted):
            return f"the result is {results!r:.60}, not a tuple of {len(self._wanted)} arrays"
        for index, (result, want) in enumerate(zip(results, self._wanted, strict=True)):
            got = np.asarray(result)
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"output {index} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            with np.errstate(all="ignore"):
                wrong = self._wrong(index, got, 0)
                wrong = self._wrong(index, got, self._drift(index)) if wrong.any() else wrong
            if wrong.any():
                at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
                return (
                    f"output {index} is wrong in {wrong.sum()} of {wrong.size} elements; "
                    f"at {list(at)} it is {got[at]!s}, and the reference gives {want[at]!s}"
                )
        return None

    def _wrong(self, index: int, got: Array, drift: Any) -> Array:
        want = self._wanted[index].astype(FLOAT64)
        allowed = _allowance(self._graph.outputs[index], want, self._tolerance) + drift
        if not is_float(got.dtype) and not np.any(allowed):
            return np.asarray(got != self._wanted[index])
        real = got.astype(FLOAT64)
        excused = ~np.isfinite(want) if self._tolerance.finite_only else np.isnan(want) & np.isnan(real)
        return np.asarray(~((real == want) | (np.abs(real - want) <= allowed) | excused))

    def _drift(self, index: int) -> Any:
        random, want = np.random.default_rng(0), self._wanted[index].astype(FLOAT64)

        def nudge(value: Value, result: Array, sample: int) -> Array:
            real = np.asarray(result, FLOAT64)
            allowed = _allowance(value, real, self._tolerance)
            if not value.users or not np.any(allowed):
                return result
            real = real + allowed * ((1, -1)[sample] if sample < 2 else random.choice((1, -1), real.shape))
            if not is_float(value.dtype):
                real = np.clip(real, np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)
            return np.asarray(real).astype(value.dtype)

        def deviation(sample: int) -> Array:
            def kernel_for(node: Node) -> Kernel:
                kernel = node.op.kernel(node)
                if node.op.name == "reinterpret" or (node.op.moves and node.output.quant == node.inputs[0].quant):
                    return kernel
                return lambda *arrays: [nudge(v, r, sample) for v, r in zip(node.outputs, kernel(*arrays), strict=True)]

            moved = np.asarray(interpreter(self._graph, kernel_for)(*self._inputs)[index], FLOAT64)
            return np.asarray(np.nan_to_num(np.abs(moved - want), posinf=0))

        drift = np.max([deviation(sample) for sample in range(_SAMPLES)], 0)
        # Where elements mix, a few samples cannot find each one's worst case; the tensor's worst stands in.
        mixes = not all(node.op.elementwise or node.op.moves for node in self._graph.nodes)
        return drift.max(initial=0) if mixes else drift
