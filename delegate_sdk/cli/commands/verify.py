"""Check a backend against the reference runtime on generated cases.

Each case that the backend claims is lowered, saved, loaded and run. A failure is shrunk and printed as a script.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from delegate_sdk.cli import Report, text
from delegate_sdk.errors import DelegateError
from delegate_sdk.runtime.cpus import thread_count
from delegate_sdk.tools.samples import step_samples

EXAMPLE = "delegate verify xnnpack_like --op linear --op conv --table support.md"
_MOST_JOBS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", help="an installed backend's name")
    parser.add_argument("--op", action="append", default=[], help="only this op and its chains; may be repeated")
    parser.add_argument("--cases", type=int, default=12, help="cases for each op in each scheme (default: 12)")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other cases (default: 0)")
    for flag, stage in (("--option", "lowering"), ("--load-option", "loading")):
        parser.add_argument(
            flag, action="append", default=[], type=_option, metavar="NAME=VALUE", help=f"an option for {stage}"
        )
    add = parser.add_argument
    model = "also cut cases from this .pt2 or .dlg file, with the values that it has on generated inputs; repeatable"
    add("--model", action="append", default=[], metavar="FILE", help=model)
    add(
        "--target",
        metavar="COMMAND",
        help="run the cases where this starts delegate-run, as through ssh or an emulator",
    )
    add(
        "--jobs",
        type=int,
        metavar="N",
        help="processes at once (default: one a CPU, up to 8; 1 with --target); 0 forks none",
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

    def found(failure: Any) -> None:
        text.note(str(failure))
        if arguments.scripts and failure.script:
            _write(arguments.scripts / f"{failure.op}_{failure.scheme}.py".replace(" ", "_"), failure.script, failure)

    usual_jobs = 1 if arguments.target else min(thread_count(None), _MOST_JOBS)
    verdict = verify(
        arguments.backend,
        arguments.op,
        cases=arguments.cases,
        seed=arguments.seed,
        options=dict(arguments.option),
        load_options=dict(arguments.load_option),
        models=(sample for path in arguments.model for sample in step_samples(path)),
        target=arguments.target,
        jobs=usual_jobs if arguments.jobs is None else arguments.jobs,
        _on_failure=found,
    )
    if arguments.table:
        _write(arguments.table, verdict.table(), verdict)
    return Report(verdict.describe(), str(verdict), int(not verdict.passed))


def _write(path: Path, contents: str, findings: object) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents, encoding="utf-8")
    except OSError as error:
        raise DelegateError(f"cannot write {path}: {error.strerror}; choose another place.\n{findings}") from None
