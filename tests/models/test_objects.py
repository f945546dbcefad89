"""Registered pytree nodes in a signature, such as transformers' caches."""

import copy
import dataclasses
import functools
import io

import numpy as np
import pytest
import torch
from delegate_xnnpack_like import LIBRARY
from support.helpers import assert_close, module, reload
from torch.utils import _pytree as pytree

import delegate_sdk
from delegate_sdk.errors import InputError, UnsupportedError
from delegate_sdk.testing.c_runtime import CSession

PROMPT, ROOM = [5, 9, 3, 7], 16


class Scaled:
    def __init__(self, rows, settings):
        self.rows, self.settings = rows, settings


@dataclasses.dataclass
class ScaledData(Scaled):
    rows: object
    settings: object


for kind in (Scaled, ScaledData):
    pytree.register_pytree_node(
        kind,
        lambda x: ([x.rows], x.settings),
        lambda items, settings, kind=kind: kind(*items, settings),
        serialized_type_name=f"tests.{kind.__name__}",
        flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey("rows"), x.rows)], x.settings),
    )


def scaling(kind=Scaled):
    net = module(lambda m, x: kind(x.rows * x.settings["by"], x.settings))
    return torch.export.export(net, (kind(torch.ones(2), {"by": 3, "unused": (1, 2)}),))


def through_a_file(exported):
    exported.example_inputs = None  # which would be pickled
    torch.export.save(exported, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("kind", "trip"), [(Scaled, copy.copy), (Scaled, through_a_file), (ScaledData, copy.copy)])
def test_an_object_comes_as_itself_as_a_result_or_as_a_list(kind, trip):
    session = reload(delegate_sdk.lower(trip(scaling(kind))))
    result = session.run(kind(torch.tensor([1.0, 2.0]), {"unused": (1, 2), "by": 3}))
    assert type(result) is dict
    assert result[0].tolist() == [3, 6]
    assert session.run(result)[0].tolist() == session.run([result[0]])[0].tolist() == [9, 18]


def test_an_object_in_another_state_is_refused():
    session, rows = reload(delegate_sdk.lower(scaling())), torch.ones(2)
    for given, message in [
        (Scaled(rows, {"by": 4, "unused": (1, 2)}), r'fixed `Scaled \{"by": 3.*has `Scaled \{"by": 4'),
        (Scaled(rows, object()), "differs from the one at export"),
        (ScaledData(rows, {"by": 3, "unused": (1, 2)}), "has `ScaledData"),
        (type("Scaled", (), {})(), "Scaled whose class is registered"),
        ({0: rows}, "dict that a call returned"),
        ([rows, rows], "list of its 1 items, and got 2 items"),
    ]:
        with pytest.raises(InputError, match=message):
            session.run(given)
    with pytest.raises(InputError, match="x is missing"):
        session.run()


def test_a_context_that_cannot_be_saved_is_refused():
    exported = torch.export.export(module(lambda m, x: x.rows.to(x.settings)), (Scaled(torch.ones(2), torch.int32),))
    with pytest.raises(UnsupportedError, match=r"Scaled, whose pytree context cannot be saved.*to_dumpable_context"):
        delegate_sdk.lower(exported)


def test_a_context_that_lists_keys_makes_a_plain_dict():
    given = Scaled(torch.ones(2), ["rows"])
    session = reload(delegate_sdk.lower(torch.export.export(module(lambda m, x: Scaled(-x.rows, ["rows"])), (given,))))
    assert_close(session.run(session.run(given)), {"rows": given.rows})
    with pytest.raises(InputError, match="must be a dict with the keys"):
        session.run(Scaled(given.rows, ["other"]))


def test_a_condition_on_a_size_inside_an_object_is_checked():
    net = module(lambda m, x: x[0].rows + 1 if x[0].rows.shape[0] != 5 else x[0].rows)
    sizes = ([[{0: torch.export.Dim.AUTO}]],)
    exported = torch.export.export(net, ([Scaled(torch.ones(3), None)],), dynamic_shapes=sizes)
    session = reload(delegate_sdk.lower(exported))
    assert session.run([Scaled(torch.ones(4), None)]).tolist() == [2] * 4
    with pytest.raises(InputError, match=r"x\[0\]\.rows\.shape\[0\] != 5"):
        session.run([Scaled(torch.ones(5), None)])


@functools.cache
def language_model(cache, window=None):
    import transformers
    from transformers.exporters import DynamoConfig, DynamoExporter

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5, sliding_window=window
    )
    model = transformers.MistralForCausalLM(config).eval()
    rules = transformers.GenerationConfig(cache_implementation=cache, max_cache_len=ROOM if cache == "static" else None)
    exported = DynamoExporter().export_for_generation(
        model, {"input_ids": torch.tensor([PROMPT])}, DynamoConfig(dynamic=True), generation_config=rules
    )
    methods = {name: component.program for name, component in exported.components.items()}
    return model, delegate_sdk.lower(methods, ["xnnpack_like"], strict=True)


def inputs(program, method, tokens, count, room=ROOM):
    """For the last `count` of `tokens`."""
    positions = np.arange(len(tokens))[-count:]
    given = {"input_ids": np.array([tokens[-count:]]), "position_ids": positions[None]}
    if "attention_mask" in program.methods[method].signature.arguments.keys:
        given["attention_mask"] = (np.arange(room) <= positions[:, None])[None, None]
    return given


@torch.no_grad()
def assert_logits(logits, model, tokens):
    assert_close(logits[0, -1], model(torch.tensor([tokens])).logits[0, -1], atol=1e-4)  # the logits reach 5


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_passes_the_cache_from_call_to_call(cache):
    model, program = language_model(cache)
    session, tokens = reload(program), [*PROMPT, 11]
    empty = {"cache": [np.array(0), np.array(0)]} if cache == "static" else {}
    result = session.methods["prefill"](**inputs(program, "prefill", tokens, len(tokens)), **empty)
    for _ in range(8):
        assert_logits(result["logits"], model, tokens)
        tokens.append(int(result["logits"][0, -1].argmax()))
        result = session.methods["decode"](**inputs(program, "decode", tokens, 1), cache=result["cache"])
    assert len(set(tokens[5:])) > 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_transformers_own_cache_is_taken(cache):
    import transformers

    model, program = language_model(cache)
    prefill, decode = map(reload(program).methods.get, ("prefill", "decode"))
    room = {"max_cache_len": ROOM} if cache == "static" else {}
    held = getattr(transformers, f"{cache.title()}Cache")(config=model.config, **room)
    first = inputs(program, "prefill", PROMPT, 4)
    assert_logits(prefill(**first, cache=copy.deepcopy(held))["logits"], model, PROMPT)
    with torch.no_grad():
        model(torch.tensor([PROMPT]), cache=held)
    assert_logits(decode(**inputs(program, "decode", [*PROMPT, 8], 1), cache=held)["logits"], model, [*PROMPT, 8])
    assert held.get_seq_length() == (5 if cache == "static" else 4)  # only a change in place reaches the object
    with pytest.raises(InputError, match="differs from the one at export"):
        prefill(**first, cache=held)  # it was traced for an empty cache


def test_a_cache_that_counts_in_python_is_refused_once_the_count_moves():
    import transformers

    model, program = language_model("static", window=6)
    decode, held = reload(program).methods["decode"], transformers.StaticCache(model.config, max_cache_len=ROOM)
    with torch.no_grad():
        model(torch.tensor([PROMPT]), cache=held)
    result = decode(**inputs(program, "decode", [*PROMPT, 8], 1, room=6), cache=held)
    assert_logits(result["logits"], model, [*PROMPT, 8])
    with pytest.raises(InputError, match=r'cumulative_length_int": 4.*cumulative_length_int": 5'):
        decode(**inputs(program, "decode", [*PROMPT, 8, 2], 1, room=6), cache=result["cache"])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_c_passes_a_caches_tensors_in_order(cache, tmp_path):
    (model, program), tokens = language_model(cache), list(PROMPT)
    program.save(tmp_path / "model.dlg")
    method, count, held = "prefill", len(tokens), [np.array(0), np.array(0)] if cache == "static" else []
    with CSession(tmp_path / "model.dlg", [LIBRARY]) as session:
        for _ in range(4):
            given = inputs(program, method, tokens, count)
            ordered = [given[name] for name in program.methods[method].signature.arguments.keys[:-1]]
            logits, *held = session.run(*ordered, *held, method=method)
            assert_logits(logits, model, tokens)
            method, count, tokens = "decode", 1, [*tokens, int(logits[0, -1].argmax())]
