"""Find the first layer that goes wrong: in a delegate, or in a quantized model against its float one.

Partition and fusion stay as they are in the file. The exit status is 1 if a layer is wrong.
"""

import argparse
import functools
from typing import Any

from delegate_sdk.cli import Report, comparison, flags
from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.parts import Step
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Executable
from delegate_sdk.hooks.options import check_option_owners
from delegate_sdk.progress import stage
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.tools import calls
from delegate_sdk.tools.compare import reports
from delegate_sdk.tools.compare.baseline import Baseline
from delegate_sdk.tools.compare.measures import real
from delegate_sdk.tools.compare.tapping import Subject, observe
from delegate_sdk.tools.files import read_model

EXAMPLE = "delegate compare model.dlg image.npy\n  delegate compare int8.dlg image.npy --against float.dlg"


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_call(parser)
    flags.add_reference(parser)
    flags.add_options(parser, "--lowering-option", "an option that the file was lowered with")
    parser.add_argument("--against", metavar="FILE", help="the same model, usually in float: a .dlg or .pt2 file")
    defaults = f"{reports.ROUNDED_SNR_DB:g} for a quantized or 16-bit model, else {reports.FLOAT_SNR_DB:g}"
    parser.add_argument("--min-snr", type=float, metavar="DB", help=f"with --against: less is wrong ({defaults})")


def run(arguments: argparse.Namespace) -> Report:
    for flag, given in (("--min-snr", arguments.min_snr is not None), ("--reference", arguments.reference)):
        if given and not arguments.against:
            raise DelegateError(f"{flag} has no use without --against; add that, or drop {flag}")
    limits = flags.limits(arguments)
    program = read_program(arguments.model, limits=limits)
    name = calls.choose_method(program, arguments.method)
    inputs = flags.inputs(arguments, program.methods[name])
    loader = flags.loader(arguments, program)
    options = flags.options(arguments.lowering_option)
    check_option_owners(options, {step["backend"] for step in program.describe()["steps"]} - {None})
    subject = Subject(program, name, inputs, loader, limits, arguments.seed)
    if arguments.against:
        baseline = _other_model(arguments, subject)
        with stage("comparing layers"):
            report = reports.against_baseline(subject, options, baseline, arguments.min_snr)
        _check_outputs(arguments, report)
    else:
        with stage("comparing layers with the reference runtime"):
            own = _BaselineLoader(program, arguments.threads, options=flags.options(arguments.option), limits=limits)
            report = reports.against_reference(subject, options, _baseline(subject._replace(loader=own)))
        if not report["layers"]:
            raise DelegateError(
                f"{arguments.model} has nothing to compare with the reference runtime: each step already runs there, "
                "is opaque, or was not reached; compare it with another lowering of the model, or its .pt2 file, "
                "with --against"
            )
    report = {"method": name, "against": arguments.against, **report}
    return Report(report, comparison.as_text(report), int(report["first_wrong"] is not None))


class _BaselineLoader(StepLoader):
    """Plugins run only what the reference runtime cannot."""

    def __call__(self, step: Step) -> Executable:
        return Reference(step.rounding) if step.payload.keep_graph else super().__call__(step)


def _baseline(subject: Subject) -> Baseline:
    return Baseline(functools.partial(observe, subject, {}))


def _mismatch(arguments: argparse.Namespace, how: object) -> InputError:
    return InputError(f"{arguments.against} is not the same model as {arguments.model}: {how}")


def _other_model(arguments: argparse.Namespace, subject: Subject) -> Baseline:
    other = read_model(arguments.against, subject.limits)
    name = next(iter(other.methods)) if len(other.methods) == 1 else calls.choose_method(other, subject.method)
    methods = subject.program.methods[subject.method], other.methods[name]
    ours, theirs = map(calls.input_slots, methods)
    if len(ours) != len(theirs):
        raise _mismatch(arguments, f"it takes {len(theirs)} inputs, not {len(ours)}")
    wanted, given = (len(calls.output_names(method)) for method in methods)
    if wanted != given:
        raise _mismatch(arguments, f"it gives {given} outputs, not {wanted}")
    inputs = [
        real(array, mine.type) if its.type.quant is None else array
        for array, mine, its in zip(subject.inputs, ours, theirs, strict=True)
    ]
    loader = _BaselineLoader(other, arguments.threads)
    try:
        with stage(f"running {arguments.against}"):
            baseline = _baseline(subject._replace(program=other, method=name, inputs=inputs, loader=loader))
    except InputError as error:
        raise _mismatch(arguments, error) from None
    if baseline.call.failure:
        raise InputError(f"{arguments.against} fails on these inputs: {baseline.call.failure}")
    return baseline


def _check_outputs(arguments: argparse.Namespace, report: dict[str, Any]) -> None:
    """Only another branch, or another size from data, explains other shapes."""
    ours, theirs = ([row[key] for row in report["outputs"]] for key in ("shape", "baseline_shape"))
    if ours != theirs and not report["differences"]:
        raise _mismatch(arguments, f"its outputs have the shapes {theirs}, not {ours}")
