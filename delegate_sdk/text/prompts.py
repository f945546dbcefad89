"""From messages to token ids. Only the chat template may spell a special token; in a message, it is text."""

import datetime
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from tokenizers import AddedToken, Tokenizer

from delegate_sdk.errors import FormatError, InputError
from delegate_sdk.text.settings import REMAKE, TOKENIZER, Settings

Message = Mapping[str, str]


class _Generation(jinja2.ext.Extension):
    """Templates mark replies with {% generation %}, which matters only to training."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {reason}")


def _compiled(source: str) -> jinja2.Template:
    """With the settings and functions that transformers gives to templates."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda how: datetime.datetime.now().strftime(how))
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise FormatError(f"the file's chat template cannot be read ({error}); {REMAKE}") from error


def _replaced(text: str, table: Mapping[str, str]) -> str:
    present = sorted((old for old in table if old in text), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, present)), lambda match: table[match[0]], text) if present else text


class Prompts:
    """The tokenizer takes special tokens for text, and knows each by a secret alias, which the template's become.

    So the whole prompt is tokenized at once, and the text around a special token is split as the model learnt it.
    """

    def __init__(self, settings: Settings, tokenizer_json: bytes) -> None:
        try:
            self.tokenizer = tokenizer = Tokenizer.from_buffer(tokenizer_json)
        except ValueError as error:
            raise FormatError(f"the file's {TOKENIZER} cannot be read ({error}); {REMAKE}") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self._template = _compiled(settings.chat_template) if settings.chat_template else None
        self._variables = {**settings.special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        special = {index: token for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._spellings = {index: token.content for index, token in special.items()}
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}+{index}>" for index, token in special.items()}
        self._disguises = {token.content: f"<{secret}-{index}>" for index, token in special.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [AddedToken(self._aliases[t.content], **{f: getattr(t, f) for f in flags}) for t in special.values()]
        )
        self.alias_ids = {tokenizer.token_to_id(self._aliases[t.content]): index for index, t in special.items()}

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """What the model reads before its reply. With no template, that is the messages' text and nothing else."""
        text = self._rendered(messages) if self._template else "".join(message["content"] for message in messages)
        encoding, ids = self.tokenizer.encode(text, add_special_tokens=self._template is None), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._spellings and self._spellings[token] in text[start:end]:
                # The vocabulary proper holds this special token too, and has found it in a message.
                ids += [part.id for letter in self._spellings[token] for part in self.tokenizer.model.tokenize(letter)]
            else:
                ids.append(self.alias_ids.get(token, token))
        return ids

    def _rendered(self, messages: Sequence[Message]) -> str:
        assert self._template is not None
        disguised = [{key: _replaced(text, self._disguises) for key, text in message.items()} for message in messages]
        try:
            text = self._template.render(self._variables, messages=disguised)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"the file's chat template failed ({type(error).__name__}: {error}); {REMAKE}") from error
        return _replaced(_replaced(text, self._aliases), {new: old for old, new in self._disguises.items()})
