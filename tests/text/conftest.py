"""A tiny chat model's checkpoint, and the file that the command makes of it."""

import pytest
from support.tiny_language_models import chat_tokenizer, tiny

from delegate_sdk.cli import main


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("checkpoints") / "tiny-1.5", chat_tokenizer()
    model = tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture(scope="session")
def chat_file(checkpoint):
    path = checkpoint[0].with_name("chat.dlg")
    assert main(["lower", f"hf:{checkpoint[0]}", "-b", "xnnpack_like", "--strict", "--context=96", f"-o{path}"]) == 0
    return path
