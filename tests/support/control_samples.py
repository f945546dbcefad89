"""Small programs with branches, loops and sizes from data, built without torch, as those of format_samples.py are."""

import numpy as np

from delegate_sdk import ops
from delegate_sdk.ir import Graph, TensorType, dims, symbol
from delegate_sdk.ir.formulas import Derived
from delegate_sdk.ir.signature import GENERATOR, Tree
from delegate_sdk.ir.types import INT64
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.ops.control import Control
from delegate_sdk.ops.routine import OPERAND
from support.format_samples import N
from support.small_graphs import F32, floats, linear

STATE = {GENERATOR: np.zeros(2, INT64)}
COUNT = TensorType(INT64, ())


def apply(graph, name, *operands):
    dtype = operands[0].dtype
    return graph.add(ops.OPS[name](), *(graph.constant(x, dtype) if np.isscalar(x) else x for x in operands))


def body(build, *types):
    graph = Graph()
    graph.outputs = build(graph, *(graph.input(f"operand{index}", type_) for index, type_ in enumerate(types)))
    return graph


def total(graph, x):
    return graph.add(ops.Reshape(()), ops.reduce(graph, "sum", x, tuple(range(x.type.rank))))


def branching(graph, rng):
    """The branches' results differ in size, and one has a size that is computed in floats."""
    x, rows, scaled = graph.input("x", floats(N, 4)), symbol("rows", 0, 16), symbol("scaled", 0, 11)
    true = body(lambda g, x: [linear(g, rng, x, 3)], x.type)
    false = body(lambda g, x: [linear(g, rng, g.add(ops.Slice(0, 0, scaled), x), 3)], x.type)
    op = Control("cond", (floats(rows, 3),), (true, false), found=(dims.as_symbol(rows),))
    graph.outputs = [apply(graph, "tanh", graph.add(op, apply(graph, "gt", total(graph, x), 0), x))]
    derived = Derived(dims.as_symbol(scaled), ("trunc", ("mul", N, 0.7)))
    return positional_signature(graph)._replace(derived=(derived,))


def looping(graph, rng):
    """Writes a row of a cache in each iteration, with random numbers added."""
    x = graph.input("x", floats(1, 4))
    signature = positional_signature(graph)._replace(reads=("cache", GENERATOR), writes=("cache", GENERATOR))
    carried = [
        graph.constant(0, INT64),
        graph.input("cache", floats(4, 4)),
        graph.input(GENERATOR, COUNT.with_shape([2])),
    ]
    types = [value.type for value in carried]

    def step(g, index, cache, generator, x):
        row = apply(g, "add", x, g.add(ops.Random((1, 4)), generator))
        cache = g.add(ops.Put(), cache, g.add(ops.Reshape((1,)), index), row)
        return [apply(g, "add", index, 1), cache, apply(g, "add", generator, g.constant([0, 1], INT64))]

    bodies = body(lambda g, index, *_: [apply(g, "lt", index, 3)], *types, x.type), body(step, *types, x.type)
    _, cache, generator = graph.add_node(Control("while", (*types,), bodies, 3), [*carried, x]).outputs
    graph.outputs = [ops.reduce(graph, "sum", cache, (0,)), cache, generator]
    return signature._replace(result=Tree("tuple", (Tree("tensor"),)))


def scanning(graph, rng):
    def step(g, state, row):
        state = apply(g, "tanh", apply(g, "add", linear(g, rng, state, 4), row))
        return [state, total(g, state)]

    x = graph.input("x", floats(N, 1, 4))
    op = Control("scan", (floats(1, 4), floats(N)), (body(step, floats(1, 4), floats(1, 4)),), 1, 1)
    graph.outputs = graph.add_node(op, [graph.constant(np.ones((1, 4), F32)), x]).outputs


def selecting(graph, rng):
    """Picks the complex numbers whose real part is positive."""
    x, count = graph.input("x", floats(N, 2)), symbol("count", 0, 16)
    mask = graph.add(ops.Reshape((N,)), apply(graph, "gt", graph.add(ops.Slice(1, 0, 1), x), 0))
    graph.add(
        Control("measure", (COUNT,), found=(dims.as_symbol(count),)), total(graph, graph.add(ops.Convert(INT64), mask))
    )
    found = graph.add(ops.Routine("nonzero_static", (OPERAND, count, 0), (INT64,), ((count, 1),)), mask)
    graph.outputs = [graph.add(ops.Take(), x, graph.add(ops.Reshape((count,)), found))]
    signature, leaves = positional_signature(graph), (Tree("complex"),)
    return signature._replace(arguments=signature.arguments._replace(children=leaves), result=Tree("tuple", leaves))


METHODS = {build.__name__: build for build in (branching, looping, scanning, selecting)}
ATTACHMENTS = {"labels.txt": "caf\u00e9\ntea\n".encode(), "every byte": bytes(range(256))}


def decoding(graph, rng):
    """Writes one token's key and value into their caches, and attends to the tokens so far."""
    x, cache = graph.input("x", floats(1, 4)), floats(6, 4)
    names = ("position", "keys", "values")
    signature = positional_signature(graph)._replace(reads=names, writes=names)
    position = graph.input("position", COUNT.with_shape([1]))
    caches = [graph.add(ops.Put(), graph.input(name, cache), position, linear(graph, rng, x, 4)) for name in names[1:]]
    seen = apply(graph, "le", graph.constant(np.arange(6).reshape(1, 6), INT64), position)
    graph.outputs = [graph.add(ops.Attention(0.5), x, *caches, seen), apply(graph, "add", position, 1), *caches]
    return signature._replace(result=Tree("tuple", (Tree("tensor"),)))


def golden(backends):
    methods = {}
    for build in (*METHODS.values(), decoding):
        graph = Graph()
        signature = build(graph, np.random.default_rng(0))
        methods[build.__name__] = graph, signature or positional_signature(graph)
    state = {name: np.zeros((6, 4), F32) for name in ("keys", "values")}
    state |= STATE | {"position": np.zeros(1, INT64), "cache": np.zeros((4, 4), F32)}
    return lower_graphs(methods, state, find_targets(backends, None), bool(backends))
