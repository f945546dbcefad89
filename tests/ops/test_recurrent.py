"""LSTMs, GRUs and plain RNNs against PyTorch: on the host, on xnnpack_like, and expanded."""

import numpy as np
import pytest
import torch
from support.any_length import any_length
from support.helpers import check, module, steps, to_numpy
from torch import nn, randn
from torch.export import Dim

import delegate_sdk
from delegate_sdk import ops
from delegate_sdk.ir import Graph, TensorType
from delegate_sdk.ops.recurrent import LONGEST_EXPANSION
from delegate_sdk.ops.routine import OPERAND

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5),
    "projected lstm": lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=2),
    "projected lstm with no bias": lambda: nn.LSTM(3, 5, bias=False, proj_size=4),
    "gru": lambda: nn.GRU(3, 5, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 5, batch_first=True),
    "relu": lambda: nn.RNN(3, 5, 2, bias=False, nonlinearity="relu"),
}
NATIVE = {"backends": ["xnnpack_like"], "strict": True}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def first_states(layer, x):
    lasts = layer(x)[1]
    return tuple(map(torch.randn_like, lasts)) if isinstance(lasts, tuple) else torch.randn_like(lasts)


def op_names(program):
    return {name for _, names in steps(program) for name in names}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_given_states_matches_pytorch(name):
    layer, x = LAYERS[name](), randn(4, 2, 3)
    net, states = module(lambda m, x, states: m.layer(x, states), layer=layer), first_states(layer, x)
    assert op_names(check(net, x, states)) & {"lstm", "gru", "rnn"}
    check(net, x, states, **NATIVE)
    expanded = check(net, x, states, backends=["nnpi_like"], rtol=1e-2, atol=1e-2)  # it computes in float16
    assert not op_names(expanded) & {"lstm", "gru", "rnn"}


@pytest.mark.parametrize("name", LAYERS)
def test_the_expansion_means_the_same(name):
    layer, x = LAYERS[name](), randn(3, 2, 3)
    program = delegate_sdk.lower(torch.export.export(layer.eval(), (x,)))
    (step,) = program.methods["forward"].variants[0].steps
    node = next(node for node in step.graph.nodes if isinstance(node.op, ops.Recurrent))
    graph, arrays = Graph(), [randn(value.shape).numpy() for value in node.inputs]
    graph.outputs = node.op.expand(graph, *(graph.input("x", value.type) for value in node.inputs))
    graph.verify()
    for got, want in zip(ops.interpreter(graph)(*arrays), node.op.evaluate(*arrays), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, False, "relu")]
)
def test_a_cell_is_one_step_of_a_layer(cell):
    net = module(lambda m, x: (m.cell(x[1], m.cell(x[0])), m.cell(x[0, 0])), cell=cell(3, 5))
    assert op_names(check(net, randn(2, 4, 3))) & {"lstm", "gru", "rnn"}
    check(net, randn(2, 4, 3), **NATIVE)


@pytest.mark.parametrize("lowering", [{}, NATIVE], ids=["host", "native"])
def test_the_length_and_the_batch_may_be_dynamic(lowering):
    def forward(m, x):
        with any_length("gru"):
            return m.layer(x)

    net = module(forward, layer=nn.GRU(3, 5, batch_first=True, bidirectional=True))
    more = [(randn(1, 1, 3),), (randn(7, 9, 3),)]
    check(net, randn(2, 4, 3), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},), more=more, **lowering)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lowering", [{}, NATIVE], ids=["host", "native"])
def test_a_16_bit_layer_is_within_its_rounding(dtype, lowering):
    net = module(lambda m, x: m.layer(x), layer=LAYERS["projected lstm"]().to(dtype))
    check(net, randn(2, 4, 3).to(dtype), rtol=0, atol=2 * torch.finfo(dtype).eps, **lowering)


def test_weights_that_are_inputs_run_natively_by_the_expansion():
    net = module(lambda m, x, h, a, b: torch.gru(x, h, [a, b], False, 1, 0.0, False, False, False))
    check(net, randn(3, 2, 4), randn(1, 2, 5), randn(15, 4), randn(15, 5), **NATIVE)


def test_a_long_layer_leaves_only_its_recurrence_to_the_host():
    net = module(lambda m, x: m.layer(x)[0], layer=nn.RNN(3, 4))
    program = check(net, randn(LONGEST_EXPANSION + 1, 1, 3), backends=["nnpi_like"], rtol=1e-2, atol=1e-2)
    assert steps(program) == [("nnpi_like", ["linear"]), (None, ["rnn"])]


def test_dropout_in_training_is_refused():
    with pytest.raises(delegate_sdk.UnsupportedError, match=r"model\.eval"):
        delegate_sdk.lower(torch.export.export(nn.GRU(3, 4, 2, dropout=0.5), (randn(2, 1, 3),)))


@pytest.mark.parametrize(
    ("layer", "multiply_adds"),
    [
        (nn.LSTM(8, 16, proj_size=4, bias=False), 4 * 16 * (8 + 4) + 16 * 4),
        (nn.GRU(8, 16, 2, bidirectional=True, batch_first=True), 2 * 3 * 16 * ((8 + 16) + (32 + 16))),
    ],
    ids=str,
)
def test_a_layer_counts_its_products_at_every_step(layer, multiply_adds):
    program = delegate_sdk.lower(torch.export.export(layer.eval(), (randn(5, 3, 8),)))
    (step,) = program.methods["forward"].variants[0].steps
    layers = [node for node in step.graph.nodes if isinstance(node.op, ops.Recurrent | ops.Linear)]
    assert sum(node.op.arithmetic(node) for node in layers) == 2 * 5 * 3 * multiply_adds


def test_the_routine_of_older_files_still_runs():
    layer, x = nn.LSTM(3, 5, bidirectional=True), randn(4, 2, 3)
    states = first_states(layer, x)
    y, lasts = layer(x, states)
    want, arrays = [*map(to_numpy, (y, *lasts))], [*map(to_numpy, (x, *states, *layer.parameters()))]
    arguments = "lstm", OPERAND, (OPERAND,) * 2, (OPERAND,) * 8, True, 2
    op, graph = ops.Routine("recurrent", arguments, (*(a.dtype for a in want),), (*(a.shape for a in want),)), Graph()
    node = graph.add_node(op, [graph.input("x", TensorType(a.dtype, a.shape)) for a in arrays])
    for got, expected in zip(op.kernel(node)(*arrays), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    assert op.arithmetic(node) == 2 * 4 * 2 * 2 * 20 * (3 + 5)
