"""`delegate lower hf:` and `delegate generate`."""

import dataclasses
import io
import json
import re
import shutil
import sys

import numpy as np
import pytest

import delegate_sdk
from delegate_sdk.cli import main
from delegate_sdk.format.reader import read_program
from delegate_sdk.text import Conversation, reading


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", terminal=False, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        sys.stdin.isatty = lambda: terminal
        capsys.readouterr()
        found, printed = main([*map(str, arguments)]), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def replies(path, *prompts, system=None, **how):
    conversation = Conversation(delegate_sdk.load(path), system)
    return ["".join(conversation.reply(prompt, max_tokens=5, **how)) for prompt in prompts]


def test_the_reply_goes_to_standard_output_and_the_rate_to_standard_error(command, chat_file):
    flags = ["--max-tokens=5", "--system=Be brief.", "--temperature=0.9", "--top-p=0.8", "--seed=3"]
    printed = command("generate", chat_file, "hi", *flags)
    assert [printed.out[:-1]] == replies(chat_file, "hi", system="Be brief.", temperature=0.9, top_p=0.8, seed=3)
    assert re.search(r"cut off at 5.*\nread 16 tokens at [\d.]+ tokens/s, wrote 5 tokens at [\d.]+", printed.err)


def test_standard_input_gives_turns_or_one_prompt(command, chat_file):
    def texts(*arguments):
        printed = command("generate", chat_file, *arguments, "--max-tokens=5", "--json", stdin=lines)
        return [reply["text"] for reply in json.loads(printed.out)["replies"]]

    lines = b"\xef\xbb\xbfhi\r\n\r\nWhy?\r\n"
    assert texts() == replies(chat_file, "hi", "Why?")
    assert texts("-") == replies(chat_file, "hi\n\nWhy?")
    assert "no prompt" in command("generate", chat_file, status=1).err
    assert "not UTF-8" in command("generate", chat_file, stdin=b"h\xe9", status=1).err


def test_at_a_terminal_the_conversation_outlives_a_full_context(command, chat_file):
    lines = b"hi\n" + b"x" * 99 + b"\nWhy?\n"
    printed = command("generate", chat_file, "--max-tokens=5", stdin=lines, terminal=True)
    assert "is full" in printed.err and printed.out == "\n".join(replies(chat_file, "hi", "Why?")) + "\n"
    assert "is full" in command("generate", chat_file, "--max-tokens=5", stdin=lines, status=1).err


def test_a_reply_cannot_steer_the_terminal(command, chat_file, checkpoint, monkeypatch):
    vocabulary = checkpoint[2].vocab
    logits = iter(np.eye(len(vocabulary))[[vocabulary[token] for token in (*"\x1b[2J", "<|end|>")]])
    monkeypatch.setattr(reading.Reader, "read", lambda *arguments: (next(logits), 1))
    assert command("generate", chat_file, "hi").out == "\\x1b[2J\n"


def test_a_file_with_no_tokenizer_says_how_to_make_one(command, chat_file):
    dataclasses.replace(read_program(chat_file), attachments={}).save("bare.dlg")
    assert "delegate lower hf:NAME" in command("generate", "bare.dlg", "hi", status=1).err


def test_a_checkpoint_is_calibrated_on_text_and_named_after_its_folder(command, checkpoint, tmp_path, monkeypatch):
    folder, _, tokenizer = checkpoint
    (tmp_path / "sample.txt").write_bytes(b"\xef\xbb\xbf" + b"hi a cat\r\n" * 4)
    calls, quantize = [], delegate_sdk.quantize
    monkeypatch.setattr(delegate_sdk, "quantize", lambda *args, **how: calls.extend(args[2]) or quantize(*args, **how))
    flags = ["--quantize=text_int4", "--calibration-text=sample.txt", "--cache-dtype=float16", "--context=16"]
    command("lower", f"hf:{folder}/", "-b", "xnnpack_like", *flags)
    assert [token for ids, _ in calls for token in ids[0].tolist()] == tokenizer.encode("hi a cat\n" * 4)
    assert [positions.tolist() for _, positions in calls] == [list(range(16)), list(range(14))]
    assert {array.dtype.name for array in read_program("tiny-1.5.dlg").state.values()} == {"float16", "int64"}
    assert "wrote" in command("generate", "tiny-1.5.dlg", "hi", "--max-tokens=3").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hf:", "after hf:"),
        ("hf:. other.pt2", "no other model"),
        ("model.pt2 --context=8", "only for a model named as hf:"),
        ("hf:. --quantize=static", "needs typical text"),
        ("hf:. --quantize=static --calibration=x.npy", "use --calibration-text"),
        ("hf:. --calibration-text=x", "no effect without --quantize"),
        ("hf:. --quantize=8da4w --min-snr=20", "--min-snr needs typical text"),
        ("hf:. --quantize=text_int4 --calibration-text=absent", "cannot read absent"),
        ("hf:. --quantize=text_int4 --calibration-text=wide.txt", "not UTF-8"),
        ("hf:. -o wide.txt", "would overwrite"),
        ("hf:.", "folder must hold"),
    ],
)
def test_a_bad_request_is_refused_in_words(command, tmp_path, arguments, message):
    (tmp_path / "wide.txt").write_text("hi", "utf-16")
    assert message in command("lower", *arguments.split(), status=1).err


def test_a_checkpoint_that_lacks_a_part_is_refused(command, checkpoint, tmp_path):
    folder, model, _ = checkpoint
    model.save_pretrained("untokenized")
    assert "tokenizer" in command("lower", "hf:untokenized", status=1).err
    model.model.save_pretrained(shutil.copytree(folder, tmp_path / "headless"))
    assert "such as lm_head.weight" in command("lower", "hf:headless", status=1).err
