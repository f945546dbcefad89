"""What `compare` puts down to rounding, and what it does not."""

import numpy as np
import pytest

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType

F32, I8 = np.dtype("float32"), np.dtype("int8")


@pytest.fixture
def judged(delegate, save):
    """The report on the last layer, when its first element is off by `nudge`."""

    def judged(graph, inputs, nudge):
        name = graph.outputs[0].name
        save(graph, wrong=name, nudge=nudge)
        np.savez("inputs.npz", *inputs)
        options = (f"--lowering-option=toy.wrong={name}", f"--lowering-option=toy.nudge={nudge}")
        report = delegate("compare", "model.dlg", "inputs.npz", *options, "--json").data
        assert not report["edges_only"]
        return [layer for layer in report["layers"] if layer["node"] == name][-1]

    return judged


def layers(dtype, fused):
    """linear, or linear+relu, and then an op that reads the result."""
    graph, random = Graph(), np.random.default_rng(0)
    type_ = TensorType(np.dtype(dtype), (64, 64), Quantization(0.05) if dtype == "int8" else None)
    weight = graph.constant(np.eye(64), type_.dtype, Quantization(1.0) if type_.quant else None)
    y = graph.add(
        ops.Linear(), graph.input("x", type_), weight, graph.constant(np.zeros(64), type_.real.dtype), like=type_
    )
    y = graph.add(ops.OPS["relu"](), y, like=type_) if fused else y
    graph.outputs = [y, graph.add(ops.OPS["neg"](), y, like=type_)]
    return graph, [random.integers(64, 100, (64, 64)).astype(dtype)]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_layer_that_is_twelve_steps_off_is_wrong_however_faint_the_noise(judged, dtype, fused):
    step = 1 if dtype == "int8" else 1 / 16
    assert not judged(*layers(dtype, fused), step)["wrong"]
    layer = judged(*layers(dtype, fused), 12 * step)
    assert layer["wrong"] and layer["snr_db"] > 50


def test_a_code_that_rounds_the_other_way_inside_a_fused_layer_may_grow(judged):
    graph, (x,) = layers("int8", False)
    coarse = graph.outputs[0]
    graph.outputs = [graph.add(ops.OPS["relu"](), coarse, like=TensorType(I8, (), Quantization(0.01)))]
    x = x // 4
    assert not judged(graph.copy(), [x], 5)["wrong"]  # one step of the linear's
    assert judged(graph.copy(), [x], -12)["wrong"]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sum_whose_terms_cancel_keeps_their_rounding(judged, dynamic, fused):
    def layer(first_row):
        """Like a language model's first token, whose one huge feature leaves the other codes near the zero point."""
        graph, random = Graph(), np.random.default_rng(0)
        x, weight = random.uniform(1, 2, (16, 512)), random.choice([-4, 4], (256, 512))
        x[0], weight[0] = first_row, np.resize([4, -4], 512)
        weight[0, -2:] = 0
        inner, bias = graph.input("x", TensorType(F32, x.shape)), graph.constant(np.ones(256), F32)
        if dynamic:
            parameters = graph.add_node(ops.ChooseQParams((1,), -128, 127, 1e-7), [inner]).outputs
            codes = graph.add(ops.QuantizeDynamic(I8, -128, 127), inner, *parameters)
            y = graph.add(ops.DynamicLinear(), codes, graph.constant(weight, I8, Quantization(0.25)), bias, *parameters)
        else:
            y = graph.add(ops.Linear(), inner, graph.constant(weight / 4, F32), bias)
        graph.outputs = [graph.add(ops.OPS["relu"](), y) if fused and not dynamic else y]
        if fused and dynamic:
            graph.outputs = [graph.add(ops.OPS["abs"](), y)]
            ops.fuse(graph, [y.producer, graph.outputs[0].producer], "linear_abs")
        return graph, [x.astype(F32)]

    huge = np.append(np.zeros(511), 2000) if dynamic else np.full(512, 2000)
    assert not judged(*layer(huge), 0.05)["wrong"]
    assert judged(*layer(huge), 1)["wrong"]
    assert judged(*layer(huge / 2000), 0.05)["wrong"]
