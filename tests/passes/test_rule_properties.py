"""Each rule on seeded random graphs with shared values and many outputs, against the reference runtime."""

import functools

import numpy as np
import pytest
from support.small_graphs import BF16, F16, F32, F64, I8, U8, assert_same_bits, coded, evaluate, floats, sample, samples

from delegate_sdk import ops
from delegate_sdk.ir import Graph, Quantization, TensorType
from delegate_sdk.ir.types import is_float
from delegate_sdk.passes import EXACT_RULES, PRECISION_RULES, merge_duplicates, rewrite
from delegate_sdk.passes.cleanup import permuted_quantization

SHAPES = [(2, 3, 4), (6, 4), (2, 12), (24,), (2, 3, 4, 1), (4, 3, 2), (2, 2, 6), (2, 3, 2, 2)]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_codes(rng, shape):
    dtype = pick(rng, [I8, I8, U8])
    middle = 128 * (dtype == U8)
    if rng.random() < 0.75:
        return coded(pick(rng, [0.05, 0.1, 0.1, 0.2, 0.13]), middle + pick(rng, [0, 0, 3]), *shape, dtype=dtype)
    axis = rng.integers(len(shape))
    blocks = [size if other == axis else 1 for other, size in enumerate(shape)]
    return coded(rng.uniform(0.05, 0.2, blocks).astype(F32), middle + rng.integers(-5, 5, blocks), *shape, dtype=dtype)


def random_step(graph, rng, x, others):
    kind = pick(rng, ["reshape", "permute", "permute", "recode", "recode", "convert", "convert", "unary", "binary"])
    kept = x.type if x.quant and x.quant.per_tensor else None
    if kind == "reshape":
        return graph.add(ops.Reshape(pick(rng, SHAPES)), x, like=kept)
    if kind == "permute":
        axes = tuple(rng.permutation(x.type.rank).tolist())
        moved = x.quant and TensorType(x.dtype, (), permuted_quantization(x.quant, axes))
        return graph.add(ops.Permute(axes), x, like=moved)
    if x.quant and kind == "convert":
        return graph.add(ops.Dequantize(pick(rng, [F32, F32, F16, BF16, F64])), x)
    if kind == "convert" or not is_float(x.type.real.dtype):
        return graph.add(ops.Convert(pick(rng, [F32, F32, F16, BF16, F64, F64, I8, np.dtype("int32")])), x)
    if kind == "recode":
        return graph.add(ops.Rescale() if x.quant else ops.Quantize(), x, like=random_codes(rng, x.shape))
    if kind == "unary":
        return graph.add(ops.OPS[pick(rng, ["relu", "neg", "abs", "round"])](), x, like=kept)
    row = graph.constant(rng.standard_normal(x.shape[-1:]), x.type.real.dtype)
    other = pick(rng, [row, *(value for value in others if value.type.real == x.type.real)])
    return graph.add(ops.OPS[pick(rng, ["add", "sub", "mul"])](), x, other, like=kept)


@functools.cache
def cases():
    found = []
    for seed in range(150):
        rng, graph = np.random.default_rng(seed), Graph()
        values = [
            graph.constant(sample(floats(6, 4), rng)),
            graph.input("a", random_codes(rng, pick(rng, SHAPES))),
            graph.input("b", floats(*pick(rng, SHAPES), dtype=pick(rng, [F32, F16, F64]))),
        ]
        for _ in range(14):
            values.append(random_step(graph, rng, values[-1] if rng.random() < 0.8 else pick(rng, values), values))
        graph.outputs = [value for value in values[3:] if not value.users or rng.random() < 0.15]
        inputs = samples(graph, rng)
        inputs[1].flat[:3] = 0.0, -0.0, 100.0
        found.append((graph, inputs, evaluate(graph, *inputs)))
    return found


@pytest.mark.parametrize(
    "rules", [*([rule] for rule in EXACT_RULES), EXACT_RULES], ids=lambda r: r[-1].name + "*" * (len(r) > 1)
)
def test_an_exact_rule_changes_no_bit(rules):
    fired = 0
    for original, inputs, want in cases():
        graph = original.copy()
        if rewrite(graph, rules):
            fired += 1
            merge_duplicates(graph)
            assert_same_bits(evaluate(graph, *inputs), want)
    assert fired >= 3 and all(rule.effect == "exact" for rule in rules)


def half_ulp(dtype):
    return 2.0**-11 if dtype == F16 else 2.0**-8


def dequantize_then_convert(graph, rng):
    narrow, wide = pick(rng, [F16, BF16]), pick(rng, [F32, F64])
    middle = graph.add(ops.Dequantize(narrow), graph.input("x", random_codes(rng, (8, 64))))
    return middle, graph.add(ops.Convert(wide), middle), lambda new: half_ulp(narrow) * np.abs(new)


def round_then_quantize(graph, rng):
    narrow = pick(rng, [F16, BF16])
    if rng.random() < 0.5:
        middle = graph.add(ops.Convert(narrow), graph.input("x", floats(8, 64)))
    else:
        middle = graph.add(ops.Dequantize(narrow), graph.input("x", random_codes(rng, (8, 64))))
    return middle, graph.add(ops.Quantize(), middle, like=random_codes(rng, (8, 64))), lambda new: 1


def two_rescales(graph, rng):
    first, second, third = (coded(rng.uniform(0.08, 0.12), rng.integers(-3, 3), 8, 64) for _ in range(3))
    middle = graph.add(ops.Rescale(), graph.input("x", first), like=second)
    return middle, graph.add(ops.Rescale(), middle, like=third), lambda new: 1


@pytest.mark.parametrize(
    ("rule", "build"),
    list(zip(PRECISION_RULES, [dequantize_then_convert, round_then_quantize, two_rescales], strict=True)),
    ids=[rule.name for rule in PRECISION_RULES],
)
def test_an_inexact_rule_keeps_its_bound_and_spares_other_users(rule, build):
    changed = 0
    for seed in range(40):
        rng, graph = np.random.default_rng(seed), Graph()
        middle, result, bound = build(graph, rng)
        graph.outputs = [result, middle][: 1 + seed % 2]
        inputs = samples(graph, rng)
        old, *old_others = evaluate(graph, *inputs)
        rewrite(graph, [rule])
        new, *new_others = evaluate(graph, *inputs)
        assert (np.abs(new.astype(F64) - old) <= bound(new.astype(F64))).all()
        assert_same_bits(new_others, old_others)
        changed += not np.array_equal(new, old)
    assert changed >= 5 and rule.effect == "precision"


def test_wide_codes_keep_the_rounding_before_them():
    graph = Graph()
    middle = graph.add(ops.Convert(F16), graph.input("x", floats(4)))
    wide = TensorType(np.dtype("int16"), (4,), Quantization(0.001, 0, -32768, 32767))
    graph.outputs = [graph.add(ops.Quantize(), middle, like=wide)]
    assert not rewrite(graph, PRECISION_RULES)
