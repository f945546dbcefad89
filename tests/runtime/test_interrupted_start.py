"""Ctrl-C while a backend starts a thread of its own."""

import numpy as np
import pytest
from support.interrupted_start import ctrl_c_in_thread_start
from support.small_graphs import assert_same_bits, coded, evaluate, linear, lowered, samples

from delegate_sdk.ir import Graph
from delegate_sdk.runtime.session import open_program


def test_ctrl_c_while_a_core_of_nnpi_like_starts_stays_ctrl_c():
    graph, rng = Graph(), np.random.default_rng(0)
    hidden = linear(graph, rng, graph.input("x", coded(0.1, 0, 64, 256)), 256, coded(0.1))
    graph.outputs = [linear(graph, rng, hidden, 256, coded(0.1))]
    program, inputs = lowered(graph, ["nnpi_like"], {"nnpi_like": {"cores": 3, "chunks": 3}}), samples(graph, rng)
    with open_program(program, threads=3) as session:
        with pytest.raises(KeyboardInterrupt), ctrl_c_in_thread_start():
            session.run(*inputs)
        assert_same_bits(session.run(*inputs), evaluate(graph, *inputs))
