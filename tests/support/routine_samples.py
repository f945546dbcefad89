"""A graph and inputs for each routine that xnnpack_like takes, with ties, NaN and points outside the image."""

import itertools

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, TensorType
from delegate_sdk.ir.types import INT64, is_float
from delegate_sdk.ops.routine import OPERAND
from delegate_sdk.ops.routines import FUNCTIONS
from support.small_graphs import BF16, F16, F32, F64


def routine_graph(function, *arguments):
    """The arrays among the arguments are the inputs. Real results have the first one's dtype."""
    inputs = [x for x in arguments if isinstance(x, np.ndarray)]
    with np.errstate(all="ignore"):
        wide = (x.astype(F32) if isinstance(x, np.ndarray) and x.dtype == BF16 else x for x in arguments)
        results = FUNCTIONS[function](*wide)
    results = [np.asarray(y) for y in (results if isinstance(results, tuple) else (results,))]
    dtypes = tuple(inputs[0].dtype if is_float(y.dtype) and is_float(inputs[0].dtype) else y.dtype for y in results)
    template = tuple(OPERAND if isinstance(x, np.ndarray) else x for x in arguments)
    graph = Graph()
    operands = [graph.input(f"x{index}", TensorType(x.dtype, x.shape)) for index, x in enumerate(inputs)]
    op = ops.Routine(function, template, dtypes, tuple(y.shape for y in results))
    graph.outputs = list(graph.add_node(op, operands).outputs)
    return graph, inputs


def calls(dtype, rows=3):
    """(function, *arguments) tuples. With no `rows`, every operand that has a batch is empty."""
    rng = np.random.default_rng(0)

    def noise(*shape):
        return (3 * rng.standard_normal(shape)).astype(dtype)

    def tied(*shape):
        x = rng.integers(0, 6, shape).astype(dtype)
        x[rng.random(shape) < 0.06 * is_float(dtype)] = np.nan if is_float(dtype) else 0
        return x

    mask, counts = rng.random((rows, 7)) < 0.5, rng.integers(0, 4, rows)
    yield "check", noise(rows, 2), np.ones((rows, 3), bool), "it holds"
    yield from (("nonzero_static", tied(rows, *shape), 3 * rows, -7) for shape in ((), (2, 3)))
    yield "repeat_indices", counts, int(counts.sum())
    yield "masked_scatter", noise(7), mask, noise(rows, 7)
    yield "as_strided", noise(rows, 6), (6, 1), (rows, 2, 3), (6, 1, 2), 0
    yield "as_strided", noise(rows, 6), (1, 4), (rows, 3), (1, 8), 4
    yield "as_strided_scatter", noise(rows, 6), noise(rows, 2), (6, 1), (rows, 2), (6, 3), 1
    for right in (False, True):
        yield "searchsorted", np.sort(tied(rows, 9).astype(F64)).astype(dtype), tied(rows, 5), right, None
        yield "running_extreme", tied(rows, 9, 5), -1 - right, right
        if rows or is_float(dtype):  # the median of nothing is NaN
            yield "median", tied(rows, 8, 5), 1 if rows else None, right
    yield "searchsorted", np.array([4, 0, 2], dtype), tied(rows, 2, 3), False, np.array([1, 2, 0])
    yield "mode", tied(rows, 9), -1
    yield "cumprod", noise(rows, 5, 2), 1
    yield "max_pool_with_indices", tied(rows, 5, 7, 8), (4, 3), (3, 2), (2, 3), (1, 1), (1, 2)
    yield "adaptive_max_pool", tied(rows, 2, 5, 7, 4), (2, 3, 5)
    if not is_float(dtype):
        return
    edges = np.array([0, -0.0, 1, -1, 1e-6, 0.3, -0.999, 2.5, -2.5, np.inf, np.nan]).astype(dtype)[: 11 * rows]
    yield from ((function, edges) for function in ("erfinv", "lgamma", "frexp"))
    yield "nextafter", edges[:, None], edges, dtype
    yield "logcumsumexp", 20 * noise(rows, 9), 1
    if dtype in (F16, BF16):
        return
    yield from (("histc", noise(rows, 30), 5, *limits) for limits in ((0, 0), (-1, 2)))
    for mode, padding in itertools.product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection")):
        yield "grid_sample", noise(rows, 3, 5, 6), noise(rows, 4, 3, 2) / 3, mode, padding, len(mode + padding) % 2 == 0
    yield "grid_sample", noise(rows, 2, 3, 1, 4), noise(rows, 2, 3, 2, 3) / 3, "linear", "reflection", True
    for mode, corners in (("linear", False), ("cubic", True), ("lanczos", False)):
        yield "antialiased_resize", noise(rows, 2, 17, 5), mode, (4, 9), (None, 1.9), corners


SAMPLED_DTYPES = (F32, F64, F16, BF16, INT64, np.dtype("uint8"))
