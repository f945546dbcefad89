"""What `wrap` must know of a .dlg file's method. It needs none of the file's backends."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delegate_onnxruntime.command import ask
from delegate_sdk import DelegateError, FormatError, UnsupportedError
from delegate_sdk.hooks import Schema

Edge = dict[str, Any]  # an input or output, as `session.signature()` describes it
HEADER = struct.Struct("<16xQ32x8s")  # the program's size, and the header's checksum


@dataclass(frozen=True)
class Contents:
    method: str
    inputs: list[Edge]
    outputs: list[Edge]
    checksum: str
    is_stateless: bool
    sharers: list[str]  # the other methods that change state which this one reads


def read_contents(path: Path, name: str | None) -> Contents:
    report = ask("inspect", str(path.absolute()), error=FormatError)
    if obstacles := report["obstacles_to_c"]:
        raise UnsupportedError(f"ONNX Runtime runs a model from C, and {path} does not: {'. Also, '.join(obstacles)}")
    with path.open("rb") as file:
        size, checksum = HEADER.unpack(file.read(HEADER.size))
        program = Schema(Path(__file__).with_name("contents.fbs").read_text()).read(file.read(size))
    methods = {method.name: method for method in program.methods}
    name = name or (next(iter(methods)) if len(methods) == 1 else "forward")
    if name not in methods:
        raise DelegateError(f"{path} has no method {name!r}; give `method` as one of {', '.join(methods)}")
    method, described = methods[name], report["methods"][name]
    if changed := [described["inputs"][index]["name"] for index in method.mutates]:
        raise UnsupportedError(
            f"{name} changes its input {', '.join(changed)}, which ONNX does not allow; "
            "return the new value, or keep it in a buffer"
        )
    if not described["outputs"]:
        raise UnsupportedError(f"{name} returns no tensor, and an ONNX graph needs an output; return one")
    outputs = described["outputs"]
    buckets = [variant["sizes"] for variant in report["variants"] if variant["method"] == name]
    if len(buckets) > 1 and buckets[-1]:  # the report then has only the last bucket's sizes
        outputs = [edge | {"shape": [None] * len(edge["shape"])} for edge in outputs]
    number = {"dtype": "int64", "shape": []}
    inputs = zip(described["inputs"], _leaves(method.arguments), strict=True)
    return Contents(
        name,
        [edge | number if kind == "number" else edge for edge, kind in inputs],
        outputs,
        checksum.hex(),
        # A backend may keep state of its own behind a payload that has no graph.
        is_stateless=not method.writes and not _has_opaque_step(method.variants),
        sharers=[other.name for other in program.methods if other is not method and {*other.writes} & {*method.reads}],
    )


def _leaves(tree: Any) -> Iterator[str]:
    if tree.kind in ("tensor", "complex", "number"):
        yield tree.kind
    for child in tree.children:
        yield from _leaves(child)


def _has_opaque_step(variants: Sequence[Any]) -> bool:
    steps = (step for variant in variants for step in variant.steps)
    return any(_has_opaque_step(step.control.bodies) if step.control else step.arithmetic for step in steps)
