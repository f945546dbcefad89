"""What a tolerance for one op allows in a chain: as much as the outputs move when each inner value is off by it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from delegate_sdk.hooks.answers import Tolerance
from delegate_sdk.ir import Array, Graph, Node, Value
from delegate_sdk.ir.dtypes import BFLOAT16
from delegate_sdk.ir.op import Kernel
from delegate_sdk.ir.types import FLOAT16, FLOAT64, is_float
from delegate_sdk.ops import Fused, interpreter

_SAMPLES = 8
_EPSILON = {FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7}


def allowance(value: Value, magnitudes: Any, tolerance: Tolerance) -> Any:
    """How far one op's stored result may be off."""
    if is_float(value.dtype):
        # Two float32 results that agree can still round to neighbouring 16-bit floats.
        rounding = tolerance.steps * _EPSILON.get(value.dtype, 0)
        return tolerance.atol + (tolerance.rtol + rounding) * magnitudes
    if value.quant and value.dtype.itemsize == 2 and tolerance.wide_steps is not None:
        return tolerance.wide_steps
    return tolerance.steps if value.quant or value.made_by("quantize_dynamic", "choose_qparams") else 0


def magnitudes(array: Array) -> Array:
    """Zero where the array is not finite."""
    return np.asarray(np.nan_to_num(np.abs(np.asarray(array, FLOAT64)), posinf=0))


def drift(
    graph: Graph,
    inputs: Sequence[Array],
    tolerance: Tolerance,
    slack: Callable[[Node, Sequence[Array]], Any] = lambda node, operands: 0,
) -> list[Array]:
    """For each element of each output, the most that it moved in a few seeded trials.

    `slack` gives how much further a node's results may be off.
    """
    random = np.random.default_rng(0)

    def nudge(value: Value, result: Array, further: Any, sample: int) -> Array:
        allowed = further + (allowance(value, magnitudes(result), tolerance) if value.users else 0)
        if not np.any(allowed):
            return result
        real = np.asarray(result, FLOAT64)
        real = real + allowed * ((1, -1)[sample] if sample < 2 else random.choice((1, -1), real.shape))
        if not is_float(value.dtype):
            real = np.clip(real, np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)
        return np.asarray(real).astype(value.dtype)

    def trial(sample: int) -> Sequence[Array]:
        def kernel_for(node: Node) -> Kernel:
            kernel = interpreter(node.op.body, kernel_for) if isinstance(node.op, Fused) else node.op.kernel(node)
            if node.op.name == "reinterpret" or (node.op.moves and node.output.quant == node.inputs[0].quant):
                return kernel
            return lambda *arrays: [
                nudge(value, result, slack(node, arrays), sample)
                for value, result in zip(node.outputs, kernel(*arrays), strict=True)
            ]

        return interpreter(graph, kernel_for)(*inputs)

    wanted = [np.asarray(result, FLOAT64) for result in interpreter(graph)(*inputs)]
    with np.errstate(all="ignore"):
        trials = zip(*map(trial, range(_SAMPLES)), strict=True)
        return [
            np.max([magnitudes(np.asarray(result, FLOAT64) - want) for result in results], 0)
            for results, want in zip(trials, wanted, strict=True)
        ]
