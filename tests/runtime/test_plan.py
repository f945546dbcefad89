"""Who owns each array: state is updated in place where that is safe, and results are never shared or overwritten."""

import itertools

import numpy as np
import pytest

from delegate_sdk import InputError, PluginError, ops
from delegate_sdk.hooks import Backend, Executable, hookimpl
from delegate_sdk.ir import Graph, TensorType, symbol
from delegate_sdk.ir.signature import Tree
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.runtime.session import open_program

VECTOR, ONE = TensorType(np.dtype("float32"), (4,)), np.ones(1, np.float32)


def stateful(build, names=("cache",)):
    """build(graph, updated) gives the results and the new state; `updated` is the first state with x written in."""
    graph = Graph()
    index, x = graph.input("index", TensorType(np.dtype("int64"), (1,))), graph.input("x", VECTOR.with_shape((1,)))
    signature = positional_signature(graph)
    state = [graph.input(name, VECTOR) for name in names]
    results, writes = build(graph, graph.add(ops.Put(), state[0], index, x))
    graph.outputs = [*results, *writes]
    signature = signature._replace(result=Tree("tuple", (Tree("tensor"),) * len(results)), reads=names, writes=names)
    initial = {name: np.zeros(4, np.float32) for name in names}
    return open_program(lower_graphs({"forward": (graph, signature)}, initial, [], False))


def write(session, index):
    return session.run(np.array([index]), ONE)


def assert_disjoint(*arrays):
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_state_is_updated_in_place_and_returned_as_a_copy():
    session = stateful(lambda graph, updated: ([updated], [updated]))
    memory = session._state.arrays["cache"]
    (first,), (second,) = write(session, 0), write(session, 2)
    assert session._state.arrays["cache"] is memory
    assert (first.tolist(), second.tolist()) == ([1, 0, 0, 0], [1, 0, 1, 0])
    assert_disjoint(first, second, memory)


@pytest.mark.parametrize("negated", [False, True])
def test_state_whose_old_value_is_needed_is_kept(negated):
    def build(graph, updated):
        old = graph.inputs[2]
        return [graph.add(ops.OPS["neg"](), old) if negated else old], [updated]

    session = stateful(build)
    assert [abs(write(session, index)[0]).tolist() for index in (0, 1)] == [[0, 0, 0, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("second", [lambda graph, updated: updated, lambda graph, updated: graph.inputs[2]])
def test_two_states_never_share_an_array(second):
    session = stateful(lambda graph, updated: ([graph.inputs[3]], [updated, second(graph, updated)]), ("a", "b"))
    results = [write(session, index)[0] for index in range(3)]
    assert_disjoint(*results, *session._state.arrays.values())
    assert session._state.arrays["a"].tolist() == [1, 1, 1, 0] and results[2][0] == 1 and results[2][2] == 0


def test_changing_a_result_leaves_the_state_alone():
    session = stateful(lambda graph, updated: ([total := graph.add(ops.OPS["add"](), updated, updated)], [total]))
    write(session, 0)[0][...] = 99
    assert write(session, 1)[0].tolist() == [4, 2, 0, 0]


def session_of(graph, backend=None, result=None):
    signature, backends = positional_signature(graph), [backend] if backend else []
    signature = signature._replace(result=result or signature.result)
    program = lower_graphs({"forward": (graph, signature)}, {}, find_targets(backends, None), False)
    return open_program(program, backends=backends)


def test_inputs_constants_and_repeats_come_back_as_arrays_of_their_own():
    graph, x, weight = Graph(), np.arange(4, dtype=np.float32), np.ones(4, np.float32)
    given = graph.input("x", VECTOR)
    negated = graph.add(ops.OPS["neg"](), given)
    graph.outputs = [given, graph.constant(weight), negated, negated, graph.add(ops.Reshape((2, 2)), given)]
    session = session_of(graph)
    results = [*session.run(x), *session.run(x)]
    assert_disjoint(x, weight, *results)
    assert all(result.flags.writeable for result in results) and results[3].tolist() == (-x).tolist()


def test_sizes_that_give_a_negative_shape_are_refused():
    graph, n = Graph(), symbol("n")
    graph.outputs = [graph.add(ops.Slice(0, 0, n - 2), graph.input("x", VECTOR.with_shape((n,))))]
    with pytest.raises(InputError, match="cannot run with sizes"):
        session_of(graph).run(ONE)


class OnDevice(np.ndarray):
    pass


class Negator(Executable):
    @hookimpl
    def delegate_backend(self):
        return Backend("negator")

    @hookimpl
    def delegate_partition(self, node):
        return node.op.name == "neg"

    @hookimpl
    def delegate_load(self):
        return self

    def plan(self, graph):
        return lambda inputs, outputs: np.negative(inputs[0], outputs[0])

    def allocate(self, index, type_):
        return OnDevice(type_.static_shape, type_.dtype)


@pytest.mark.parametrize(
    ("outputs", "kinds"),
    [
        (lambda graph, y: [y], [OnDevice]),
        (lambda graph, y: [y, y], [np.ndarray] * 2),
        (lambda graph, y: [y, graph.add(ops.OPS["exp"](), y)], [np.ndarray] * 2),
    ],
)
def test_only_what_goes_straight_to_the_caller_is_allocated_by_the_backend(outputs, kinds):
    graph = Graph()
    graph.outputs = outputs(graph, graph.add(ops.OPS["neg"](), graph.input("x", VECTOR.with_shape((symbol("n"),)))))
    session = session_of(graph, Negator())
    first, second = session.run(ONE), session.run(ONE + 1)
    assert [*map(type, first)] == kinds and (first[0].tolist(), second[0].tolist()) == ([-1], [-2])


def test_a_failing_allocation_names_the_plugin_and_a_number_needs_none():
    class Full(Negator):
        def allocate(self, index, type_):
            raise OSError("no room")

    def build(result):
        graph = Graph()
        graph.outputs = [graph.add(ops.OPS["neg"](), graph.input("x", VECTOR.with_shape(())))]
        return session_of(graph, Full(), Tree(result))

    assert build("number").run(np.float32(2)) == -2
    with pytest.raises(PluginError, match=r"negator failed.*no room"):
        build("tensor").run(np.float32(2))
