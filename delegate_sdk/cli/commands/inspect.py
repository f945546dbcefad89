"""Show what runs where in a .dlg file, what crosses each edge, and why nodes stayed on the host."""

import argparse
import os

from delegate_sdk.cli import Report, flags, partition, text
from delegate_sdk.format.reader import read_program
from delegate_sdk.format.replacing import replacing
from delegate_sdk.progress import stage
from delegate_sdk.tools.explanation import explain
from delegate_sdk.tools.files import check_output
from delegate_sdk.tools.page import render

EXAMPLE = "delegate inspect model.dlg --size batch=8 --html model.html"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .dlg file")
    flags.add_sizes(parser)
    flags.add_limits(parser)
    parser.add_argument("--html", metavar="FILE", help="also write the graph as one self-contained page")


def run(arguments: argparse.Namespace) -> Report:
    if arguments.html:
        check_output(arguments.html, [arguments.model])
    with stage(f"reading {arguments.model}"):
        program = read_program(arguments.model, limits=flags.limits(arguments))
    report = explain(program, dict(arguments.size))
    parts = []
    for variant in report["variants"]:
        parts += [part(report, variant) for part in (partition.overview, partition.edges, partition.causes)]
    parts += [partition.complex_edges(report), partition.state(report)]
    if report["attachments"]:
        parts.append(text.table(("attachment", ">size"), [(n, text.size(b)) for n, b in report["attachments"].items()]))
    parts.append(partition.from_c(report))
    if arguments.html:
        with stage(f"writing {arguments.html}"), replacing(arguments.html) as file:
            file.write(render(os.path.basename(arguments.model), program, report).encode())
        parts.append(f"wrote {arguments.html}")
    return Report(report, "\n\n".join(filter(None, parts)))
