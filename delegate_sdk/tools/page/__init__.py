"""A program as one HTML page that needs no network."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from delegate_sdk.format.program import Method, Program, Variant
from delegate_sdk.ir import Graph, Node, Value
from delegate_sdk.ops import Fused
from delegate_sdk.tools.calls import output_names
from delegate_sdk.tools.explanation import at, label, reasons_by_node, recorded_arithmetic


def render(title: str, program: Program, report: dict[str, Any]) -> str:
    """`report` is the program's explanation. Names reach the page as JSON only, and the script sets them as text."""
    variants = [(method, variant) for method in program.methods.values() for variant in method.variants]
    views = [
        {
            **summary,
            "steps": [{**report["steps"][index], "index": index, "host_nodes": []} for index in summary["steps"]],
            "nodes": _nodes(method, variant, summary["counted_at"]),
        }
        for (method, variant), summary in zip(variants, report["variants"], strict=True)
    ]
    names = ("page.html", "page.css", "wires.js", "page.js")
    html, style, *scripts = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in names)
    script = "\n".join(scripts)
    return Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps({"title": title, "views": views}, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _nodes(method: Method, variant: Variant, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """In running order; an input comes just before its first reader, which keeps the drawing narrow."""
    entries: list[dict[str, Any]] = []
    made_at: dict[Value, int] = {}
    reasons = reasons_by_node(variant)

    def add(step: int, name: str, op: str, reads: list[int], results: tuple[Value, ...], **more: Any) -> None:
        made_at.update(dict.fromkeys(results, len(entries)))
        entries.append(
            {"step": step, "name": name, "op": op, "reads": list(dict.fromkeys(reads)), "returns": []}
            | {"results": [_tensor(value, sizes) for value in results], "work": 0, "lines": [], "reasons": []}
            | {"weights": [], "attributes": [], "input": False, **more}
        )

    def origin(step: int, value: Value) -> int:
        if value not in made_at:
            is_state = value in variant.inputs[method.signature.arguments.leaves :]
            kind = "constant" if value.is_constant else "state" if is_state else "input"
            add(step, value.name, kind, [], (value,), input=True)
        return made_at[value]

    for index, step in enumerate(variant.calls):
        if not step.payload.keep_graph:
            reads = [origin(index, value) for value in step.inputs]
            known = {"attributes": [" ".join(step.ops)], "work": recorded_arithmetic(step, sizes) or 0}
            add(index, step.outputs[0].name, "opaque", reads, step.outputs, **known)
            continue
        outer = dict(zip(step.graph.inputs, step.inputs, strict=True))
        for node in step.graph.nodes:
            reads = [origin(index, outer.get(v, v)) for v in node.inputs if not v.is_constant]
            details = _details(node, sizes) | {"reasons": reasons.get(node.name, [])}
            add(index, node.name, label(node), reads, node.outputs, **details)
        for inner, value in zip(step.graph.outputs, step.outputs, strict=True):
            made_at[value] = origin(index, outer.get(inner, inner))
    names, count = output_names(method), method.signature.result.leaves
    for name, value in zip([*names[:count], *method.signature.writes, *names[count:]], variant.outputs, strict=True):
        entries[origin(len(variant.calls) - 1, value)]["returns"].append(name)
    return entries


def _tensor(value: Value, sizes: Mapping[str, int]) -> dict[str, Any]:
    return {
        "name": value.name,
        "type": f"{value.dtype}[{', '.join(map(str, value.shape))}]",
        "quantization": str(value.quant or ""),
        "bytes": at(value.type.nbytes, sizes),
    }


def _details(node: Node, sizes: Mapping[str, int]) -> dict[str, Any]:
    members = _members(node)
    weights = dict.fromkeys(value for member in (node, *members) for value in member.inputs if value.is_constant)
    return {
        "work": at(node.op.arithmetic(node), sizes),
        "lines": list(dict.fromkeys(source.line for source in node.sources if source.line)),
        "weights": [_tensor(value, sizes) for value in weights],
        "attributes": [
            f"{f'{member.op.name} ' if len(members) > 1 else ''}{name} = {value}"
            for member in members
            for name, value in member.op.attributes.items()
            if not isinstance(value, Graph)
        ],
    }


def _members(node: Node) -> list[Node]:
    return [m for inner in node.op.body.nodes for m in _members(inner)] if isinstance(node.op, Fused) else [node]
