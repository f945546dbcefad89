"""Rewrite a .dlg file in the current format, with payloads that the installed backends run from C."""

import argparse
import dataclasses

from delegate_sdk.cli import Report, flags, partition
from delegate_sdk.format.container import FORMAT_VERSION
from delegate_sdk.format.parts import ControlStep, Method, Step, Variant
from delegate_sdk.format.reader import read_program
from delegate_sdk.progress import stage
from delegate_sdk.runtime.loader import StepLoader, upgraded
from delegate_sdk.tools.explanation import obstacles_to_c
from delegate_sdk.tools.files import check_output

EXAMPLE = "delegate upgrade model.dlg -o upgraded.dlg"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .dlg file")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: replace it, which older releases cannot read")
    flags.add_limits(parser)


def run(arguments: argparse.Namespace) -> Report:
    output = arguments.output or arguments.model
    check_output(output, [])
    with stage(f"reading {arguments.model}"):
        old = read_program(arguments.model, limits=flags.limits(arguments))
    loader = StepLoader(old, threads=1, limits=flags.limits(arguments))

    def new_variant(variant: Variant) -> Variant:
        return dataclasses.replace(variant, steps=(*map(new_step, variant.steps),))

    def new_step(step: Step | ControlStep) -> Step | ControlStep:
        if isinstance(step, ControlStep):
            return dataclasses.replace(step, bodies=(*map(new_variant, step.bodies),))
        if step.backend is None:
            return step
        plugin = loader.plugin(step)
        step = dataclasses.replace(upgraded(step, plugin), native=plugin.backend.library is not None)
        if step.native:  # so that a payload which the library cannot read is refused, and the file stays
            loader.from_library(step).close()
        return step

    def new_method(method: Method) -> Method:
        return dataclasses.replace(method, variants=(*map(new_variant, method.variants),))

    with stage(f"writing {output}"):
        methods = {name: new_method(method) for name, method in old.methods.items()}
        new = dataclasses.replace(old, methods=methods, version=FORMAT_VERSION)
        new.save(output)
    report = {"file": output, "from_format": old.version, "format": new.version, "obstacles_to_c": obstacles_to_c(new)}
    return Report(report, f"wrote {output} in format {new.version}\n{partition.from_c(report)}")
