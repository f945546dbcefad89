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
from delegate_sdk.cli import Report, checkpoint, flags, partition, text
from delegate_sdk.errors import DelegateError
from delegate_sdk.lowering.pipeline import find_targets
from delegate_sdk.progress import stage
from delegate_sdk.tools.explanation import explain
from delegate_sdk.tools.files import check_output, serialized_graphs, split_name

EXAMPLE = """delegate lower model.pt2 --backend xnnpack_like --quantize static --calibration samples.npy -o model.dlg
  delegate lower hf:HuggingFaceTB/SmolLM2-135M-Instruct --backend xnnpack_like --quantize text_int4 --context 2048"""
_SCHEMES = ("static", "static_uint8", "dynamic", "8da4w", "weight_int8", "weight_int4", "text_int8", "text_int4")
_KINDS = ("embedding", "embedding_bag", "recurrent", "experts")


class _Source(NamedTuple):
    output: str
    methods: dict[str, Any]
    attachments: dict[str, bytes]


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
    add = parser.add_argument_group("quantization").add_argument
    add("--quantize", choices=_SCHEMES, metavar="SCHEME", help=f"one of {', '.join(_SCHEMES)}")
    add("--calibration", nargs="+", action="extend", metavar="[METHOD=]FILE", help=".npy or .npz files of samples")
    add("--skip", action="append", metavar="LAYER", help="a layer to keep in float; * matches anything; repeatable")
    kinds = f"a kind of layer to quantize besides the scheme's own: {', '.join(_KINDS)}; repeatable"
    add("--include", action="append", choices=_KINDS, metavar="KIND", help=kinds)
    add("--group-size", type=flags.positive, metavar="N", help="columns for each scale, in the 4-bit and text schemes")
    add("--per-tensor", action="store_true", default=None, help="one scale for each 8-bit weight")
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
    _check_quantization(arguments)
    options = flags.options(arguments.option)
    find_targets(arguments.backend, options)
    output, exported, attachments = _from_checkpoint(arguments, name) if name else _from_files(arguments)
    program = delegate_sdk.lower(
        exported, arguments.backend, options, arguments.strict, buckets=arguments.bucket, dump=arguments.dump
    )
    with stage(f"writing {output}"):
        program.save(output, attachments=attachments)
    if not arguments.backend:
        text.note("no --backend was given, so the reference runtime runs everything; `delegate backends` lists them")
    report = explain(dataclasses.replace(program, attachments=attachments))
    report.update(file=output, bytes=os.path.getsize(output))
    advice = "; `delegate inspect` says why nodes stayed on the host" * any(s["host_nodes"] for s in report["steps"])
    last = f"wrote {output} ({text.size(report['bytes'])}){advice if arguments.backend else ''}"
    return Report(report, "\n\n".join([*(partition.overview(report, variant) for variant in report["variants"]), last]))


def _from_files(arguments: argparse.Namespace) -> _Source:
    paths = _methods(arguments.models)
    calibration = _calibration(arguments, paths)
    for path in paths.values():
        serialized_graphs(path)
    output = arguments.output or str(Path(next(iter(paths.values()))).with_suffix(".dlg"))
    check_output(output, [*paths.values(), *(path for files in calibration.values() for path in files)])
    require_torch("lowering")
    with stage("importing torch"):
        from delegate_sdk.tools.exported_files import read_calibration, read_exported
    for module in arguments.modules:
        _import(module)
    programs = {}
    for name, path in paths.items():
        with stage(f"reading {path}"):
            programs[name] = read_exported(path)
        if arguments.quantize:
            samples = read_calibration(programs[name], calibration[name], text.note)
            programs[name] = _quantized(arguments, name, programs[name], samples)
    return _Source(output, programs, {})


def _from_checkpoint(arguments: argparse.Namespace, name: str) -> _Source:
    files = arguments.calibration_text or []
    if not files and (arguments.quantize or "").startswith("static"):
        raise DelegateError("static quantization needs typical text; give it with --calibration-text")
    texts, output = [*map(checkpoint.read_text, files)], arguments.output or checkpoint.default_output(name)
    check_output(output, [*files, *(str(path) for path in Path(name).glob("*") if path.suffix != ".dlg")])
    for module in arguments.modules:
        _import(module)
    exported, samples, attachments = checkpoint.export(name, arguments, texts)
    if arguments.quantize:
        exported = _quantized(arguments, name, exported, samples)
        gc.collect()  # the first program's graph is a cycle, and holds the weights that were just replaced
    return _Source(output, {"forward": exported}, attachments)


def _methods(models: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, path in map(split_name, models):
        name = name or ("forward" if len(models) == 1 else Path(path).stem)
        if name in paths:
            raise DelegateError(f"{paths[name]} and {path} would both be the method {name}; name them as NAME=FILE")
        paths[name] = path
    return paths


def _check_quantization(arguments: argparse.Namespace) -> None:
    for flag in ("calibration", "calibration_text", "skip", "include", "group_size", "per_tensor"):
        spelling = f"--{flag.replace('_', '-')}"
        if getattr(arguments, flag) and not arguments.quantize:
            raise DelegateError(f"{spelling} has no effect without --quantize; add it")
        if getattr(arguments, flag) and "calibration" in flag and not arguments.quantize.startswith(("static", "text")):
            raise DelegateError(f"--quantize {arguments.quantize} takes no calibration; drop {spelling}")


def _calibration(arguments: argparse.Namespace, methods: dict[str, str]) -> dict[str, list[str]]:
    static = (arguments.quantize or "").startswith("static")
    files: dict[str, list[str]] = {name: [] for name in methods}
    for name, path in map(split_name, arguments.calibration or ()):
        if name and name not in methods:
            raise DelegateError(f"there is calibration for {name}, but the methods are {', '.join(methods)}")
        for method in [name] if name else methods:
            files[method].append(path)
    if static and (lacking := [name for name in methods if not files[name]]):
        raise DelegateError(f"static quantization needs typical inputs of {lacking[0]}; give them with --calibration")
    return files


def _quantized(arguments: argparse.Namespace, name: str, exported: Any, samples: list[Any]) -> Any:
    with stage(f"quantizing {name}"):
        return delegate_sdk.quantize(
            exported,
            arguments.quantize,
            samples or None,
            backend=next(iter(arguments.backend), None),
            skip=arguments.skip or (),
            include=arguments.include or (),
            per_channel=False if arguments.per_tensor else None,
            **({"group_size": arguments.group_size} if arguments.group_size else {}),
        )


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
