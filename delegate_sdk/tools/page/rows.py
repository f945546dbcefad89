"""A variant's nodes as the page's rows.

They are in running order; an input comes just before its first reader, which keeps the drawing narrow. A branch or a
loop has a row before its bodies and one after them. Bands are the headings above a row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from delegate_sdk.format.parts import ControlStep, Method, Step, Variant
from delegate_sdk.ir import Graph, Node, Value
from delegate_sdk.ir.signature import GENERATOR
from delegate_sdk.ops import Fused
from delegate_sdk.tools.calls import output_names
from delegate_sdk.tools.explanation import at, counted_sizes, label, reasons_by_node, recorded_arithmetic
from delegate_sdk.tools.outline import HEADINGS, NOUNS, bodies

_NO_STEP = -1


def rows(method: Method, variant: Variant, report: dict[str, Any], summary: dict[str, Any]) -> list[dict[str, Any]]:
    repeats = [report["steps"][number]["repeats"] for number in summary["steps"]]
    drawing, signature = _Rows(variant, counted_sizes(summary), repeats), method.signature
    kinds = ["complex input" if kind == "complex" else "input" for kind in signature.arguments.leaf_kinds]
    kinds += ["generator" if name == GENERATOR else "state" for name in signature.reads]
    drawing.inputs |= {value: (kind, []) for value, kind in zip(variant.inputs, kinds, strict=True)}
    drawing.add_steps(variant)
    names, count = output_names(method), signature.result.leaves
    drawing.returned(variant.outputs, [*names[:count], *signature.writes, *names[count:]])
    return drawing.entries


class _Rows:
    def __init__(self, variant: Variant, sizes: Mapping[str, int], repeats: Sequence[int]) -> None:
        self.entries: list[dict[str, Any]] = []
        self.inputs: dict[Value, tuple[str, list[int]]] = {}  # what each is called, and the rows that it comes from
        self._sizes, self._repeats = sizes, repeats
        self._numbers = {id(step): index for index, step in enumerate(variant.calls)}
        self._made_at: dict[Value, int] = {}
        self._bands: list[dict[str, Any]] = []  # for the next row
        self._step, self._depth = _NO_STEP, 0
        self._prefix = ""  # of the names in this body, which would fill their column

    def _add(self, name: str, op: str, reads: Sequence[int], results: Sequence[Value], **more: Any) -> int:
        self._made_at.update(dict.fromkeys(results, len(self.entries)))
        self.entries.append(
            {"step": self._step, "name": name, "op": op, "reads": list(dict.fromkeys(reads)), "returns": []}
            | {"results": [_tensor(value, self._sizes) for value in results], "work": 0, "lines": [], "reasons": []}
            | {"weights": [], "attributes": [], "input": False, "depth": self._depth, "bands": self._bands, **more}
        )
        if self._prefix:
            self.entries[-1]["short"] = name.removeprefix(self._prefix)
        self._bands = []
        return len(self.entries) - 1

    def _origin(self, value: Value) -> int:
        if value not in self._made_at:
            kind, reads = self.inputs.get(value, ("constant", []))
            self._add(value.name, kind, reads, (value,), input=True)
        return self._made_at[value]

    def _band(self, title: str, note: str) -> None:
        self._step = _NO_STEP
        self._bands.append({"title": title, "note": note, "depth": self._depth})

    def returned(self, values: Sequence[Value], names: Sequence[str]) -> list[int]:
        places = [self._origin(value) for value in values]
        for place, name in zip(places, names, strict=True):
            self.entries[place]["returns"].append(name)
        return places

    def add_steps(self, variant: Variant) -> None:
        reasons = reasons_by_node(variant)
        for step in variant.steps:
            if isinstance(step, Step):
                self._add_step(step, reasons)
            else:
                self._add_control(step)

    def _add_step(self, step: Step, reasons: Mapping[str, Any]) -> None:
        self._step = self._numbers[id(step)]
        self._bands.append({"step": self._step, "depth": self._depth})
        repeats = self._repeats[self._step]
        if not step.payload.keep_graph:
            reads, work = [*map(self._origin, step.inputs)], repeats * (recorded_arithmetic(step, self._sizes) or 0)
            self._add(step.outputs[0].name, "opaque", reads, step.outputs, attributes=[" ".join(step.ops)], work=work)
            return
        outer = dict(zip(step.graph.inputs, step.inputs, strict=True))
        for node in step.graph.nodes:
            reads = [self._origin(outer.get(v, v)) for v in node.inputs if not v.is_constant]
            details = _details(node, self._sizes) | {"reasons": reasons.get(node.name, [])}
            self._add(node.name, label(node), reads, node.outputs, **details | {"work": repeats * details["work"]})
        for inner, value in zip(step.graph.outputs, step.outputs, strict=True):
            self._made_at[value] = self._origin(outer.get(inner, inner))

    def _add_control(self, step: ControlStep) -> None:
        name, noun, sizes = step.outputs[0].name, NOUNS[step.kind], [size.name for size in step.defines]
        self._band(noun.capitalize(), f"{sizes[0]}, from the data" if step.kind == "measure" else name)
        operands = [*map(self._origin, step.inputs)]
        gives = {"control": True, "attributes": [f"gives the size {size}" for size in sizes]}
        if step.kind == "measure":
            self._add(sizes[0], noun, operands, step.outputs, **gives)
            return
        # The first row takes the condition, or what changes from one iteration to the next. The rest go straight in.
        kinds = ["carried"] * step.carried + ["row"] * step.scanned
        own = len(kinds) or 1
        first = self._add(name, noun, operands[:own], (), control=True)
        sources = [*((kind, [first]) for kind in kinds), *(("operand", [place]) for place in operands[own:])]
        ends, outer = [first], self._prefix
        self._depth += 1
        for role, body in bodies(step):
            self._band(HEADINGS[step.kind, role].capitalize(), name)
            self._prefix = f"{name}.{role}."
            self.inputs.update(zip(body.inputs, sources, strict=True))
            self.add_steps(body)
            names = [
                *(f"next {v.name.removeprefix(self._prefix)}" for v in body.inputs[: step.carried]),
                *(v.name for v in step.outputs[step.carried :]),
            ]
            ends += self.returned(body.outputs, ["whether to go on"] if role == "test" else names)
        self._step, self._depth, self._prefix = _NO_STEP, self._depth - 1, outer
        self._add(name, f"end {noun}", ends, step.outputs, **gives)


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
