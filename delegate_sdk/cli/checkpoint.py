"""The part of `delegate lower` that takes a Hugging Face language model, named as hf:NAME_OR_FOLDER."""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

import delegate_sdk.text
from delegate_sdk.cli import flags, text
from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.progress import stage

_PREFIX, _CONTEXT = "hf:", 2048
_FLAGS = ("context", "cache_dtype", "calibration_text")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("language models (hf:NAME_OR_FOLDER)").add_argument
    context = f"the most tokens in a conversation (default: {_CONTEXT}, or the model's limit if that is less)"
    add("--context", type=flags.positive, metavar="N", help=context)
    dtypes = ("float32", "float16", "bfloat16", "int8")
    add("--cache-dtype", choices=dtypes, metavar="DTYPE", help=f"one of {', '.join(dtypes)} (default: the model's)")
    add("--calibration-text", nargs="+", action="extend", metavar="FILE", help="typical text in UTF-8, for --quantize")


def named(arguments: argparse.Namespace) -> str | None:
    """The checkpoint that the command names, if any. A file whose own name starts with hf: is no checkpoint."""
    names: list[str] = [name for name in arguments.models if name.startswith(_PREFIX) and not os.path.isfile(name)]
    if not names:
        if flag := next((flag for flag in _FLAGS if getattr(arguments, flag)), None):
            raise DelegateError(f"--{flag.replace('_', '-')} is only for a model named as hf:NAME_OR_FOLDER; drop it")
        return None
    if len(arguments.models) > 1:
        raise DelegateError(f"{names[0]} is a whole program; lower it with no other model")
    if arguments.calibration:
        raise DelegateError("a language model is calibrated on text; use --calibration-text, not --calibration")
    if not (name := os.path.expanduser(names[0].removeprefix(_PREFIX))) or os.path.isfile(name):
        raise DelegateError("after hf:, give a model's name on the Hugging Face Hub, or the folder of a checkpoint")
    return name


def default_output(name: str) -> str:
    return f"{Path(os.path.abspath(name)).name}.dlg"


def read_text(path: str) -> str:
    try:
        found = text.decoded(Path(path).read_bytes(), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; give a file of typical text") from error
    if not found.strip() or "\0" in found:
        raise InputError(f"{path} is {'not UTF-8 text' if found.strip() else 'empty'}; give typical text, in UTF-8")
    return found


class Exported(NamedTuple):
    program: Any
    calibration: list[Any]
    attachments: dict[str, bytes]


def export(name: str, arguments: argparse.Namespace, texts: list[str]) -> Exported:
    with stage("importing torch and transformers"):
        delegate_sdk.text._import_quietly("lowering a language model")
        from delegate_sdk.text import checkpoints, exporting
    with stage(f"reading {name}"):
        model, tokenizer = checkpoints.load(name)
    context = arguments.context or min(_CONTEXT, exporting.position_limit(model) or _CONTEXT)
    with stage(f"exporting {name}"):
        program = delegate_sdk.text.export(model, context, cache_dtype=arguments.cache_dtype)
    calls = [call for sample in texts for call in checkpoints.calibration_calls(tokenizer, sample, context)]
    return Exported(program, calls, checkpoints.attachments(program, model, tokenizer))
