import numpy as np
import pytest
from support.small_graphs import F16, chain, coded, evaluate, floats, names

from delegate_sdk import GraphError, ops
from delegate_sdk.ir import Graph, Source, Value, symbol
from delegate_sdk.ir.graph import boundary, subgraph

RELU, NEG, ADD = (ops.OPS[name]() for name in ("relu", "neg", "add"))


def diamond():
    graph = Graph()
    x = graph.input("x", floats(3))
    left, right = graph.add(RELU, x), graph.add(NEG, x)
    graph.outputs = [graph.add(ADD, left, right)]
    return graph, x, left, right


def test_replace_moves_readers_and_every_output_slot():
    graph, _, left, right = diamond()
    graph.outputs = [left, *graph.outputs, left]
    graph.replace(left, right)
    assert graph.outputs[0] is graph.outputs[2] is right
    assert not left.users and not graph.is_output(left) and graph.sole_user(right) is None
    graph.prune()
    assert names(graph) == ["neg", "add"]


def test_replace_by_a_reader_of_the_old_value_makes_no_cycle():
    graph, _, left, _ = diamond()
    graph.replace(left, graph.add(NEG, left))
    assert evaluate(graph, np.float32([1, -2, 3]))[0].tolist() == [-2, 2, -6]


def test_a_node_that_reads_a_value_twice_is_its_sole_user():
    graph = Graph()
    x = graph.input("x", floats(3))
    total = graph.add(ADD, x, x)
    assert graph.sole_user(x) is total.producer
    assert graph.prune() == [x, x] and not x.users


def test_a_long_chain_needs_no_recursion():
    graph = chain(floats(1), *[NEG] * 3000)
    for position, node in enumerate(reversed(graph.nodes)):
        node.position = position
    graph.add(RELU, graph.inputs[0])
    graph.prune()
    assert evaluate(graph.copy(), np.float32([2]))[0] == 2


def test_a_cycle_is_an_error():
    graph, x, _, _ = diamond()
    graph.replace(x, graph.outputs[0])
    with pytest.raises(GraphError, match=r"cycle|itself"):
        graph.verify()


def test_a_copy_shares_weights_fills_in_sizes_and_is_independent():
    graph, n = Graph(), symbol("n")
    total = graph.add(ADD, graph.input("x", floats(n, 2)), graph.constant(np.ones(2, np.float32)))
    graph.outputs = [graph.add(ops.Reshape((2 * n,)), total)]
    copy = graph.copy({"n": 3})
    assert copy.is_static and not graph.is_static and copy.nodes[1].op.shape == (6,)
    assert copy.constants[0].storage is graph.constants[0].storage and not copy.constants[0].data.flags.writeable
    copy.outputs = []
    copy.prune()
    assert (names(copy), names(graph)) == ([], ["add", "reshape"])


def test_a_subgraph_has_the_boundary_of_its_nodes():
    graph, x, left, right = diamond()
    nodes = [left.producer, graph.outputs[0].producer]
    inputs, outputs = boundary(graph, nodes)
    assert (inputs, outputs) == ([x, right], [graph.outputs[0]])
    assert evaluate(subgraph(nodes, inputs, outputs), np.float32([1, -1, 0]), np.float32([5] * 3))[0].tolist() == [
        6,
        5,
        5,
    ]


def test_derived_nodes_inherit_name_and_sources_and_are_listed_outward():
    graph, x, _, _ = diamond()
    with graph.deriving("outer", [Source("a", "f.py:1")]) as added:
        first = graph.add(RELU, x).producer
        with graph.derived_from(first):
            second = graph.add(NEG, x).producer
    assert added == [first, second] and (second.name, second.sources) == ("outer", (Source("a", "f.py:1"),))


@pytest.mark.parametrize("wrong", [floats(4), floats(3, dtype=F16), coded([0.1, 0.2], 0, 3)], ids=str)
def test_verify_names_a_node_of_the_wrong_type(wrong):
    graph = chain(floats(3), RELU)
    graph.outputs[0].type = wrong
    with pytest.raises(GraphError, match="relu"):
        graph.verify()


def test_verify_finds_undefined_values():
    graph, _, left, _ = diamond()
    graph.remove(left.producer)
    with pytest.raises(GraphError, match="nothing before it defines"):
        graph.verify()
    graph = Graph()
    graph.outputs = [Value("stray", floats(1))]
    with pytest.raises(GraphError, match="nothing defines the output stray"):
        graph.verify()


def test_adding_an_ill_typed_node_names_the_op_and_changes_nothing():
    graph, x, _, _ = diamond()
    with pytest.raises(GraphError, match="add does not take"):
        graph.add(ADD, x)
    assert len(graph.nodes) == 3
