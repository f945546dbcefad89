"""What `wrap` must know of a .dlg file's method. It needs none of the file's backends."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from delegate_onnxruntime.command import ask
from delegate_sdk import DelegateError, FormatError, UnsupportedError

Edge = dict[str, Any]  # an input or output, as `session.signature()` describes it
HEADER = struct.Struct("56x8s")  # it ends with its checksum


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
    methods = report["methods"]
    name = name or (next(iter(methods)) if len(methods) == 1 else "forward")
    if name not in methods:
        raise DelegateError(f"{path} has no method {name!r}; give `method` as one of {', '.join(methods)}")
    method = methods.pop(name)
    if method["mutates"]:
        raise UnsupportedError(
            f"{name} changes its input {', '.join(method['mutates'])}, which ONNX does not allow; "
            "return the new value, or keep it in a buffer"
        )
    if not method["outputs"]:
        raise UnsupportedError(f"{name} returns no tensor, and an ONNX graph needs an output; return one")
    with path.open("rb") as file:
        (checksum,) = HEADER.unpack(file.read(HEADER.size))
    # A backend may keep state of its own behind a payload that has no graph.
    is_opaque = any(step["opaque"] for step in report["steps"] if step["method"] == name)
    return Contents(
        name,
        [edge | {"dtype": "int64", "shape": []} if edge.get("number") else edge for edge in method["inputs"]],
        method["outputs"],
        checksum.hex(),
        is_stateless=not method["writes"] and not is_opaque,
        sharers=[other for other in methods if {*methods[other]["writes"]} & {*method["reads"]}],
    )
