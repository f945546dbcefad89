"""The `delegate` command.

Each command is a module of `delegate_sdk.cli.commands`. Its docstring is its help, and it has `EXAMPLE`,
`configure(parser)` and `run(arguments) -> Report`.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO, cast

import delegate_sdk
from delegate_sdk.cli import commands
from delegate_sdk.cli.text import Unfailing, note, printable, show, silence
from delegate_sdk.errors import DelegateError


class Report(NamedTuple):
    data: Any  # printed under --json
    text: str | None  # None if the command printed as it went
    status: int = 0


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    # No abbreviations: a flag added later would break the scripts that rely on one.
    style: dict[str, Any] = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "delegate",
        description="Lower PyTorch models to backends, and run them.",
        epilog="example:\n  delegate lower model.pt2 --backend xnnpack_like\n  delegate run model.dlg image.npy",
        **style,
    )
    parser.add_argument("--version", action="version", version=f"delegate {delegate_sdk.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=summary.partition("\n")[0],
            description=summary,
            epilog=f"example:\n  {command.EXAMPLE}",
            **style,
        )
        command.configure(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(run=command.run)
    return parser, subparsers.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, subparsers = _parsers()
    if argv and argv[0] in subparsers:  # only a parser without subcommands lets files follow flags
        command = subparsers[argv[0]]
        arguments = command.parse_intermixed_args(argv[1:])
        for name, value in vars(arguments).items():
            if value == "":  # as from an unset shell variable; commands would take it for the default
                command.error(f"the value for {name} is empty; give one")
        return arguments
    return parser.parse_args(argv or ["--help"])


def _strict(data: Any) -> Any:
    """JSON has no infinity or NaN, so they become the strings that float() reads."""
    if isinstance(data, dict):
        return {key: _strict(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_strict(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data


def _fail(message: object, status: int = 1) -> int:
    print(printable(f"delegate: {message}"), file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    with contextlib.redirect_stderr(cast(TextIO, Unfailing(sys.stderr))):
        return _run(_parse(sys.argv[1:] if argv is None else argv))


def _run(arguments: argparse.Namespace) -> int:
    try:
        # What a plugin prints must not spoil the JSON.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout), warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **how: note(str(message))
            report: Report = arguments.run(arguments)
        if arguments.json:
            show(json.dumps(_strict(report.data), indent=2))
        elif report.text is not None:
            show(printable(report.text))
    except DelegateError as error:
        return _fail(error)
    except MemoryError as error:
        return _fail(f"out of memory ({str(error) or 'no details'}); use smaller inputs, or a machine with more")
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:  # as under `| head`
        silence(sys.stdout)
        return 141
    return report.status
