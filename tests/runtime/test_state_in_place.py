"""A library's step that overwrites the session's state."""

import numpy as np
import pytest
from support.small_graphs import floats

from delegate_sdk import InputError, ops
from delegate_sdk.ir import Graph
from delegate_sdk.ir.signature import Tree
from delegate_sdk.ir.types import INT64
from delegate_sdk.lowering.pipeline import find_targets, lower_graphs, positional_signature
from delegate_sdk.runtime.session import open_program


@pytest.mark.parametrize("dtype", [*map(np.dtype, ("float32", "float16", "int16"))], ids=str)
def test_xnnpack_like_adds_to_state_in_place_and_a_bad_index_changes_nothing(dtype):
    graph = Graph()
    rows, values = graph.input("rows", floats(3, dtype=INT64)), graph.input("values", floats(3, 2, dtype=dtype))
    signature = positional_signature(graph)._replace(reads=("sums",), writes=("sums",), result=Tree("tensor"))
    sums = graph.add(ops.IndexPut(True), graph.input("sums", floats(4, 2, dtype=dtype)), values, rows)
    graph.outputs = [graph.add(ops.Slice(1, 0, 1), sums), sums]
    targets, ones = find_targets(["xnnpack_like"], None), np.ones((3, 2), dtype)
    program = lower_graphs({"forward": (graph, signature)}, {"sums": np.zeros((4, 2), dtype)}, targets, True)
    assert program.methods["forward"].variants[0].steps[0].updates
    with open_program(program, 2, False) as session:
        session.run(np.array([0, -1, 0]), ones)
        with pytest.raises(InputError, match="index 4"):
            session.run(np.array([1, 2, 4]), ones)
        assert session.run(np.array([1, 1, 3]), ones).ravel().tolist() == [2, 2, 0, 2]
