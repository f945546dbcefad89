"""Prints a case as a Python script that shows its failure."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from delegate_sdk.ir import Array, Graph, Quantization, TensorType, dims
from delegate_sdk.ir.dtypes import BFLOAT16

_IMPORTS = """\
import numpy as np
from numpy import inf, nan

from delegate_sdk.hooks import Tolerance
from delegate_sdk.ir import Graph, Quantization, TensorType, symbol
from delegate_sdk.ops import OPS
from delegate_sdk.testing import check
"""


def _source(value: Any) -> str:
    match value:
        case np.dtype():
            return f'np.dtype("{value.name}")'
        case np.ndarray():
            exact = value.astype(np.float32) if value.dtype == BFLOAT16 else value
            return f'np.array([{", ".join(map(str, exact.flat))}], "{value.dtype.name}").reshape({value.shape})'
        case Quantization() if value.per_tensor:
            return f"Quantization(np.float32({value.scale[()]!s}), {value.zero_point}, {value.qmin}, {value.qmax})"
        case Quantization():
            return f"Quantization({_source(value.scale)}, {_source(value.zero_point)}, {value.qmin}, {value.qmax})"
        case TensorType():
            quant = f", {_source(value.quant)}" if value.quant else ""
            return f"TensorType({_source(value.dtype)}, {value.shape}{quant})"
    return repr(value)


def _backend(backend: object) -> str:
    if isinstance(backend, str):
        return f"backend = {backend!r}"
    if isinstance(backend, types.ModuleType) and backend.__name__ != "__main__":
        return f"import {backend.__name__} as backend"
    return "# Set `backend` to the object that was verified."


def script(backend: object, graph: Graph, calls: Sequence[Sequence[Array]], settings: Mapping[str, Any]) -> str:
    symbols = {found for value in graph.inputs for size in value.shape for found in dims.symbols(size)}
    lines = [
        _IMPORTS,
        _backend(backend),
        *(f"{s.name} = symbol({s.name!r}, {s.low}, {s.high})" for s in sorted(symbols)),
    ]
    names = {value: value.name for value in graph.inputs}
    lines += ["graph = Graph()", *(f"{v.name} = graph.input({v.name!r}, {_source(v.type)})" for v in graph.inputs)]
    for index, value in enumerate(graph.constants):
        names[value] = f"c{index}"
        quant = f", quant={_source(value.quant)}" if value.quant else ""
        lines.append(f"c{index} = graph.constant({_source(value.data)}{quant})")
    for index, node in enumerate(graph.nodes):
        names |= {value: f"y{index}" + f"_{i}" * (i > 0) for i, value in enumerate(node.outputs)}
        attributes = ", ".join(f"{name}={_source(value)}" for name, value in node.op.attributes.items())
        op, operands = f"OPS[{node.op.name!r}]({attributes})", [names[value] for value in node.inputs]
        if len(node.outputs) > 1:
            added = f"add_node({op}, [{', '.join(operands)}]).outputs"
        else:
            like = [f"like={_source(node.output.type.with_shape(()))}"] if node.output.quant else []
            added = f"add({', '.join([op, *operands, *like])})"
        lines.append(f"{', '.join(names[value] for value in node.outputs)} = graph.{added}")
    lines += [f"graph.outputs = [{', '.join(names[value] for value in graph.outputs)}]", "calls = ["]
    lines += [f"    [{', '.join(map(_source, call))}]," for call in calls]
    keywords = "".join(f", {name}={value!r}" for name, value in settings.items() if value)
    return "\n".join([*lines, "]", f"check(backend, graph, *calls{keywords})", ""])
