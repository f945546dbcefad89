"""Generating text, with no torch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral

from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.ir import Array
from delegate_sdk.runtime.session import Session
from delegate_sdk.text import settings
from delegate_sdk.text.reading import reader_of
from delegate_sdk.text.sampling import sampler


class Reply:  # private constructor
    """Iterating generates the reply, and yields its text piece by piece. The fields describe it so far."""

    text: str
    tokens: list[int]  # without the stop token
    stopped: bool  # whether the model ended it with a stop token
    seconds: float  # private: that generating took, after the prompt
    prompt_tokens: int  # private: that were read first; those that the cache held do not count
    prompt_seconds: float  # private

    def __init__(self, generate: Callable[[Reply], Iterator[str]]) -> None:
        self.text, self.tokens, self.stopped = "", [], False
        self.seconds, self.prompt_tokens, self.prompt_seconds = 0.0, 0, 0.0
        self._pieces = generate(self)

    def __iter__(self) -> Iterator[str]:
        return self._pieces


class Conversation:
    """Turns with the language model in `session`, whose file has the `attachments`.

    `messages` holds the finished turns, as dicts with a "role" and a "content", and may be edited between turns.
    Give each conversation its own `session.clone()`: those that share a session must read their text again in turn.
    """

    messages: list[dict[str, str]]

    def __init__(self, session: Session, system: str | None = None) -> None:
        try:
            from delegate_sdk.text.prompts import Prompts
        except ModuleNotFoundError as error:
            raise DelegateError(
                f"generating text needs {error.name}, which is not installed; install the extra "
                "delegate-sdk[generate], as in `pip install '.[generate]'` in a checkout"
            ) from error
        if not isinstance(session, Session):
            raise DelegateError(f"a Conversation takes a session, as delegate_sdk.load gives, not {session!r:.60}")
        self._settings, tokenizer = settings.read(session.attachments)
        if system is not None and not self._settings.chat_template:
            raise InputError("the model has no chat template, so it takes no system message; put that in the prompt")
        self._session, self._reader, self._prompts = session, reader_of(session), Prompts(self._settings, tokenizer)
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def reply(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Reply:
        """The answer to `prompt`, or its continuation if the model has no chat template.

        It ends at a stop token or after `max_tokens`, and only then does the turn join `messages`. So a reply that is
        abandoned, is interrupted or fills the context, which is an InputError, leaves the conversation as it was.
        At a `temperature` of 0 each token is the likeliest. Above it, one is drawn from the likeliest that together
        have the probability `top_p`, and the same `seed` repeats the draws.
        """
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
            raise InputError(f"max_tokens must be a positive integer, or None for no limit, not {max_tokens!r}")
        choose = sampler(temperature, top_p, seed)
        messages = [*map(_checked, self.messages), _checked({"role": "user", "content": prompt})]
        if not (ids := self._prompts.encode(messages)):
            raise InputError("the prompt has no tokens; give some text")
        self._check_room(len(ids), f"the conversation and this prompt have {len(ids)} tokens")
        return Reply(lambda reply: self._generate(reply, messages, ids, choose, max_tokens))

    def _check_room(self, tokens: int, what: str) -> None:
        if tokens > self._settings.context:
            raise InputError(
                f"the context of {self._settings.context} tokens is full: {what}. The earlier turns are kept; ask for "
                "less, drop some of them, or lower the model with a larger context"
            )

    def _generate(
        self,
        reply: Reply,
        messages: list[dict[str, str]],
        ids: list[int],
        choose: Callable[[Array], int],
        limit: int | None,
    ) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        # A continuation is decoded after its prompt, or it could lose the space that it starts with.
        stream = DecodeStream([] if self._settings.chat_template else ids, skip_special_tokens=True)
        while len(reply.tokens) != limit:
            self._check_room(len(ids) + len(reply.tokens), f"the reply is unfinished after {len(reply.tokens)} tokens")
            start = time.perf_counter()
            logits, count = self._reader.read(self._session, ids + reply.tokens, self._settings.can_go_back)
            token = choose(logits)
            if reply.tokens:
                reply.seconds += time.perf_counter() - start
            else:
                reply.prompt_tokens, reply.prompt_seconds = count, time.perf_counter() - start
            if token in self._settings.stop_tokens:
                reply.stopped = True
                break
            reply.tokens.append(token)
            # A model may have more logits than its tokenizer has tokens, and the aliases are numbered among those.
            if token not in self._prompts.alias_ids and (piece := stream.step(self._prompts.tokenizer, token)):
                reply.text += piece
                yield piece
        if self.messages != messages[:-1]:
            raise DelegateError("the conversation changed while this reply was being generated; ask again")
        self.messages += [messages[-1], {"role": "assistant", "content": reply.text}]


def _checked(message: object) -> dict[str, str]:
    if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
        raise InputError(f'a message must be a dict with a "role" and a "content", not {message!r:.60}')
    for key, text in message.items():
        if not isinstance(text, str):
            raise InputError(f"a message's {key} must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"a message is not valid text at character {error.args[2]}; give it in UTF-8") from None
    return dict(message)
