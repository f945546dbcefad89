"""Find the first layer that goes wrong: in a delegate, or in a quantized model against its float one.

Partition and fusion stay as they are in the file. The exit status is 1 if a layer is wrong.
"""

import argparse
import math
from typing import Any

import delegate_sdk
from delegate_sdk.api import require_torch
from delegate_sdk.cli import Report, flags, text
from delegate_sdk.errors import DelegateError, InputError
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.program import Program, Step
from delegate_sdk.format.reader import read_program
from delegate_sdk.hooks import Executable
from delegate_sdk.hooks.options import check_option_owners
from delegate_sdk.ir import Array
from delegate_sdk.progress import stage
from delegate_sdk.runtime.loader import StepLoader
from delegate_sdk.runtime.reference import Reference
from delegate_sdk.tools import calls
from delegate_sdk.tools.compare import reports
from delegate_sdk.tools.compare.measures import real
from delegate_sdk.tools.compare.tapping import Call, observe
from delegate_sdk.tools.files import serialized_graphs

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
    with stage(f"running {arguments.model}"):
        call = observe(program, name, inputs, loader, limits, options)
    if arguments.against:
        baseline = _baseline(arguments, program, name, inputs, call)
        with stage("comparing layers"):
            report = reports.against_baseline(program, call, baseline, arguments.min_snr)
    else:
        with stage("comparing layers with the reference runtime"):
            report = reports.against_reference(program, call, loader)
        if not report["layers"]:
            raise DelegateError(
                f"{arguments.model} has nothing to compare with the reference runtime: each step already runs there, "
                "or is opaque; compare it with another lowering of the model, or its .pt2 file, with --against"
            )
    report = {"method": name, "against": arguments.against, **report}
    return Report(report, _text(report), int(report["first_wrong"] is not None))


class _BaselineLoader(StepLoader):
    """Plugins run only what the reference runtime cannot."""

    def __call__(self, step: Step) -> Executable:
        return Reference() if step.payload.keep_graph else super().__call__(step)


def _read_baseline(path: str, limits: LoadLimits) -> Program:
    if not path.lower().endswith(".pt2"):
        return read_program(path, limits=limits)
    serialized_graphs(path)
    require_torch("reading a .pt2 file")
    with stage(f"reading {path}"):
        from delegate_sdk.tools.exported_files import read_exported

        return delegate_sdk.lower(read_exported(path))


def _baseline(arguments: argparse.Namespace, program: Program, name: str, inputs: list[Array], call: Call) -> Call:
    limits = flags.limits(arguments)
    other = _read_baseline(arguments.against, limits)
    method = next(iter(other.methods)) if len(other.methods) == 1 else calls.choose_method(other, name)
    ours, theirs = calls.input_slots(program.methods[name]), calls.input_slots(other.methods[method])
    mismatch = f"{arguments.against} is not the same model as {arguments.model}"
    if len(ours) != len(theirs):
        raise InputError(f"{mismatch}: it takes {len(theirs)} inputs, not {len(ours)}")
    inputs = [
        real(array, mine.type) if its.type.quant is None else array
        for array, mine, its in zip(inputs, ours, theirs, strict=True)
    ]
    try:
        with stage(f"running {arguments.against}"):
            baseline = observe(other, method, inputs, _BaselineLoader(other, arguments.threads), limits, {})
    except InputError as error:
        raise InputError(f"{mismatch}: {error}") from None
    shapes = [[list(array.shape) for array in each.outputs.values()] for each in (baseline, call)]
    if shapes[0] != shapes[1]:
        raise InputError(f"{mismatch}: its outputs have the shapes {shapes[0]}, not {shapes[1]}")
    return baseline


def _decibels(snr: float) -> str:
    return "exact" if snr == math.inf else f"{snr:.1f} dB"


def _text(report: dict[str, Any]) -> str:
    ratios = {"snr_db": ">SNR"} if report["against"] else {"snr_db": ">own SNR", "accumulated_snr_db": ">accumulated"}
    rows = [
        (
            "" if layer["step"] is None else layer["step"],
            layer["node"],
            layer["op"],
            f"{layer['max_error']:.3g}",
            *(_decibels(layer[key]) for key in ratios),
            "WRONG" if layer["wrong"] else "",
        )
        for layer in (*report["layers"], *report.get("outputs", ()))
    ]
    lines = [text.table((">step", "layer", "op", ">max error", *ratios.values(), ""), rows), ""]
    for entry in report["edges_only"]:
        unchecked = entry["step"] in report.get("unchecked_steps", ())
        outcome = "was not checked (try --against)" if unchecked else "was compared at its edges only"
        lines.append(f"Step {entry['step']} ({entry['backend']}) {outcome}: {entry['reason']}.")
    if report.get("unmatched"):
        lines.append(
            f"Left out, with no counterpart in {report['against']}: {text.plural(report['unmatched'], 'value')}."
        )
    limit = f"the limit of {report['min_snr_db']:g} dB" if report["against"] else "the backend's tolerance"
    if (first := report["first_wrong"]) is None:
        dips = sum(layer["snr_db"] < report["min_snr_db"] for layer in report["layers"]) if report["against"] else 0
        healed = f"No layer is wrong. In {text.plural(dips, 'layer')} the signal dips below {limit}, and recovers."
        return "\n".join([*lines, healed if dips else f"Every layer compared is within {limit}."])
    where = "" if first["step"] is None else f", step {first['step']}, on {first['backend'] or 'the host'}"
    lines.append(f"The first wrong layer, by {limit}, is {first['node']} ({first['op']}{where}).")
    return "\n".join([*lines, *([f"  at {first['line']}"] if first["line"] else [])])
