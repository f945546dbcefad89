"""The toolkit's integers, against exact arithmetic and against the reference's real numbers."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import fake_backends
from support.small_graphs import I8, chain, coded, floats, linear, samples

import delegate_sdk
from delegate_sdk import GraphError, ops, toolkit
from delegate_sdk.hooks import QuantizationNeeds
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.testing.cases import families
from delegate_sdk.toolkit import FixedScale

I16 = np.dtype("int16")
rng = np.random.default_rng(0)
FACTORS = [1, 0.5, 0.25, 3 / 1024, 1 - 2**-40, 300.7, 1e-12, *np.exp(rng.uniform(-16, 1, 20))]


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("factor", FACTORS)
def test_a_fixed_scale_is_its_factor_to_the_last_bit(factor, bits):
    multiplier, shift, _ = FixedScale.of(factor, bits)
    assert 2 <= shift <= 62 and 0 <= multiplier < 2 ** (bits - 1)
    assert abs(int(multiplier) - factor * 2 ** int(shift)) <= 1
    assert shift == 62 or multiplier >= 2 ** (bits - 2)


def twice_rounded(x, multiplier, shift):
    """The high half of a doubled product, then a division that rounds ties away from zero."""
    high = math.floor(Fraction(x * multiplier * 2 ** max(31 - shift, 0), 2**31) + Fraction(1, 2))
    quotient = Fraction(high, 2 ** max(shift - 31, 0))
    return int(math.copysign(math.floor(abs(quotient) + Fraction(1, 2)), quotient))


@pytest.mark.parametrize("factor", FACTORS)
def test_each_rounding_is_what_its_name_says(factor):
    scale, x = FixedScale.of(factor), [*range(-9, 10), *rng.integers(-(2**20), 2**20, 300).tolist()]
    multiplier, shift = int(scale.multiplier), int(scale.shift)
    once = [math.floor(Fraction(n * multiplier, 2**shift) + Fraction(1, 2)) for n in x]
    assert scale.apply(np.array(x), "tosa").tolist() == once
    assert scale.apply(np.array(x), "tflite").tolist() == [twice_rounded(n, multiplier, shift) for n in x]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FixedScale.of(2.0**30), "too large"),
        (lambda: FixedScale.of(-1), "negative"),
        (lambda: FixedScale.of(1).apply(np.ones(1), "nearest"), "'tosa' or 'tflite', not 'nearest'"),
        (lambda: toolkit.result_scale(chain(coded(1, 0, 2), ops.OPS["tanh"]()).nodes[0]), "no sum or product"),
        (lambda: toolkit.golden_vectors(chain(coded(1, 0, 2)), [np.ones(2)], "tosa"), "the graph takes"),
    ],
)
def test_what_has_no_answer_is_refused(call, message):
    with pytest.raises(GraphError, match=message):
        call()


def layer(bias, dtype=I8):
    graph = Graph()
    weight = graph.constant([[1, 2], [3, 4]], I8, Quantization(np.array([[0.5], [0.25]]), 0, -127, 127))
    x = graph.input("x", coded(0.125, 0, 1, 2, dtype=dtype))
    return graph.add(ops.Linear(), x, weight, graph.constant(bias, np.float32), like=x.type).producer


def test_a_bias_is_in_the_scale_of_the_sums():
    np.testing.assert_array_equal(toolkit.integer_bias(layer([1, -1])), np.array([16, -32], np.int32), strict=True)
    assert toolkit.integer_bias(layer([2**30, 0], I16)).tolist() == [2**34, 0]
    assert "needs more than 32 bits" in toolkit.check_integer(layer([2**30, 0])).reason
    assert "can overflow 32 bits" in toolkit.check_integer(layer([2**27 - 8, 0])).reason


@pytest.mark.parametrize(("dtype", "entries", "most"), [(I8, 256, 0), (I16, 513, 2)])
@pytest.mark.parametrize("name", ["sigmoid", "tanh", "gelu"])
def test_a_table_gives_the_activation(name, dtype, entries, most):
    top = np.iinfo(dtype).max
    codes = np.arange(-top - 1, top + 1, dtype=dtype)
    (node,) = chain(coded(4 / top, 0, len(codes), dtype=dtype), (ops.OPS[name](), coded(4 / top, 0, dtype=dtype))).nodes
    assert toolkit.lookup_table(node).shape == (entries,)
    got, want = (kernel(codes)[0].astype(int) for kernel in (toolkit.exact_kernel(node, "tosa"), node.op.kernel(node)))
    assert np.abs(got - want).max() <= most


NEEDS = QuantizationNeeds(activation_dtypes=("int8", "int16"), ops=frozenset())
COVERED = (
    *("linear", "conv", "conv_transpose", "matmul", "add", "sub", "mul", "maximum", "sum", "mean", "max", "avg_pool"),
    *("adaptive_avg_pool", "max_pool", "rescale", "relu", "clamp", "pad", "concat", "reshape", "where", "take"),
)


@pytest.mark.parametrize("rounding", ["tosa", "tflite"])
@pytest.mark.parametrize(
    "family",
    [f for f in families(True, True, NEEDS) if f.name in COVERED and f.needs],
    ids=lambda f: f"{f.name} {f.scheme.name}",
)
def test_fixed_point_is_within_a_step_of_the_real_result(family, rounding):
    covered = 0
    for case in family.cases(3, 0):
        vectors = toolkit.golden_vectors(case.graph, case.calls[0], rounding)
        for node in [node for node in case.graph.nodes if toolkit.check_integer(node) is None]:
            (want,) = node.op.kernel(node)(*(x.data if x.is_constant else vectors[x] for x in node.inputs))
            # A 16-bit multiplier is itself off by up to a step at full scale.
            assert np.abs(vectors[node.output].astype(int) - want).max(initial=0) <= node.output.dtype.itemsize
            covered += node.op.name == family.name
    assert covered


def test_the_reference_follows_the_rounding_that_a_file_names(tmp_path):
    graph, x = chain(coded(1, 0, 6), (ops.Rescale(), coded(4))), np.array([-6, -2, 1, 2, 6, 10], I8)
    found = {}
    for rounding in (None, "tosa", "tflite"):
        delegate_sdk.lower(graph, [fake_backends.backend(["rescale"], rounding=rounding)]).save(tmp_path / "model.dlg")
        found[rounding] = delegate_sdk.load(tmp_path / "model.dlg", reference=True).run(x)[0].tolist()
    assert found == {None: [-2, 0, 0, 0, 2, 2], "tosa": [-1, 0, 0, 1, 2, 3], "tflite": [-2, -1, 1, 1, 2, 3]}


def test_a_clamp_with_a_nan_bound_is_not_claimed():
    graph, like = Graph(), coded(0.1, -20)
    y = linear(graph, rng, graph.input("x", coded(0.05, 3, 2, 8)), 4, like)
    graph.outputs = [graph.add(ops.Clamp(float("nan"), 6.0), y, like=like)]
    assert toolkit.claim_with_clamp(y.producer, graph) is True


def test_a_layer_is_claimed_with_its_clamps():
    graph, like = Graph(), coded(0.1, -20)
    y = linear(graph, rng, graph.input("x", coded(0.05, 3, 2, 8)), 4, like)
    graph.outputs = [graph.add(ops.Clamp(-1.0, 6.0), graph.add(ops.OPS["relu"](), y, like=like), like=like)]
    chip = fake_backends.backend(partition=toolkit.claim_with_clamp, rounding="tosa")
    ((region, _),) = delegate_sdk.lower(graph, [chip]).payloads("fake")
    (node,) = region.nodes
    assert (node.op.kind, toolkit.core_nodes(node)[0].op.name) == ("clamped", "linear")
    assert toolkit.clamp_range(node) == (-20, 40)
    assert toolkit.clamp_range(y.producer) == (-128, 127)
    inputs = samples(graph, rng)
    whole = toolkit.golden_vectors(graph, inputs, "tosa")[graph.outputs[0]]
    np.testing.assert_array_equal(toolkit.exact_kernel(node, "tosa")(*inputs)[0], whole)
    graph.outputs = [*graph.outputs, y]
    assert toolkit.claim_with_clamp(y.producer, graph) is True


@pytest.mark.parametrize("name", ["mean", "sum"])
def test_a_sum_of_floats_is_declined(name):
    (node,) = chain(floats(2, 3), (ops.OPS[name]((1,)), coded(1))).nodes
    assert "needs one scale" in toolkit.check_integer(node).reason


def test_a_result_with_several_scales_has_no_one_range():
    per_row = TensorType(np.dtype("int8"), (2,), Quantization(np.array([1, 2], np.float32), 0))
    with pytest.raises(GraphError, match="one range needs one scale"):
        toolkit.clamp_range(chain(floats(2), (ops.Clamp(0.0, 6.0), per_row)).nodes[0])
