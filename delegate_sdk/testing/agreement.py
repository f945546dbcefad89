"""Whether a backend's results are within its tolerance of the reference's.

The tolerance is for one op. In a chain, an output may also move by as much as it does on the reference runtime
when each inner value is off by that tolerance.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_sdk.hooks import Tolerance
from delegate_sdk.hooks.drift import allowance, drift, magnitudes
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.op import Kernel, to_stored
from delegate_sdk.ir.types import FLOAT32, FLOAT64, is_float
from delegate_sdk.ops import interpreter
from delegate_sdk.passes.qdq import CLAMPS

_FEWEST_CODES, _MOST_BIAS = 24, 0.3
_NEAR_A_TIE = 0.26  # in steps: rounding twice, as TFLite does, moves the tie by up to a quarter
_CHANCE = 3.5  # in standard deviations


def _rounds(node: Node) -> bool:
    chooses = node.op.moves or node.op.name in (*CLAMPS, "max_pool", "pad")
    return bool(node.output.quant) and not (chooses and node.inputs[0].quant == node.output.quant)


def _shifted_kernel(node: Node, steps: float) -> Kernel:
    """The reference's, with `steps` added to the result before it is rounded."""
    type_ = node.output.type
    is_plain = len(node.outputs) == 1 and not node.op.sees_quantization and node.op.name != "reinterpret"
    if not (is_plain and _rounds(node) and type_.quant and type_.quant.per_tensor):
        return node.op.kernel(node)
    real = node.op.kernel(Node(node.op, node.inputs, [Value("", type_.with_dtype(FLOAT32))], (), 0))
    shift = steps * float(type_.quant.scale)
    return lambda *operands: [to_stored(real(*operands)[0] + shift, type_)]


def _difference(index: int, wrong: Array, got: Array, want: Array, source: str) -> str:
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wrong.shape)))
    return (
        f"output {index} is wrong in {wrong.sum()} of {wrong.size} elements; "
        f"at {list(at)} it is {got[at]!s}, and {source} gives {want[at]!s}"
    )


class Expectation:
    """The reference's results for one call of a static graph."""

    def __init__(self, graph: Graph, inputs: Sequence[Array], tolerance: Tolerance) -> None:
        self._graph, self._inputs, self._tolerance = graph, inputs, tolerance
        self._wanted = [np.asarray(result) for result in interpreter(graph)(*inputs)]
        self.exact: Sequence[Array] | None = None  # under the backend's named rounding, whose codes must be just these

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
                return _difference(index, wrong, got, want, "the reference")
            quant = self._graph.outputs[index].quant
            if self.exact is not None and quant and (wrong := np.asarray(got != self.exact[index])).any():
                return _difference(index, wrong, got, self.exact[index], "the backend's named rounding")
            if self.exact is None and quant and (bias := self._bias(index, got)):
                return bias
        return None

    def _bias(self, index: int, got: Array) -> str | None:
        """Truncating in place of rounding stays within a step, but moves the mean by half of one."""
        value, want = self._graph.outputs[index], self._wanted[index].astype(FLOAT64)
        assert value.quant is not None
        inside = (want > value.quant.qmin) & (want < value.quant.qmax)
        # Equal results often have one cause, and so count as one.
        codes, groups = np.unique(want[inside], return_inverse=True)
        if len(codes) < _FEWEST_CODES or not value.quant.per_tensor or sum(map(_rounds, self._graph.nodes)) > 1:
            return None

        def errors(near: Array) -> Array:
            return np.asarray(np.bincount(groups, (got - near)[inside]) / np.bincount(groups))

        def shifted(steps: float) -> Array:
            results = interpreter(self._graph, lambda node: _shifted_kernel(node, steps))(*self._inputs)
            return np.asarray(results[index], FLOAT64)

        directions = {
            "up": 1,
            "away from 0": np.sign(codes),
            "away from the zero point": np.sign(codes - value.quant.zero_point),
        }
        for name, signs in directions.items():
            if abs(mean := np.mean(errors(want) * signs)) <= _MOST_BIAS * max(allowance(value, 0, self._tolerance), 1):
                continue
            # What no way of rounding explains must lean one way by more than chance.
            rest = errors(np.clip(got, shifted(-_NEAR_A_TIE), shifted(_NEAR_A_TIE))) * signs
            if np.sign(mean) * rest.sum() > _CHANCE * np.linalg.norm(rest):
                bias = f"{mean:+.2f} quantization steps on average"
                return f"output {index} is off by {bias}, counting {name}; does it truncate?"
        return None

    def _wrong(self, index: int, got: Array, further: Any) -> Array:
        want = self._wanted[index].astype(FLOAT64)
        allowed = allowance(self._graph.outputs[index], magnitudes(want), self._tolerance) + further
        if not is_float(got.dtype) and not np.any(allowed):
            return np.asarray(got != self._wanted[index])
        real = got.astype(FLOAT64)
        excused = ~np.isfinite(want) if self._tolerance.finite_only else np.isnan(want) & np.isnan(real)
        return np.asarray(~((real == want) | (np.abs(real - want) <= allowed) | excused))

    def _drift(self, index: int) -> Any:
        moved = drift(self._graph, self._inputs, self._tolerance)[index]
        # Where elements mix, a few trials cannot find each one's worst case; the tensor's worst stands in.
        mixes = not all(node.op.elementwise or node.op.moves for node in self._graph.nodes)
        return moved.max(initial=0) if mixes else moved
