"""What the two bridges' benchmarks share: their models, their command line, and the goal."""

import argparse
from collections.abc import Callable, Iterator, Mapping

import torch
from static_accuracy import MODELS
from torch.export import ExportedProgram

import delegate_sdk

Inputs = tuple[torch.Tensor, ...]
# A function that exports the float model afresh, the calibration calls if it is to be int8, and the calls by name.
Case = tuple[Callable[[], ExportedProgram], list[Inputs] | None, Mapping[str, Inputs]]


def resnet50() -> Iterator[Case]:
    model, calibration, scored, _ = MODELS["resnet50"]()
    for name, samples in (("float32", None), ("int8", calibration[:4])):
        yield lambda: torch.export.export(model.eval(), calibration[0]), samples, {f"ResNet-50 {name}": scored[0]}


def minilm() -> Iterator[Case]:
    model, calibration, _, _ = MODELS["minilm"]()
    lengths = [{1: torch.export.Dim("length", max=512)}] * 2
    ids = torch.cat([ids for ids, _ in calibration], 1)
    calls = {f"MiniLM, {n} tokens": (ids[:, :n].clone(), torch.ones_like(ids[:, :n])) for n in (16, 128)}
    yield lambda: torch.export.export(model.eval(), calibration[0], dynamic_shapes=lengths), None, calls


def parse(description: str) -> tuple[argparse.Namespace, Iterator[Case]]:
    models = {model.__name__: model for model in (resnet50, minilm)}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    return options, (case for name in options.models for case in models[name]())


def our_program(exported: ExportedProgram, samples: list[Inputs] | None) -> ExportedProgram:
    return delegate_sdk.quantize(exported, "static", samples, backend="xnnpack_like") if samples else exported


def beside_goal(inside: float, alone: float) -> str:
    """A table's cell, for times in seconds."""
    return f"{inside * 1e3:.2f} ({inside / alone:.3f}, {'met' if inside <= 1.05 * alone + 30e-6 else 'MISSED'})"
