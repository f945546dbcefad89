"""Run a .dlg file on tensors from .npy or .npz files."""

import argparse
from typing import Any

import numpy as np

from delegate_sdk.cli import Report, flags, text
from delegate_sdk.format.reader import read_program
from delegate_sdk.ir import Array
from delegate_sdk.ir.types import FLOAT64, is_float
from delegate_sdk.progress import stage
from delegate_sdk.runtime.session import Session
from delegate_sdk.tools import calls
from delegate_sdk.tools.files import check_output
from delegate_sdk.tools.tensor_files import check_suffix, write_outputs

EXAMPLE = "delegate run model.dlg tokens.npy mask=mask.npy --output logits.npy"
_SHOWN = 8


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_call(parser)
    flags.add_reference(parser)
    flags.add_check_weights(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="save the results: .npz, or .npy if there is one")


def run(arguments: argparse.Namespace) -> Report:
    limits = flags.limits(arguments)
    with stage(f"reading {arguments.model}"):
        program = read_program(arguments.model, check_weights=arguments.check_weights, limits=limits)
    name = calls.choose_method(program, arguments.method)
    method = program.methods[name]
    if arguments.output:
        check_output(arguments.output, flags.files_read(arguments))
        check_suffix(arguments.output, len(calls.output_names(method)))
    inputs = flags.inputs(arguments, method)
    args, kwargs = calls.nest(method, inputs)
    loader = flags.loader(arguments, program)
    with stage(f"running {name}"), Session(program, loader, limits, arguments.seed) as session:
        outputs = calls.named_outputs(method, session.methods[name](*args, **kwargs), inputs)
    if arguments.output:
        write_outputs(arguments.output, outputs, text.note)
    entries = [_summary(name, array) for name, array in outputs.items()]
    lines = [*map(_line, entries), *([f"wrote {arguments.output}"] if arguments.output else [])]
    return Report({"method": name, "outputs": entries, "file": arguments.output}, "\n".join(lines))


def _summary(name: str, array: Array) -> dict[str, Any]:
    """A complex number is a pair, and its range is that of the magnitudes."""
    plain = array.astype(FLOAT64) if is_float(array.dtype) else array
    first = plain.flat[:_SHOWN].tolist()
    if array.dtype.kind == "c":
        plain, first = np.abs(array), [[number.real, number.imag] for number in first]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "first": first,
        "min": np.min(plain).item() if array.size else None,
        "max": np.max(plain).item() if array.size else None,
    }


def _line(entry: dict[str, Any]) -> str:
    def spell(number: Any) -> str:
        number = complex(*number) if isinstance(number, list) else number
        return f"{number:.6g}" if isinstance(number, float | complex) else str(number)

    span = f"{'magnitudes ' * entry['dtype'].startswith('complex')}from {spell(entry['min'])} to {spell(entry['max'])}"
    rest = f" ... ({span})" if np.prod(entry["shape"]) > _SHOWN else ""
    return f"{entry['name']}: {text.tensor(entry)} = {' '.join(map(spell, entry['first']))}{rest}"
