"""Arguments that several commands share."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

from delegate_sdk.cli.text import note
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.parts import Method
from delegate_sdk.format.program import Program
from delegate_sdk.ir import Array
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.tools.calls import input_slots
from delegate_sdk.tools.files import split_name
from delegate_sdk.tools.tensor_files import read_inputs


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2**64 - 1")
    return int(text)


def _option(text: str) -> tuple[str, str, Any]:
    key, equals, value = text.partition("=")
    backend, _, name = key.rpartition(".")
    if not (backend and name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not BACKEND.NAME=VALUE, as in nnpi_like.chunks=2")
    try:
        return backend, name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return backend, name, value


def add_options(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    text = f"{purpose}; VALUE is JSON or plain text; repeatable"
    parser.add_argument(flag, type=_option, action="append", default=[], metavar="BACKEND.NAME=VALUE", help=text)


def options(given: Iterable[tuple[str, str, Any]]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for backend, name, value in given:
        grouped.setdefault(backend, {})[name] = value
    return grouped


def named_size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, as in batch=8")
    return name, int(value)


def add_sizes(parser: argparse.ArgumentParser) -> None:
    text = "the size of a dynamic dimension (default: a small one that the model takes); repeatable"
    parser.add_argument("--size", type=named_size, action="append", default=[], metavar="NAME=SIZE", help=text)


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in LoadLimits._fields:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=N, where NAME is one of {', '.join(LoadLimits._fields)}"
        )
    if not value.isdecimal() or not 0 < int(value) < 2**63:
        raise argparse.ArgumentTypeError(f"{name} must be a positive integer under 2**63, not {value!r}")
    return name, int(value)


def add_limits(parser: argparse.ArgumentParser) -> None:
    text = f"a bound on what the file may ask for: {', '.join(LoadLimits._fields)}; repeatable"
    parser.add_argument("--limit", type=_limit, action="append", default=[], metavar="NAME=N", help=text)


def limits(arguments: argparse.Namespace) -> LoadLimits:
    return LoadLimits(**dict(arguments.limit))


def add_call(parser: argparse.ArgumentParser) -> None:
    """What it takes to call one method of a .dlg file."""
    parser.add_argument("model", help="a .dlg file")
    parser.add_argument("inputs", nargs="*", default=[], metavar="[NAME=]INPUT", help=".npy files in order, or .npz")
    parser.add_argument("--method", help="the method to call (default: forward, or the only one)")
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="of the model's random numbers (default: 0)")
    add_loading(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, help="default: every CPU that the process may use")
    add_options(parser, "--option", "a backend's load option")
    add_limits(parser)


def add_reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reference", action="store_true", help="run every step on the reference runtime")


def add_check_weights(parser: argparse.ArgumentParser) -> None:
    text = "skip the weights' checksum, which reads them all; damage to them then goes unnoticed"
    parser.add_argument("--no-check-weights", dest="check_weights", action="store_false", help=text)


def loader(arguments: argparse.Namespace, program: Program) -> StepLoader:
    return StepLoader(program, arguments.threads, arguments.reference, options(arguments.option), (), limits(arguments))


def inputs(arguments: argparse.Namespace, method: Method) -> list[Array]:
    return read_inputs(arguments.inputs, input_slots(method), note)


def files_read(arguments: argparse.Namespace) -> list[str]:
    return [arguments.model, *(split_name(argument)[1] for argument in arguments.inputs)]
