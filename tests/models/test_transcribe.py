"""examples/transcribe.py, on a tiny random Whisper."""

import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.io.wavfile
import torch
from support.helpers import reload

import delegate_sdk

START, ENGLISH, FRENCH, TRANSCRIBE, NO_TIMESTAMPS = range(55, 60)
END, RATE = 54, 16000


@pytest.fixture(scope="module")
def example():
    return types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/transcribe.py")))


@pytest.fixture(scope="module")
def model():
    import transformers

    torch.manual_seed(0)
    ids = {"decoder_start_token_id": START, "eos_token_id": END, "bos_token_id": END, "pad_token_id": END}
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **ids, vocab_size=60, d_model=32, max_source_positions=50, max_target_positions=16, init_std=0.3,
    )  # fmt: skip
    whisper = transformers.WhisperForConditionalGeneration(config).eval().half().float()
    whisper.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|fr|>": FRENCH},
        task_to_id={"transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(START, 60), *range(10)],
        begin_suppress_tokens=[END, *range(10, 30)],
        max_length=16,
    )
    return whisper


# A float16 cache rounds each key and value by up to 2^-11 of it, and the logits reach 5.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)], ids=str)
def test_it_gives_the_tokens_of_transformers_generate(example, model, dtype, tolerance):
    program = delegate_sdk.lower(example.export_methods(model, dtype), ["xnnpack_like"], strict=True)
    session, texts = reload(program), set()
    for spectrogram in np.random.default_rng(0).standard_normal((2, 1, 80, 100), np.float32):
        tokens = example.generate(example.listen(session, spectrogram), model)
        expected = model.generate(torch.from_numpy(spectrogram), task="transcribe", return_dict_in_generate=True)
        assert tokens == expected.sequences[0].tolist()
        texts.add(tuple(tokens))
        ours, theirs = example.listen(session, spectrogram), example.listen_with_pytorch(model, spectrogram)
        for token in tokens:
            np.testing.assert_allclose(ours(token), theirs(token), rtol=0, atol=tolerance)
    assert len(texts) == 2
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_the_spectrogram_is_that_of_transformers(example):
    import transformers

    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    samples = (tone(RATE) + np.random.default_rng(0).normal(0, 0.01, RATE // 2)).astype(np.float32)
    exported = torch.export.export(example.Spectrogram(extractor), (torch.zeros(RATE),))
    ours = reload(delegate_sdk.lower(exported, ["xnnpack_like"], strict=True)).run(np.pad(samples, (0, RATE // 2)))
    np.testing.assert_allclose(ours, extractor(samples, sampling_rate=RATE).input_features, rtol=0, atol=1e-4)


def test_only_weights_that_lose_nothing_are_halved(example, model):
    other = type(model)(model.config)
    other.model.decoder.layers[0].fc1.half().float()
    example.halve_weights(other)
    halved = [name for name, weight in other.named_parameters() if weight.dtype == torch.float16]
    assert halved == ["model.decoder.layers.0.fc1.weight"]


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "save"),
    [
        (16000, lambda x: (x * 2**15).astype(np.int16)),
        (44100, lambda x: (np.stack([1.5 * x, 0.5 * x], 1) * 2**31).astype(np.int32)),
        (8000, lambda x: (x * 128 + 128.5).astype(np.uint8)),
        (48000, lambda x: x.astype(np.float32)),
    ],
)
def test_each_kind_of_wav_file_gives_the_same_samples(example, rate, save, tmp_path):
    scipy.io.wavfile.write(tmp_path / "a.wav", rate, save(tone(rate)))
    samples = example.read_samples(tmp_path / "a.wav", RATE)
    np.testing.assert_allclose(samples[50:-50], tone(RATE)[50:-50], rtol=0, atol=2**-7)  # a step of 8 bits


def test_long_audio_is_cut_at_a_pause_and_nothing_is_lost(example):
    samples = tone(RATE, 2.5)
    samples[14000:14400] = 0
    pieces = list(example.windows(samples, RATE))
    assert 14000 < len(pieces[0]) < 14400
    assert max(map(len, pieces)) <= RATE
    assert np.array_equal(np.concatenate(pieces), samples)


@pytest.fixture
def transcribe(example, model, monkeypatch, tmp_path):
    import transformers

    processor = types.SimpleNamespace(
        feature_extractor=transformers.WhisperFeatureExtractor(chunk_length=1),
        decode=lambda tokens, skip_special_tokens: f"heard {tokens}",
    )
    monkeypatch.setitem(example.main.__globals__, "load_model", lambda name: (model, processor))

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "a.wav"), f"--output={tmp_path / 'm.dlg'}", *flags])
        example.main()

    return run


def test_the_command_quantizes_transcribes_each_window_and_times(transcribe, capsys, tmp_path):
    scipy.io.wavfile.write(tmp_path / "a.wav", 22050, tone(22050, 1.5))
    transcribe("--scheme=dynamic", "--time")
    printed = capsys.readouterr().out
    assert printed.count("\nheard [") == 2
    assert "ms in eager PyTorch" in printed


def test_the_command_explains_a_file_that_it_cannot_read(transcribe, tmp_path):
    with pytest.raises(SystemExit, match=r"Cannot read.*a\.wav.*No such file"):
        transcribe()
    (tmp_path / "a.wav").write_bytes(b"ID3\x04 an MP3 by another name")
    with pytest.raises(SystemExit, match=r"(?s)not understood.*WAV file"):
        transcribe()
    scipy.io.wavfile.write(tmp_path / "a.wav", RATE, np.zeros(0, np.int16))
    with pytest.raises(SystemExit, match="no samples"):
        transcribe()
