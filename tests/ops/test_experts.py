"""Grouped matrix products against PyTorch, and the mixtures of experts that use them."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import check, module, reload, steps
from support.tiny_language_models import CONTEXT, call, pytorch_logits, tiny
from torch import randn

import delegate_sdk
from delegate_sdk import text

BACKENDS = pytest.mark.parametrize("backends", [[], ["xnnpack_like"]], ids=["host", "native"])
LAYOUTS = {
    "rows": ((24, 16), (3, 16, 8)),
    "columns": ((3, 8, 16), (16, 24)),
    "depth": ((8, 24), (24, 16)),
    "stacks": ((3, 8, 16), (3, 16, 24)),
}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def small_integers(shape):
    """Their products are exact in bfloat16, in which alone PyTorch exports the op."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).bfloat16()


@BACKENDS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_pytorch(layout, backends):
    def forward(m, a, b, offsets):
        return [F.grouped_mm(*pair, offs=None if layout == "stacks" else offsets) for pair in ((a, m.b), (m.a, b))]

    a, b = map(small_integers, LAYOUTS[layout])
    net, more = module(forward, a=a.flip(0), b=b.flip(0)), [(a, b, ends(0, 24, 24))]
    check(net, a, b, ends(8, 16, 24), more=more, backends=backends, strict=bool(backends), rtol=0, atol=0)


def rows_session(weight, backends):
    import transformers.integrations.moe  # noqa: F401  (it defines the op)

    def forward(m, x, offsets):
        return torch.ops.transformers.grouped_mm_fallback(x, m.weight.float().transpose(1, 2), offsets)

    example = randn(6, weight.shape[2]), ends(*[6] * len(weight))
    program = delegate_sdk.lower(torch.export.export(module(forward, weight=weight), example), backends)
    assert steps(program) == [((*backends, None)[0], ["expert_linear"])]
    return reload(program)


@BACKENDS
def test_bad_offsets_are_refused_and_rows_past_the_last_are_zeros(backends):
    session, x = rows_session(torch.ones(3, 4, 5), backends), torch.ones(6, 5)
    for bad in (ends(3, 2, 6), ends(-1, 2, 6), ends(1, 2, 7)):
        with pytest.raises(delegate_sdk.InputError, match="offsets must never fall"):
            session.run(x, bad)
    assert session.run(x, ends(1, 1, 4))[:, 0].tolist() == [5, 5, 5, 5, 0, 0]


@BACKENDS
def test_experts_that_get_no_rows_are_neither_run_nor_widened(backends):
    weight = torch.full((32, 128, 128), torch.nan, dtype=torch.bfloat16)
    weight[7] = 1
    session, inputs = rows_session(weight, backends), (np.ones((6, 128), np.float32), ends(*[0] * 7, *[6] * 25).numpy())
    session.run(*inputs)
    tracemalloc.start()
    try:
        result, peak = session.run(*inputs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result == 128).all() and peak < weight.nbytes / 4


@pytest.mark.parametrize(("kind", "dtype"), [("mixtral", torch.float32), ("qwen3_moe", torch.bfloat16)], ids=str)
def test_text_export_takes_a_mixture_of_experts(kind, dtype):
    model = tiny(kind, dtype, num_hidden_layers=1, num_key_value_heads=2, intermediate_size=32, **MIXTURES[kind])
    exported, ids = text.export(model, CONTEXT, cache_dtype="float32"), list(range(3, 15))
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)
    assert steps(program)[0][1].count("expert_linear") == 2
    session, expected = reload(program), pytorch_logits(copy.deepcopy(model).float(), ids)
    for start, end in ((0, 7), (7, 8), (8, 12)):
        logits = session.run(*call(ids[start:end], start))[0, 0]
        np.testing.assert_allclose(logits, expected[end - 1], rtol=0, atol=1e-4 * np.ptp(expected))

    inputs = tuple(map(torch.from_numpy, call(ids, 0)))
    program = delegate_sdk.lower(delegate_sdk.quantize(exported, "text_int8", [inputs]), ["xnnpack_like"], strict=True)
    nodes = [node for step in program.methods["forward"].variants[0].steps for node in step.graph.nodes]
    assert [node.inputs[1].dtype.name for node in nodes if node.op.name == "expert_linear"] == ["int8"] * 2
    np.testing.assert_allclose(reload(program).run(*inputs)[0, 0], expected[-1], rtol=0, atol=0.02 * np.ptp(expected))
