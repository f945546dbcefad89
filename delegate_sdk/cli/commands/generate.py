"""Generate text with a language model that `delegate lower hf:NAME` made.

A model with a chat template answers the prompt, and any other continues it. With no prompt, each line of standard
input is a turn of one conversation.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import delegate_sdk
from delegate_sdk.cli import Report, flags, text
from delegate_sdk.errors import InputError
from delegate_sdk.progress import stage
from delegate_sdk.text import Conversation, Reply

EXAMPLE = 'delegate generate model.dlg "Why is the sky blue?" --temperature 0.7 --seed 1'


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a .dlg file")
    add("prompt", nargs="?", help="- reads all of standard input as one prompt")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", type=flags.positive, default=256, metavar="N", help="of each reply (default: %(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which takes the likeliest token")
    add("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="makes the draws repeatable")
    flags.add_loading(parser)
    flags.add_check_weights(parser)


def run(arguments: argparse.Namespace) -> Report:
    with stage(f"reading {arguments.model}"):
        session = delegate_sdk.load(
            arguments.model,
            arguments.threads,
            options=flags.options(arguments.option),
            check_weights=arguments.check_weights,
            limits=flags.limits(arguments),
        )
    at_terminal = arguments.prompt is None and sys.stdin is not None and sys.stdin.isatty()
    with session:
        conversation, replies = Conversation(session, arguments.system), []
        for prompt in _prompts(arguments.prompt, at_terminal):
            try:
                replies.append(_turn(conversation, prompt, arguments))
            except (InputError, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                text.note(str(error) or "interrupted; the earlier turns are kept")
    if not replies and not at_terminal:
        raise InputError("there is no prompt; give one after the file's name, or on standard input")
    return Report({"replies": replies}, None)


def _prompts(given: str | None, at_terminal: bool) -> Iterator[str]:
    if given not in (None, "-"):
        yield given
    elif sys.stdin is not None:
        read = sys.stdin.buffer.read if given else sys.stdin.buffer.readline
        while True:
            print("> " * at_terminal, end="", file=sys.stderr)
            if not (data := read()):
                return
            if (prompt := text.decoded(data, "standard input").removesuffix("\n")).strip():
                yield prompt


def _turn(conversation: Conversation, prompt: str, arguments: argparse.Namespace) -> dict[str, Any]:
    how = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "top_p", "seed")}
    reply = conversation.reply(prompt, **how)
    try:
        for piece in reply:
            if not arguments.json:
                text.show(text.printable(piece), end="")
    finally:
        if not arguments.json:
            text.show("")
    if not reply.stopped:
        text.note(f"the reply was cut off at {text.plural(len(reply.tokens), 'token')}; --max-tokens allows more")
    print(_rates(reply), file=sys.stderr)
    return {name: getattr(reply, name) for name in Reply.__annotations__}


def _rates(reply: Reply) -> str:
    def rate(count: int, seconds: float) -> str:
        return f" at {count / seconds:.1f} tokens/s" if seconds else ""

    steps = len(reply.tokens) + reply.stopped - 1  # the first token comes with the prompt
    read = f"read {text.plural(reply.prompt_tokens, 'token')}{rate(reply.prompt_tokens, reply.prompt_seconds)}"
    return f"{read}, wrote {text.plural(len(reply.tokens), 'token')}{rate(steps, reply.seconds)}"
