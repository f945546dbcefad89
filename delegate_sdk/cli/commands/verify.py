"""Check a backend against the reference runtime on generated cases.

Each case that the backend claims is lowered, saved, loaded and run. A failure is shrunk and printed as a script.
"""

import argparse
import faulthandler
import json
import sys
from pathlib import Path
from typing import Any

from delegate_sdk.cli import Report
from delegate_sdk.errors import DelegateError

EXAMPLE = "delegate verify xnnpack_like --op linear --op conv --table support.md"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="an installed backend's name")
    parser.add_argument("--op", action="append", default=[], help="only this op and its chains; may be repeated")
    parser.add_argument("--cases", type=int, default=12, help="cases for each op in each scheme (default: 12)")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other cases (default: 0)")
    for flag, stage in (("--option", "lowering"), ("--load-option", "loading")):
        parser.add_argument(
            flag, action="append", default=[], type=_option, metavar="NAME=VALUE", help=f"an option for {stage}"
        )
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the support table here, as Markdown")
    parser.add_argument("--scripts", type=Path, metavar="FOLDER", help="write a script for each failure here")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def run(arguments: argparse.Namespace) -> Report:
    from delegate_sdk.testing import verify

    if sys.__stderr__ and not faulthandler.is_enabled():
        faulthandler.enable(sys.__stderr__)  # a native kernel that crashes then leaves a traceback
    verdict = verify(
        arguments.backend,
        arguments.op,
        cases=arguments.cases,
        seed=arguments.seed,
        options=dict(arguments.option),
        load_options=dict(arguments.load_option),
    )
    files = {arguments.table: verdict.table()} if arguments.table else {}
    if arguments.scripts:
        files |= {arguments.scripts / f"{f.op}_{f.scheme}.py".replace(" ", "_"): f.script for f in verdict.failures}
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise DelegateError(f"cannot write {path}: {error.strerror}; choose another place.\n{verdict}") from None
    return Report(verdict.describe(), str(verdict), int(not verdict.passed))
