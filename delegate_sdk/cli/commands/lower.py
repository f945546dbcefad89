"""Lower an exported program (.pt2) or a Hugging Face language model to backends, and save a .dlg file.

A .pt2 file can run code when it is loaded, so lower only files that you trust.
"""

import argparse
import dataclasses
import gc
import importlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import delegate_sdk
from delegate_sdk.api import require_torch
from delegate_sdk.cli import Report, checkpoint, flags, partition, quantizing, text
from delegate_sdk.errors import DelegateError
from delegate_sdk.lowering.pipeline import find_targets
from delegate_sdk.progress import stage
from delegate_sdk.tools.explanation import explain
from delegate_sdk.tools.files import check_output, serialized_graphs, split_name

EXAMPLE = """delegate lower model.pt2 --backend xnnpack_like --quantize static --calibration samples.npy -o model.dlg
  delegate lower hf:HuggingFaceTB/SmolLM2-135M-Instruct --backend xnnpack_like --quantize text_int4 --context 2048"""


class _Source(NamedTuple):
    output: str
    methods: dict[str, Any]
    attachments: dict[str, bytes]
    reports: dict[str, delegate_sdk.QuantizationReport]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = "a .pt2 file, or hf:NAME_OR_FOLDER; several .pt2 files become methods that share weights"
    add("models", nargs="+", metavar="[METHOD=]MODEL", help=models)
    add("-o", "--output", metavar="FILE", help="default: the first file's path, or the hf: model's name, with .dlg")
    add("-b", "--backend", action="append", default=[], metavar="NAME", help="repeatable; earlier ones choose first")
    flags.add_options(parser, "--option", "a backend's lowering option")
    add("--strict", action="store_true", help="fail rather than leave work to the host")
    bucket = "sizes to lower with static shapes, as batch=8,length=16 or an input's shape x=8x64; repeatable"
    add("--bucket", type=_bucket, action="append", metavar="SIZES", help=bucket)
    add("--dump", metavar="FOLDER", help="write the graph after each pass there")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="registers a custom op")
    quantizing.configure(parser)
    checkpoint.configure(parser)


def _bucket(given: str) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for name, _, value in (item.strip().partition("=") for item in given.split(",")):
        numbers = value.removesuffix("x").split("x")
        if not name or name in sizes or not all(map(str.isdecimal, numbers)):
            raise argparse.ArgumentTypeError(f"{given!r} is not like batch=8,length=16 or x=8x64")
        sizes[name] = tuple(map(int, numbers)) if "x" in value else int(value)
    return sizes


def run(arguments: argparse.Namespace) -> Report:
    # Whatever can be refused without torch is, since importing it takes seconds.
    name = checkpoint.named(arguments)
    quantizing.check(arguments)
    options = flags.options(arguments.option)
    find_targets(arguments.backend, options)
    output, exported, attachments, reports = _from_checkpoint(arguments, name) if name else _from_files(arguments)
    program = delegate_sdk.lower(
        exported, arguments.backend, options, arguments.strict, buckets=arguments.bucket, dump=arguments.dump
    )
    with stage(f"writing {output}"):
        program.save(output, attachments=attachments)
    if not arguments.backend:
        text.note("no --backend was given, so the reference runtime runs everything; `delegate backends` lists them")
    report = explain(dataclasses.replace(program, attachments=attachments))
    report.update(file=output, bytes=os.path.getsize(output))
    report["quantization"] = {method: quantizing.as_data(found) for method, found in reports.items()}
    advice = "; `delegate inspect` says why nodes stayed on the host" * any(s["host_nodes"] for s in report["steps"])
    last = f"wrote {output} ({text.size(report['bytes'])}){advice if arguments.backend else ''}"
    parts = [f"{method}: {found}" for method, found in reports.items()]
    parts += [partition.overview(report, variant) for variant in report["variants"]]
    return Report(report, "\n\n".join([*parts, last]))


def _from_files(arguments: argparse.Namespace) -> _Source:
    paths = _methods(arguments.models)
    calibration = quantizing.calibration_files(arguments, paths)
    for path in paths.values():
        serialized_graphs(path)
    output = arguments.output or str(Path(next(iter(paths.values()))).with_suffix(".dlg"))
    check_output(output, [*paths.values(), *(path for files in calibration.values() for path in files)])
    require_torch("lowering")
    with stage("importing torch"):
        from delegate_sdk.tools.exported_files import read_calibration, read_exported
    for module in arguments.modules:
        _import(module)
    programs, reports = {}, {}
    for name, path in paths.items():
        with stage(f"reading {path}"):
            programs[name] = read_exported(path)
        if arguments.quantize:
            calls = read_calibration(programs[name], calibration[name], text.note) if calibration[name] else None
            programs[name], reports[name] = quantizing.quantize(arguments, programs[name], calls)
    return _Source(output, programs, {}, reports)


def _from_checkpoint(arguments: argparse.Namespace, name: str) -> _Source:
    files = arguments.calibration_text or []
    if not files and (what := quantizing.needs_calibration(arguments)):
        raise DelegateError(f"{what} needs typical text; give it with --calibration-text")
    texts, output = [*map(checkpoint.read_text, files)], arguments.output or checkpoint.default_output(name)
    check_output(output, [*files, *(str(path) for path in Path(name).glob("*") if path.suffix != ".dlg")])
    for module in arguments.modules:
        _import(module)
    exported, samples, attachments = checkpoint.export(name, arguments, texts)
    reports = {}
    if arguments.quantize:
        exported, reports["forward"] = quantizing.quantize(arguments, exported, samples or None)
        gc.collect()  # the first program's graph is a cycle, and holds the weights that were just replaced
    return _Source(output, {"forward": exported}, attachments, reports)


def _methods(models: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, path in map(split_name, models):
        name = name or ("forward" if len(models) == 1 else Path(path).stem)
        if name in paths:
            raise DelegateError(f"{paths[name]} and {path} would both be the method {name}; name them as NAME=FILE")
        paths[name] = path
    return paths


def _import(module: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file cannot shadow a package
    try:
        importlib.import_module(module)
    except Exception as error:
        raise DelegateError(
            f"--import {module} failed ({type(error).__name__}: {error}); name a module that is installed, "
            "or that is in the current folder, without .py"
        ) from error
