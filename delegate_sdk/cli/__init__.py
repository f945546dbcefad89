"""The `delegate` command.

Each command is a module of `delegate_sdk.cli.commands`. Its docstring is its help, and it has `EXAMPLE`,
`configure(parser)` and `run(arguments) -> Report`.
"""

import argparse
import importlib
import json
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from delegate_sdk.cli import commands
from delegate_sdk.errors import DelegateError


class Report(NamedTuple):
    data: Any  # printed under --json
    text: str
    status: int = 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("delegate", description="Lower PyTorch models to backends, and run them.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=summary.partition("\n")[0],
            description=summary,
            epilog=f"example:\n  {command.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.configure(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report: Report = arguments.run(arguments)
    except DelegateError as error:
        print(f"delegate: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report.data, indent=2) if arguments.json else report.text)
    return report.status
