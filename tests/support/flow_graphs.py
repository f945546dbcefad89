"""Small graphs with a branch, a loop, a scan and a size from data, built without torch."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Source, TensorType, Value, dims
from delegate_sdk.ops.control import Control

F32, I64 = np.dtype("float32"), np.dtype("int64")
ROW, COUNT = TensorType(F32, (4,)), TensorType(I64, ())
SUM = ops.OPS["sum"]((0,))


def named(graph, name, op, *operands):
    """Numbers become constants of the first operand's dtype."""
    operands = [x if isinstance(x, Value) else graph.constant(x, operands[0].dtype) for x in operands]
    with graph.deriving(name, [Source(name, f"net.py:1: {name}")]):
        node = graph.add_node(ops.OPS[op]() if isinstance(op, str) else op, operands)
    return node.outputs if node.outputs[1:] else node.output


def body(compute, **types):
    graph = Graph()
    graph.outputs = compute(graph, *(graph.input(name, type_) for name, type_ in types.items()))
    return graph


def _picked(graph, x, threshold=0, name="pick"):
    true = body(lambda g, y: [named(g, "grow", "exp", y)], y=ROW)
    false = body(lambda g, y: [named(g, "squash", "tanh", y)], y=ROW)
    total = named(graph, "total", SUM, x)
    positive = named(
        graph, "positive", "lt", graph.constant(threshold, F32), named(graph, "one", ops.Reshape(()), total)
    )
    return named(graph, name, Control("cond", (ROW,), (true, false)), positive, x)


def branch(threshold=0, name="pick"):
    """exp(x) if sum(x) > threshold else tanh(x)"""
    return body(lambda g, x: [_picked(g, x, threshold, name)], x=ROW)


def repeated(gain=2, start=0):
    """x * gain, n - start times. Step 0 comes before the loop."""
    test = body(lambda g, i, h, n: [named(g, "more", "lt", i, n)], i=COUNT, h=ROW, n=COUNT)
    step = body(
        lambda g, i, h, n: [named(g, "next", "add", i, 1), named(g, "gain", "mul", h, gain)], i=COUNT, h=ROW, n=COUNT
    )
    loop = Control("while", (COUNT, ROW), (test, step), carried=2)
    return body(
        lambda g, x, n: named(g, "repeat", loop, g.constant(start, I64), named(g, "size", "abs", x), n)[1:],
        x=ROW,
        n=COUNT,
    )


def scanned(length):
    """The sum of `branch` over the rows of x."""
    step = body(lambda g, so_far, row: [named(g, "sum", "add", so_far, _picked(g, row))], so_far=ROW, row=ROW)
    scan = Control("scan", (ROW,), (step,), carried=1, scanned=1)
    return body(lambda g, x: [named(g, "walk", scan, g.constant(np.zeros(4), F32), x)], x=TensorType(F32, (length, 4)))


def masked(threshold=0):
    """The sum of x, once for each element above the threshold."""

    def compute(g, x):
        kept = dims.Symbol("kept", 0, 4)
        above = named(g, "above", ops.Convert(I64), named(g, "mask", "lt", g.constant(threshold, F32), x))
        named(
            g,
            "size",
            Control("measure", (COUNT,), found=(kept,)),
            named(g, "count", ops.Reshape(()), named(g, "sum", SUM, above)),
        )
        spread = named(g, "spread", ops.Expand((dims.symbol(*kept),)), named(g, "total", SUM, x))
        return [named(g, "grow", "exp", spread)]

    return body(compute, x=ROW)
