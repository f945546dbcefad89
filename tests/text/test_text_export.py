"""text.export on tiny random models, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from support.helpers import reload, steps
from support.tiny_language_models import (
    ARCHITECTURES,
    CONTEXT,
    VOCABULARY,
    call,
    generate_from_c,
    lowered,
    pytorch_logits,
    pytorch_tokens,
    tiny,
)

import delegate_sdk
from delegate_sdk import DelegateError, InputError, UnsupportedError, text
from delegate_sdk.hooks.plugins import find_plugin
from delegate_sdk.testing.c_runtime import CError, CSession

IDS, OTHERS = np.random.default_rng(0).integers(VOCABULARY, size=(2, CONTEXT)).tolist()
SPANS = [(0, 1), (1, 7), (7, 8), (8, 9), (9, 11), (11, CONTEXT - 1), (CONTEXT - 1, CONTEXT)]


def assert_follows(session, model, ids, spans, tolerance=1e-4):
    expected = pytorch_logits(model, ids)
    for start, end in spans:
        logits = session.run(*call(ids[start:end], start))
        assert (logits.dtype, logits.shape) == (np.float32, (1, 1, VOCABULARY))
        np.testing.assert_allclose(logits[0, 0], expected[end - 1], rtol=0, atol=tolerance * np.ptp(expected))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_gives_pytorchs_logits_and_starts_afresh_at_position_0(kind):
    model, program = lowered(kind)
    assert "grouped_attention" in steps(program)[0][1] and "attention" not in steps(program)[0][1]
    session = reload(program)
    assert_follows(session, model, IDS, SPANS)
    assert_follows(session, model, OTHERS, [(0, 1), (1, 2), (2, 9), (0, CONTEXT)])


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        (
            "phi3",
            {"rope_parameters": LONG_ROPE, "max_position_embeddings": 128, "original_max_position_embeddings": 64},
        ),
    ],
)
def test_a_model_that_computes_with_its_positions_needs_no_host(kind, changes):
    model = tiny(kind, **changes)
    program = delegate_sdk.lower(text.export(model, CONTEXT), ["xnnpack_like"], strict=True)
    assert_follows(reload(program), model, IDS, SPANS)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_call_at_an_earlier_position_forgets_what_followed(kind):
    model, program = lowered(kind)
    session = reload(program)
    session.run(*call(IDS, 0))
    assert_follows(session, model, IDS[:6] + OTHERS[6:], [(6, 7), (7, 12)])
    with pytest.raises(InputError, match="skip_ahead"):
        session.run(*call([1], 13))


@pytest.mark.parametrize(
    ("kind", "positions", "message"),
    [
        ("llama", [5, 7, 8], "must_be_consecutive"),
        ("llama", [1, 0], "must_be_consecutive"),
        ("llama", [6], "must_not_skip_ahead"),
        ("llama", [-1], "within_the_context"),
        ("llama", range(5, CONTEXT + 1), "within_the_context"),
        ("lfm2", [4], "cannot_go_back"),
        ("lfm2", [6], "must_not_skip_ahead"),
    ],
)
def test_positions_that_the_cache_cannot_serve_are_an_error_in_python_and_c(kind, positions, message, tmp_path):
    model, program = lowered(kind)
    program.save(tmp_path / "m.dlg")
    bad = np.ones((1, len(positions)), np.int64), np.array(positions)
    for reference in (False, True):
        session = delegate_sdk.load(tmp_path / "m.dlg", reference=reference)
        session.run(*call(IDS[:5], 0))
        with pytest.raises(InputError, match=message):
            session.run(*bad)
        session.reset() if reference else session.run(*call(IDS[5:6], 5))  # xnnpack_like kept the cache
        assert_follows(session, model, IDS, SPANS[:2])
    with CSession(tmp_path / "m.dlg", [find_plugin("xnnpack_like").backend.library]) as from_c:
        from_c.run(*call(IDS[:5], 0))
        with pytest.raises(CError, match=message):
            from_c.run(*bad)


def test_the_c_example_gives_pytorchs_tokens_until_the_context_is_full(tmp_path):
    model, program = lowered("llama")
    program.save(path := tmp_path / "m.dlg")
    library, expected = find_plugin("xnnpack_like").backend.library, pytorch_tokens(model, IDS[:5], CONTEXT - 4)
    assert len(set(expected)) > 2
    for count, status, message in ((len(expected), 0, ""), (len(expected) + 1, 1, "within_the_context")):
        done = generate_from_c(path, library, count, *IDS[:5])
        assert ([*map(int, done.stdout.split())], done.returncode) == (expected, status) and message in done.stderr
    assert "must be an integer" in generate_from_c(path, library, 1, "word").stderr


# Each tolerance is a few of that cache's rounding steps.
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "held", "tolerance"),
    [
        (torch.bfloat16, "float32", {"float32"}, 1e-4),
        (torch.bfloat16, None, {"bfloat16"}, 2**-6),
        (torch.float16, None, {"float16"}, 2**-9),
        (torch.float32, "int8", {"int8", "float32"}, 2**-5),
    ],
)
def test_narrow_weights_and_caches_compute_in_float32(dtype, cache_dtype, held, tolerance):
    model = tiny("llama", dtype, num_hidden_layers=1)
    exported = text.export(model, CONTEXT, cache_dtype=cache_dtype)
    assert {weight.data_ptr() for weight in exported.parameters()} == {w.data_ptr() for w in model.parameters()}
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)
    assert "grouped_attention" in steps(program)[0][1]
    assert {array.dtype.name for array in program.state.values() if array.ndim == 4} == held
    assert not any(array.any() for array in program.state.values())
    assert_follows(reload(program), copy.deepcopy(model).float(), IDS, SPANS, tolerance)


def test_the_model_is_left_as_it_was_and_its_layers_keep_their_names():
    model = tiny("gpt2", torch.bfloat16, num_hidden_layers=1).train()
    model.set_attn_implementation("eager")

    def outline():
        weights = [(name, w.dtype, w.requires_grad, w._version) for name, w in model.named_parameters()]
        modules = [(name, type(module), module.training) for name, module in model.named_modules()]
        return weights, modules, model.config.to_dict(), model.config._attn_implementation

    before, exported = outline(), text.export(model, CONTEXT)
    assert outline() == before
    layers = {path for node in exported.graph.nodes for path, _ in node.meta.get("nn_module_stack", {}).values()}
    assert {"lm_head", "transformer.h.0.mlp"} <= layers
    assert "scaled_dot_product_attention" in exported.graph_module.code


def test_a_saved_program_works_and_only_its_last_token_reaches_the_head(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    torch.export.save(text.export(model, CONTEXT), tmp_path / "m.pt2")
    exported = torch.export.load(tmp_path / "m.pt2")
    assert_follows(reload(delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)), model, IDS, SPANS)
    head = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)[-1]
    assert head.meta["val"].shape == (1, 1, VOCABULARY)


def test_a_model_that_tracing_misses_something_of_is_refused():
    model = tiny("llama", num_hidden_layers=1)
    model.model.norm.register_forward_hook(lambda module, given, x: -x if x.shape[1] == 1 else x)
    with pytest.raises(UnsupportedError, match=r"1 token.*off by"):
        text.export(model, CONTEXT)


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "AutoModelForCausalLM"),
        (lambda: tiny("llama").model, {}, "AutoModelForCausalLM"),
        (lambda: tiny("llama").double(), {}, "in float64"),
        (lambda: tiny("llama").to("meta"), {}, "on the CPU"),
        (lambda: tiny("llama"), {"context": 0}, "3 or more"),
        (lambda: tiny("llama"), {"cache_dtype": "int4"}, "one of float32"),
        (lambda: tiny("gpt2"), {}, "context of 128 or less"),
    ],
)
def test_what_cannot_be_exported_is_refused_in_words(make, keywords, message):
    with pytest.raises(DelegateError, match=message):
        text.export(make(), **keywords)


@pytest.mark.parametrize(("asked", "stored"), [(None, torch.float16), ("float32", torch.float32)])
def test_a_text_scheme_narrows_the_cache_unless_its_dtype_was_given(asked, stored):
    exported = delegate_sdk.quantize(text.export(tiny("llama"), CONTEXT, cache_dtype=asked), "text_int8")
    assert {tensor.dtype for name, tensor in exported.state_dict.items() if "text_cache" in name} == {stored}


def test_transformers_own_export_attends_only_to_the_tokens_so_far():
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    model, tokens = tiny("llama"), torch.export.Dim("tokens", min=1, max=CONTEXT)
    expected = pytorch_logits(model, IDS)
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    exported = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=CONTEXT).export(
        input_ids=torch.tensor([[1, 2, 3]]),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: tokens}, "cache_position": {0: tokens}},
    )
    program = delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)
    ((_, labels),), session = steps(program), reload(program)
    assert labels.count("grouped_attention") == 2 and "expand" not in labels
    for start, end in SPANS:
        ids, positions = call(IDS[start:end], start)
        logits = session.run(input_ids=ids, cache_position=positions)
        np.testing.assert_allclose(logits[0], expected[start:end], rtol=0, atol=1e-4 * np.ptp(expected))
