"""At a delegate's edge, an implicit q or dq leaves no node: the real op's own codes are the external value."""

import torch
import torch.nn.functional as F
from support.helpers import codes, dequantize, module, quantize, rounded, steps
from support.model_cases import Case, Takes, run_case
from torch import randn


def conv(m, x, gain=1.0):
    return F.conv2d(x, dequantize(m.w, 0.004 * gain))


def lowered(forward, *args, takes=("conv",)):
    return run_case(lambda: Case(module(forward, w=codes(3, 3, 1, 1)), args, steps=2), [Takes(*takes)])


def edges(program):
    """The one delegate's (external id, dtype, quantization) for its inputs, and for its outputs."""
    (step,) = [step for step in program.describe()["steps"] if step["backend"]]
    return [[(v["external_id"], v["dtype"], v["quantization"]) for v in step[side]] for side in ("inputs", "outputs")]


def int8(external_id, scale, zero_point=0):
    return external_id, "int8", f"scale {scale}, zero point {zero_point}, -128..127"


SHAPE = (1, 3, 6, 6)


def test_codes_cross_both_edges_when_the_host_converts():
    program = lowered(lambda m, x: rounded(conv(m, rounded(x, 0.03, 4)), 0.02, -5), randn(SHAPE))
    assert steps(program) == [(None, ["quantize"]), ("takes", ["conv"]), (None, ["dequantize"])]
    assert edges(program) == [[int8(0, 0.03, 4)], [int8(1, 0.02, -5)]]


def test_a_backend_that_converts_has_float_edges():
    program = lowered(
        lambda m, x: rounded(conv(m, rounded(x, 0.03)), 0.02), randn(SHAPE), takes=("conv", "quantize", "dequantize")
    )
    assert steps(program) == [("takes", ["quantize", "conv", "dequantize"])]
    assert edges(program) == [[(0, "float32", None)], [(1, "float32", None)]]


def test_model_inputs_and_outputs_are_the_convs_own_codes():
    program = lowered(lambda m, x: quantize(conv(m, dequantize(x, 0.03, 4)), 0.02, -5), codes(*SHAPE))
    assert steps(program) == [("takes", ["conv"])]
    assert edges(program) == [[int8(0, 0.03, 4)], [int8(1, 0.02, -5)]]


def test_a_pair_between_two_ops_is_one_inner_value():
    program = lowered(lambda m, x: quantize(conv(m, rounded(conv(m, dequantize(x, 0.03)), 0.02)), 0.01), codes(*SHAPE))
    assert steps(program) == [("takes", ["conv", "conv"])]


def test_the_q_after_a_relu_describes_the_pair():
    program = lowered(
        lambda m, x: quantize(conv(m, dequantize(x, 0.03)).relu(), 0.02, -100), codes(*SHAPE), takes=("conv", "relu")
    )
    assert steps(program) == [("takes", ["conv", "relu"])]
    assert edges(program)[1] == [int8(1, 0.02, -100)]


def test_a_weight_that_is_quantized_in_the_graph_is_resolved_when_lowering():
    def forward(m, x):
        return quantize(F.conv2d(dequantize(x, 0.03), rounded(m.w.float() / 300, 0.004)), 0.02)

    assert steps(lowered(forward, codes(*SHAPE))) == [("takes", ["conv"])]


def test_an_output_is_also_read_inside():
    def forward(m, x):
        y = quantize(conv(m, dequantize(x, 0.03)), 0.02)
        return y, quantize(conv(m, dequantize(y, 0.02)), 0.01)

    program = lowered(forward, codes(*SHAPE))
    assert steps(program) == [("takes", ["conv", "conv"])]
    assert edges(program)[1] == [int8(1, 0.02), int8(2, 0.01)]


def test_quantized_users_inside_and_outside_share_the_codes():
    def forward(m, x):
        y = quantize(conv(m, dequantize(x, 0.03)), 0.02)
        return quantize(conv(m, dequantize(y, 0.02)), 0.01), quantize(F.max_pool2d(dequantize(y, 0.02), 2), 0.02)

    assert steps(lowered(forward, codes(*SHAPE))) == [("takes", ["conv", "conv"]), (None, ["max_pool"])]


def test_only_a_float_user_gets_a_real_dequantize():
    def forward(m, x):
        y = rounded(conv(m, dequantize(x, 0.03)), 0.02)
        return quantize(conv(m, y), 0.01), y.sin()

    assert steps(lowered(forward, codes(*SHAPE))) == [("takes", ["conv", "conv"]), (None, ["dequantize", "sin"])]


def test_one_input_feeds_two_dequantizes():
    def forward(m, x):
        return [quantize(conv(m, dequantize(x, 0.03), gain), 0.02) for gain in (1.0, 0.5)]

    program = lowered(forward, codes(*SHAPE))
    assert steps(program) == [("takes", ["conv", "conv"])]
    assert edges(program)[0] == [int8(0, 0.03)]


def test_one_input_is_read_with_two_scales_and_as_integers():
    def forward(m, x):
        return quantize(conv(m, dequantize(x, 0.03)), 0.02), quantize(conv(m, dequantize(x, 0.01, 9)), 0.02), x + 1

    ran = [op for _, ops in steps(lowered(forward, codes(*SHAPE))) for op in ops]
    assert ran.count("conv") == 2
    assert not {"quantize", "dequantize", "rescale"} & set(ran)


def test_a_result_with_no_q_is_float():
    program = lowered(lambda m, x: conv(m, dequantize(x, 0.03)), codes(*SHAPE))
    assert steps(program) == [("takes", ["conv"])]
    assert edges(program) == [[int8(0, 0.03)], [(1, "float32", None)]]


def test_a_result_with_a_float_user_keeps_its_q():
    def forward(m, x):
        y = conv(m, dequantize(x, 0.03))
        return quantize(y, 0.02), y

    assert steps(lowered(forward, codes(*SHAPE))) == [("takes", ["conv"]), (None, ["quantize"])]


def test_a_float_operand_is_not_rounded():
    program = lowered(lambda m, x: quantize(conv(m, x), 0.02), randn(SHAPE))
    assert edges(program)[0] == [(0, "float32", None)]


def test_codes_are_passed_through_and_returned_twice():
    def forward(m, x):
        y = quantize(conv(m, dequantize(x, 0.03)), 0.02)
        return y, x, y

    program = lowered(forward, codes(*SHAPE))
    assert steps(program) == [("takes", ["conv"])]
    assert edges(program) == [[int8(0, 0.03)], [int8(1, 0.02)]]


def test_a_dynamic_dequantize_is_implicit_and_the_result_float():
    def forward(m, x):
        qd, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        scale, zero_point = qd.choose_qparams.tensor(x, -128, 127, 2.0**-12, torch.int8)
        x = qd.dequantize_per_tensor.tensor(
            qd.quantize_per_tensor.tensor(x, scale, zero_point, *limits), scale, zero_point, *limits
        )
        return F.linear(x, dequantize(m.w.view(3, 3), 0.004))

    program = lowered(forward, randn(5, 3), takes=("dynamic_linear",))
    assert steps(program) == [(None, ["choose_qparams", "quantize"]), ("takes", ["linear"])]
    assert [dtype for _, dtype, _ in edges(program)[0]] == ["int8", "float32", "int32"]
