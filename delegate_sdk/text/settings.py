"""The attachments that let a file generate text."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, get_origin

from delegate_sdk.errors import FormatError

TOKENIZER, SETTINGS = "tokenizer.json", "text.json"
REMAKE = "make it with `delegate lower hf:NAME`, or save it with attachments=delegate_sdk.text.attachments(...)"


class Settings(NamedTuple):
    context: int
    can_go_back: bool
    stop_tokens: list[int]
    chat_template: str  # empty if the model has none
    special_tokens: dict[str, str]  # by the names that templates know, such as bos_token


_TYPES: dict[str, Any] = {name: get_origin(kind) or kind for name, kind in Settings.__annotations__.items()}


def write(settings: Settings, tokenizer: str) -> dict[str, bytes]:
    return {TOKENIZER: tokenizer.encode(), SETTINGS: json.dumps(settings._asdict()).encode()}


def read(attachments: Mapping[str, bytes]) -> tuple[Settings, bytes]:
    if TOKENIZER not in attachments or SETTINGS not in attachments:
        raise FormatError(f"the file has no tokenizer and text settings, so it cannot generate text; {REMAKE}")
    try:
        found = json.loads(bytes(attachments[SETTINGS]))
        for name, kind in _TYPES.items():
            if not isinstance(found[name], kind):
                raise TypeError(f"{name} is {found[name]!r:.40}")
    except (ValueError, TypeError, KeyError) as error:
        raise FormatError(f"the file's {SETTINGS} cannot be read ({error!r}); {REMAKE}") from error
    return Settings(*(found[name] for name in _TYPES)), bytes(attachments[TOKENIZER])
